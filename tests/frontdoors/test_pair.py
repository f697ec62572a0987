"""An encoder and decoder pair."""

import json

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import kvactors as kv
from kvactors.backends.encoder_decoder import EncoderDecoderRunner
from kvactors.models import export_encoder_decoder, load_model
from kvactors.models.locate import find
from tests.frontdoors.support import config, output, request, results, run
from tests.helpers import ids

VOCABULARY, WIDTH, START, LIMIT = 298, 16, 1, 256
_random = np.random.default_rng(0)
EMBEDDING = _random.normal(0, 1, (VOCABULARY, WIDTH)).astype(np.float32)
PROJECTION = _random.normal(0, 1, (WIDTH, VOCABULARY)).astype(np.float32)
FACTS = json.dumps({"decoder_start_token_id": START, "eos_token_id": 2, "n_positions": LIMIT})


def named(node, name):
    node.output(0).set_names({name})
    return node


def toy_encoder(table=EMBEDDING):
    tokens = named(ops.parameter([-1, -1], np.int64), "input_ids")
    states = ops.gather(ops.constant(table, name="embedding"), tokens, 0)
    return ov.Model([named(states, "last_hidden_state")], [tokens], "encoder")


def toy_decoder(tiny):
    """The tiny model, whose logits the encoder's states shift. Like an export, it reads them only once."""
    graph = load_model(tiny, weights="f32").read_graph()
    given = named(ops.parameter([-1, -1, WIDTH], np.float32), "encoder_hidden_states")
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = given.get_partial_shape(), ov.Type.f32, "cross"
    variable = ov.op.util.Variable(info)
    kept = ov.opset6.read_value(given, variable)
    shift = ops.matmul(ops.reduce_mean(kept, [1], True), PROJECTION, False, False)
    logits = graph.get_results()[0].input_value(0)
    logits.set_names(set())
    result = ops.result(named(ops.add(logits, shift), "logits"))
    return ov.Model(
        [result], [*graph.get_sinks(), ov.opset6.assign(kept, variable)], [*graph.get_parameters(), given]
    )


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    for part, graph in (("encoder", toy_encoder()), ("decoder", toy_decoder(tiny))):
        ov.save_model(graph, folder / f"openvino_{part}_model.xml", compress_to_fp16=False)
    (folder / "config.json").write_text(FACTS)
    return folder


@pytest.fixture(scope="module")
def expected(alone):
    """The same shift, as a logit bias on the decoder alone."""

    def reply(source, count, log=(START,), table=EMBEDDING):
        return alone(log, count, logit_bias=dict(enumerate((table[source].mean(0) @ PROJECTION).tolist())))

    return reply


def buffers(folder, part):
    return tuple((folder / f"openvino_{part}_model.{suffix}").read_bytes() for suffix in ("xml", "bin"))


@pytest.mark.parametrize("form", ["folder", "folders", "files", "graphs", "buffers"])
def test_each_form_takes_an_encoder(tiny, pair, expected, form):
    build = {
        "folder": lambda: kv.Executor(pair, config()),
        "folders": lambda: kv.Executor(pair, config(), encoder=pair),
        "files": lambda: kv.Executor(
            pair / "openvino_decoder_model.xml", config(), encoder=pair / "openvino_encoder_model.xml"
        ),
        "graphs": lambda: kv.Executor(toy_decoder(tiny), config(), encoder=toy_encoder()),
        "buffers": lambda: kv.Executor.from_buffers(
            *buffers(pair, "decoder"), FACTS, config(), encoder=buffers(pair, "encoder")
        ),
    }[form]
    sources = [ids(3 + seed, seed) for seed in range(3)]
    replies = [expected(source, 8) for source in sources]
    assert len({tuple(reply) for reply in replies}) == 3
    with build() as executor:
        assert run(executor, *(request([START], 8, encoder_input_token_ids=s) for s in sources)) == replies
        if form == "graphs":
            with pytest.raises(kv.InvalidRequest, match="decoder_start_token_id"):
                executor.enqueue_request(request(sources[0], 8))
        else:
            assert run(executor, *(request(source, 8, True) for source in sources)) == replies


def test_the_encoders_weights_can_be_overridden(pair, expected):
    graph = toy_encoder()
    arguments = (*buffers(pair, "decoder"), FACTS, config())
    for overrides, table in (({"encoder/embedding": -EMBEDDING}, -EMBEDDING), (None, EMBEDDING)):
        with kv.Executor.from_buffers(*arguments, encoder=graph, weight_overrides=overrides) as executor:
            assert run(executor, request(ids(4), 6)) == [expected(ids(4), 6, table=table)]


def test_the_input_survives_every_replay(pair, expected, monkeypatch):
    source, other = ids(5), ids(4, 9)
    whole = expected(source, 15)
    with kv.Executor(pair, config()) as executor:
        assert run(executor, request(source, 3, conversation="a"), request([], 3, conversation="a")) == [
            whole[:3],
            whole[3:6],
        ]
        (chat,) = executor.runtime.conversations
        chat.park()
        assert run(executor, request([], 3, conversation=chat)) == [whole[6:9]]
        chat.rewind(to=5)
        assert run(executor, request([], 5, conversation=chat.fork())) == [whole[4:9]]

        def fail_once(*_):
            monkeypatch.undo()
            raise RuntimeError("the device was lost")

        monkeypatch.setattr(EncoderDecoderRunner, "forward", fail_once)
        assert run(executor, request([], 4, conversation=chat)) == [whole[4:8]]
        assert executor.runtime.stats().devices[0].restarts == 1
        log = chat.tokens
        changed = request([], 6, conversation=chat, encoder_input_token_ids=other)
        assert run(executor, changed) == [expected(other, 6, log)] != [whole[8:14]]


def test_the_budget_counts_the_encoders_states(pair, expected, gate):
    one = 330_000 + LIMIT * WIDTH * 4 + 41 * 1024
    with kv.Executor(pair, config(kv_budget=2 * one - 1, on_event=gate)) as executor:
        assert executor.runtime.stats().devices[0].bytes_per_token == 1024
        request_ids = gate.together(executor, *(request(ids(6, seed), 40) for seed in range(3)))
        assert [output(results(executor, i)) for i in request_ids] == [
            expected(ids(6, s), 40) for s in range(3)
        ]
        assert {stats.num_active_requests for stats in executor.get_latest_iteration_stats()} == {1}


def test_bad_input_for_a_pair_is_refused(pair):
    with kv.Executor(pair, config()) as executor:
        for source, cause in (([], "cannot be empty"), ([999], "vocabulary"), ([5] * 257, "encoder less")):
            with pytest.raises(kv.InvalidRequest, match=cause):
                executor.enqueue_request(request([START], 1, encoder_input_token_ids=source))
        assert len(run(executor, request([5] * LIMIT, 2))[0]) == 2


def test_parts_that_do_not_match_are_refused(tiny, pair):
    for model, encoder, cause in (
        (toy_decoder(tiny), None, "decoder of a pair"),
        (tiny, toy_encoder(), "takes no encoder"),
        (pair, toy_encoder(EMBEDDING[:, :8]), "gives states of"),
        (pair, toy_decoder(tiny), "not a text encoder"),
    ):
        with pytest.raises(kv.ModelError, match=cause):
            kv.Executor(model, config(), encoder=encoder)
    with pytest.raises(kv.InvalidRequest, match="only on the stateful engine"):
        kv.Executor(pair, config(engine="paged"))


@pytest.mark.export
def test_flan_t5_matches_transformers():
    import transformers

    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(find(name).folder)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(find(name).folder)
    prompts = [
        "translate English to German: How old are you?",
        "What is the capital of France?",
        "summarize: " + "The keeper climbed the stairs each night to light the lamp for the ships. " * 12,
        "Write a long story about a lighthouse.",
    ]
    sources = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in prompts]
    greedy = [reference.generate(s, max_new_tokens=40, do_sample=False)[0, 1:].tolist() for s in sources]
    requests = [kv.Request(source[0].tolist(), 40) for source in sources]
    folder = export_encoder_decoder(name)
    with kv.Executor(name, kv.ExecutorConfig(devices=["CPU"], weights="f32")) as executor:
        assert run(executor, *requests) == greedy
        start = kv.Request(requests[0].input_token_ids, 2, conversation="a")
        assert run(executor, start) == [greedy[0][:2]]
        next(chat for chat in executor.runtime.conversations if chat.name == "a").park()
        assert run(executor, kv.Request([], 38, conversation="a")) == [greedy[0][2:]]
    with kv.Executor.from_buffers(
        *buffers(folder, "decoder"),
        (folder / "config.json").read_bytes(),
        kv.ExecutorConfig(devices=["CPU"]),
        encoder=buffers(folder, "encoder"),
    ) as executor:
        assert run(executor, *requests) == greedy
