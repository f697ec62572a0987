"""The real NPU plugin's LLM pipeline, with a CPU standing in for the NPU. It holds 128 + 64 - 1 tokens."""

import pytest

import kvactors as kv
from kvactors.api.doctor import examine
from kvactors.backends import npu_config
from kvactors.models import load_model
from tests.conftest import SMOLLM
from tests.helpers import NPU, Oracle, computed, exactly, ids
from tests.tiny import write_tiny_model

continues = pytest.mark.skipif(not npu_config.CAN_CONTINUE, reason="This OpenVINO has no continuous prefill")
CHUNK = 128


@pytest.fixture(scope="module")
def npu(tiny):
    with kv.start(tiny, devices=[NPU]) as rt:
        yield rt


@pytest.fixture(scope="module")
def mixed(tiny):
    with kv.start(tiny, devices=["CPU", "CPU", NPU], kernels="stock") as rt:
        yield rt


def test_conversations_take_turns_rewind_and_fork_by_replay_within_the_first_chunk(npu, oracle):
    one, two = npu.spawn("One"), npu.spawn("Two")
    for chat in (one, two, one):
        assert oracle.check(chat, "Hello").usage.cached_tokens == 0
    assert (one.engine, two.kv_length) == ("npu", 0)
    assert oracle.check(one).usage.cached_tokens == len(one.tokens) - 4
    for keep in (30, 2, 1):
        one.rewind(to=keep)
        oracle.check(one)
    oracle.check(two.fork(), "More")


@pytest.mark.parametrize("length", [127, 128, 129, 190, 191, 192])
def test_history_around_the_limits_is_right_or_refused(npu, oracle, length):
    chat = npu.spawn()
    if length < 191:
        assert len(oracle.check(chat, tokens=ids(length)).tokens) == min(3, 191 - length)
    else:
        with pytest.raises(kv.ContextOverflow, match="is 191 tokens"):
            chat.generate(tokens=ids(length))


def test_logits_for_every_position_up_to_the_limit(npu, oracle):
    with oracle.rt.spawn() as fresh:
        assert npu.spawn().feed(ids(191), logits="all") == pytest.approx(
            fresh.feed(ids(191), logits="all"), abs=0.05
        )


def test_a_reply_that_outgrows_the_npu_moves_on(mixed, oracle):
    chat = mixed.spawn(device="NPU")
    assert len(oracle.check(chat, tokens=ids(180), max_tokens=30).tokens) == 30
    assert chat.device.startswith("CPU")
    with pytest.raises(kv.ContextOverflow, match="does not fit NPU"):
        chat.move("NPU")


def test_efficient_work_prefers_the_npu_and_can_be_switched_live(mixed, oracle):
    chat = mixed.spawn()
    chat.set_options(workload_type="Efficient")
    oracle.check(chat, "Hello")
    assert chat.device == "NPU"


def test_a_crowd_on_three_workers_and_a_conversation_through_all(mixed, oracle):
    kinds = [{"device": device} for device in mixed.devices] + [{}] * 9
    crowd = [mixed.spawn(logprobs=5, **exactly(20), **kind) for kind in kinds]
    pending = [chat.submit(tokens=ids(30, n)) for n, chat in enumerate(crowd)]
    traveller = mixed.spawn()
    for device in ("CPU", "NPU", "CPU#2", "CPU"):
        traveller.move(device)
        oracle.check(traveller, "Hi")
        assert traveller.device == device
    for chat, each in zip(crowd, pending, strict=True):
        each.result()
        oracle.check_reply(chat, each.result())


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Twelve layers, so that the partitioner is on. The format is Intel's, and the names are genai's."""
    folder = write_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=12, intermediate_size=256)
    device = kv.Device(
        "NPU", properties={"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 640, "MIN_RESPONSE_LEN": 64}
    )
    with (
        kv.start(folder, devices=[device], weights="int4-sym", workload_type="Efficient") as rt,
        kv.start(folder, devices=["CPU"], kernels="stock", weights="int4-sym") as cpu,
    ):
        assert rt.max_context == 703
        yield rt, Oracle(cpu)


def recomputed(rt, oracle, chat, new):
    held, before = len(chat.tokens), computed(rt)
    reply = oracle.check(chat, tokens=ids(new, held))
    assert computed(rt) - before == held + new + 2 - reply.usage.cached_tokens
    return held - reply.usage.cached_tokens


@continues
def test_a_turn_or_a_rewind_after_500_tokens_recomputes_at_most_a_chunk(deep):
    rt, oracle = deep
    chat = rt.spawn()
    chat.feed(ids(500))
    assert [recomputed(rt, oracle, chat, new) for new in (12, 12)] == [500 - 3 * CHUNK, 515 - 4 * CHUNK]
    chat.rewind(to=300)
    chat.rewind(to=290)
    assert recomputed(rt, oracle, chat, 80) == 290 - 2 * CHUNK
    # The pipeline cannot keep what it generated, so a short turn after this reply is fed token by token.
    chat.generate(**exactly(20))
    assert recomputed(rt, oracle, chat, 12) == 1
    assert recomputed(rt, oracle, chat, 40) == 408 - 2 * CHUNK


def test_the_workload_type_reaches_the_compiled_model(deep):
    runner = deep[0]._ctx.router.workers[0].engine._backend.runner
    assert runner._request.get_compiled_model().get_property("WORKLOAD_TYPE") == "EFFICIENT"


@continues
def test_a_prefix_that_was_granted_but_not_used_does_no_harm(npu, oracle):
    chat = npu.spawn()
    for keep, cached in (70, 64), (10, 0):
        chat.rewind(to=0)
        oracle.check(chat, tokens=ids(100))
        chat.rewind(to=64)
        chat.feed([], logits=None)
        chat.rewind(to=min(keep, 64))
        assert oracle.check(chat, tokens=ids(9)).usage.cached_tokens == cached


def test_a_detected_npu_needs_a_supported_format(tiny, monkeypatch, caplog):
    monkeypatch.setattr("openvino.Core.available_devices", ["CPU", "NPU"])
    with kv.start(tiny) as rt:
        assert rt.devices == ["CPU"]
    assert "Skipping NPU" in caplog.text
    assert 'weights="int4-sym"' in caplog.text
    assert npu_config.format_obstacle(load_model(tiny, weights="int4-sym"), named=False) is None


@pytest.mark.parametrize("weights", ["int8", "int4", "int4-sym", "f16"])
def test_a_format_is_known_without_the_graph(tiny, weights):
    model = load_model(tiny, weights=weights)
    assert npu_config.format_of(model) == npu_config.weight_format(model.read_graph())


def test_a_named_npu_refuses_what_crashes_it_and_bad_lengths(tiny):
    with pytest.raises(kv.ModelError, match="asymmetric int4 in groups, which can crash"):
        kv.start(tiny, devices=[NPU], weights="int4")
    with pytest.raises(kv.InvalidRequest, match="MAX_PROMPT_LEN must be a number"):
        kv.start(tiny, devices=[kv.Device("NPU", properties=NPU.properties | {"MAX_PROMPT_LEN": "long"})])


@pytest.mark.export
def test_the_formats_of_exports(tmp_path):
    folder = write_tiny_model(tmp_path, model_type="olmo", intermediate_size=256)
    found = {
        w: npu_config.weight_format(load_model(folder, weights=w).read_graph()) for w in ("int8", "int4")
    }
    assert found == {"int8": "asymmetric int8", "int4": "asymmetric int4 in groups"}
    model = load_model(folder, weights="int4-sym")
    assert npu_config.format_obstacle(model, named=False) is None
    with kv.start(model, devices=[NPU]) as rt, kv.start(model, devices=["CPU"], engine="stateful") as cpu:
        Oracle(cpu).check(rt.spawn(), tokens=ids(70))


def test_the_npu_cannot_be_told_to_page(tiny):
    with pytest.raises(kv.InvalidRequest, match="paged"):
        kv.start(tiny, devices=[NPU], engine="paged")


def test_the_doctor_passes_it(tiny):
    assert examine(tiny, NPU).passed


@pytest.mark.export
@pytest.mark.parametrize("graph", ["ours", "optimum"])
def test_smollm_on_the_pipeline(graph, tmp_path):
    model = SMOLLM
    if graph == "optimum":
        from optimum.exporters.openvino import main_export

        main_export(SMOLLM, model := tmp_path, task="text-generation-with-past")
    with kv.start(model, devices=[NPU]) as rt, kv.start(model, devices=["CPU"], engine="stateful") as cpu:
        chat = rt.spawn("Be brief.")
        Oracle(cpu).check(chat, "Name a river.", max_tokens=12)
        chat.rewind(to=len(chat.tokens) - 5)
        Oracle(cpu).check(chat, "And a lake?")
        if graph == "optimum":
            with kv.start(model, devices=["CPU"], engine="paged", kernels="stock") as paged:
                Oracle(cpu).check(paged.spawn(), "Name a river.")
