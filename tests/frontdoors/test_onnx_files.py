"""Loading ONNX decoders. ONNX Runtime itself says what their logits are."""

import json
import os
import shutil

import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, helper

import kvactors as kv
from kvactors.models import convert_model, load_model
from kvactors.models.hub import choose_files
from kvactors.ort import InferenceSession
from tests.frontdoors.onnx_models import Original, feed_for, write_onnx
from tests.frontdoors.support import EXACT, config, request, run
from tests.helpers import computed, ids

STOCK = EXACT | {"kernels": "stock"}
# Across and at block edges, to one token, to nothing, and past the end.
REWINDS = [(0, 40), (39, 1), (33, 5), (32, 1), (31, 4), (500, 1), (1, 9), (0, 6)]

STYLES = {
    # The style, the engine that runs it, and whether a rewind is free of replays.
    "external data, no companions": ({"companions": (), "external": True}, "paged", True),
    "the Attention operator": ({"spelling": "operator"}, "paged", True),
    "f16 KV, int32 ids": ({"kv": "f2", "ints": "i4"}, "paged", True),
    "a window that no config names": ({"windows": (12, None), "spelling": "dynamo"}, "paged", True),
    "a batch of one": ({"edit": lambda graph: fix_axis(graph.input, 0)}, "stateful", True),
    "no position_ids": ({"takes": ["attention_mask"]}, "stateful", False),
    "a bias by distance": ({"slope": 0.2}, "stateful", False),
    "chunks": ({"chunk": 1000}, "stateful", False),
    "grouped": ({"grouped": {"local_window_size": 12, "scale": 0.1}}, "paged", True),
    "grouped and capped": ({"grouped": {"softcap": 3.0}}, "stateful", False),
}


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return write_onnx(tiny, tmp_path_factory.mktemp("plain"), external=True)


@pytest.mark.parametrize("name", STYLES)
def test_a_loop_that_rewinds_gives_onnxruntimes_logits_for_a_fresh_run(tiny, tmp_path, name):
    style, engine, cuts = STYLES[name]
    path = write_onnx(tiny, tmp_path, **style)
    original, log = Original(path), []
    with InferenceSession(path, providers=["OpenVINOExecutionProvider"], kv_budget="64MiB") as session:
        for seed, (keep, count) in enumerate(REWINDS):
            session.set_ep_dynamic_options({"kvcache_rewind": str(keep)})
            log, new = log[:keep], ids(count, seed)
            logits = session.run(None, feed_for(session, new, len(log)))[0]
            log += new
            # ONNX Runtime rounds the KV of an f16 file, and kvactors does not.
            assert_allclose(
                logits[0], original.fresh(log)[-count:], rtol=0, atol=0.02 if "kv" in style else 1e-4
            )
        runtime = session._owned
        assert runtime.stats().devices[0].engine == engine
        assert (computed(runtime) == sum(count for _, count in REWINDS)) == cuts


def test_the_stateful_engine_masks_what_it_rewinds_out_of_a_window(tiny, tmp_path):
    path = write_onnx(tiny, tmp_path, windows=(12, None))
    with kv.start(path, engine="stateful", **STOCK) as runtime, runtime.spawn() as chat:
        chat.feed(ids(40))
        chat.rewind(to=30)
        assert_allclose(chat.feed([7, 8]), Original(path).fresh([*ids(30), 7, 8])[-1], rtol=0, atol=1e-4)
        assert computed(runtime) == 42


def test_conversations_and_the_executor_run_on_an_onnx_file(plain, alone):
    prompts = [ids(count, count) for count in (5, 40, 17)]
    with kv.Executor(plain, config(kernels="stock")) as executor:
        assert run(executor, *(request(each, 8) for each in prompts)) == [alone(each, 8) for each in prompts]
        with executor.runtime.spawn() as chat:
            reply = chat.generate("Hello world", max_tokens=4, ignore_eos=True)
            assert reply.tokens == alone(chat.tokens[:-4], 4)


def test_a_file_is_found_wherever_it_usually_lies(tiny, tmp_path, plain):
    nested = write_onnx(tiny, tmp_path / "hub", file="onnx/model.onnx")
    shutil.copy(nested, nested.with_name("model_q4.onnx"))
    lone = write_onnx(tiny, tmp_path / "dossier é", file="decoder.onnx")
    sources = {
        nested: nested.parents[1],
        nested.parent: nested.parents[1],
        nested.parents[1]: nested.parents[1],
    }
    expected = load_model(plain).fingerprint
    for source, home in (sources | {str(lone.parent): lone.parent}).items():
        model = load_model(source)
        assert (model.fingerprint, model.tokenizer) == (expected, home)
        assert (model.max_context, model.eos_tokens) == (8192, (2,))
    shutil.copy(tiny / "model.safetensors", lone.parent)
    assert load_model(lone.parent).onnx is None
    assert load_model(lone).onnx is not None
    nested.rename(nested.with_name("model_f16.onnx"))
    with pytest.raises(kv.ModelError, match=r"several ONNX files.*model_f16.onnx, model_q4.onnx"):
        load_model(nested.parents[1])


def test_the_hub_gives_its_onnx_file_only_if_it_has_no_other_weights():
    wanted = ["config.json", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model.onnx_data_1"]
    others = ["onnx/model_q4.onnx", "onnx/model_q4.onnx_data", "onnx/config.json"]
    assert choose_files(wanted + others, "model") == wanted
    assert choose_files([*wanted, "model.safetensors"], "model") == ["config.json", "model.safetensors"]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege there")
def test_data_may_be_linked_as_in_the_hubs_cache_and_to_nowhere_else(plain, tmp_path):
    for path in plain.parent.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert load_model(tmp_path).fingerprint == load_model(plain).fingerprint
    (tmp_path / plain.name).unlink()
    shutil.copy(plain, tmp_path)
    with pytest.raises(kv.ModelError, match="link that leads out of"):
        load_model(tmp_path)


def test_genais_config_gives_the_limit_and_the_end_and_a_conversion_keeps_them(tiny, tmp_path):
    path = write_onnx(tiny, tmp_path / "genai", companions=["tokenizer.json"], grouped={})
    bare = write_onnx(tiny, tmp_path / "bare", companions=["tokenizer.json"])
    assert load_model(path).max_context == load_model(bare).max_context == 8192  # The rotary table's length.
    facts = {"model": {"context_length": 4096, "eos_token_id": [2, 5]}}
    (path.parent / "genai_config.json").write_text(json.dumps(facts))
    for source in (path, convert_model(path, output=tmp_path / "ir")):
        model = load_model(source)
        assert (model.max_context, model.eos_tokens, model.rewinds_by_mask) == (4096, (2, 5), True)


def test_a_conversion_into_the_cache_keeps_the_template_for_tools(tiny, tmp_path):
    path, template = write_onnx(tiny, tmp_path), "additional_chat_templates/tool_use.jinja"
    (tmp_path / template).parent.mkdir()
    (tmp_path / template).write_text("Tools")
    assert (convert_model(path) / template).read_text() == "Tools"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.onnx", None, "There is no file"),
        ("model.onnx", b"", "damaged, or is not an ONNX model"),
        ("model.onnx", 3000, "damaged, or is not an ONNX model"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "damaged, or is not an ONNX model"),
        ("model.onnx_data", None, r"keeps its weights in .*model.onnx_data, which is missing"),
        ("model.onnx_data", 3000, r"model.onnx_data is damaged \(it is shorter"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_a_missing_or_damaged_file_is_named(plain, tmp_path, name, content, cause):
    path = shutil.copytree(plain.parent, tmp_path / "copy") / name
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:content] if isinstance(content, int) else content)
    with pytest.raises(kv.ModelError, match=cause):
        kv.start(str(path.with_name("model.onnx")))


def adding(name):
    return lambda graph: graph.input.append(helper.make_tensor_value_info(name, TensorProto.BOOL, [1]))


def renaming(old, new):
    def edit(graph):
        for port in (*graph.input, *graph.output):
            port.name = port.name.replace(old, new)
        for node in graph.node:
            node.op_type = node.op_type.replace(old, new)
            for names in (node.input, node.output):
                names[:] = [name.replace(old, new) for name in names]

    return edit


def fix_axis(ports, axis):
    for port in ports:
        port.type.tensor_type.shape.dim[axis].dim_value = 1


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (adding("use_cache_branch"), "merged behind `use_cache_branch`"),
        (adding("encoder_hidden_states"), "half of an encoder-decoder"),
        (adding("past_conv.0"), "cannot supply: 'past_conv.0'"),
        (renaming("logits", "last_hidden_state"), "not a text decoder.*last_hidden_state"),
        (renaming("input_ids", "pixel_values"), "not a text decoder.*pixel_values"),
        (renaming("past_key_values", "cache"), "has no KV cache.*text-generation-with-past"),
        (renaming("present.1", "later.1"), "returns no `present.1.key`"),
        (renaming("Sigmoid", "Sigmund"), "operators that OpenVINO does not know: Sigmund"),
        (lambda graph: fix_axis(graph.input[:1], 1), r"takes `input_ids` as \[\?,1\]"),
    ],
)
def test_a_graph_that_cannot_be_driven_is_refused_by_name(tiny, tmp_path, edit, cause):
    with pytest.raises(kv.ModelError, match=cause):
        load_model(write_onnx(tiny, tmp_path, edit=edit))
