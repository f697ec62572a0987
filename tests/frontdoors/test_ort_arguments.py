"""Programs written for ONNX Runtime, in which only the import changes."""

import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import kvactors as kv
from kvactors import ort
from kvactors.ort.providers import Providers
from tests.frontdoors.onnx_models import Original, feed_for, write_onnx
from tests.frontdoors.support import EXACT
from tests.helpers import computed, ids

OPENVINO, CPU = "OpenVINOExecutionProvider", "CPUExecutionProvider"
CAUSAL = [(OPENVINO, {"enable_causallm": True})]


@pytest.fixture(scope="module")
def path(tiny, tmp_path_factory):
    return write_onnx(tiny, tmp_path_factory.mktemp("onnx"))


@pytest.fixture(scope="module")
def original(path):
    return Original(path)


@pytest.fixture(scope="module")
def runtime(path):
    with kv.start(path, kernels="stock", **EXACT) as shared:
        yield shared


@pytest.fixture
def session(runtime):
    with ort.InferenceSession(runtime, providers=[CPU]) as made:
        yield made


def same(logits, expected):
    assert_allclose(logits, expected, rtol=0, atol=1e-4)


def step(session, tokens, past=None):
    """Of a loop that feeds `present` back. Returns the logits and the next past."""
    before = next(iter(past.values())).shape[2] if past else 0
    logits, *presents = session.run(None, feed_for(session, tokens, before, past))
    names = [arg.name.replace("present", "past_key_values") for arg in session.get_outputs()[1:]]
    return logits[0], dict(zip(names, presents, strict=True))


def program(ort, model):
    """It decodes, cuts its past, returns to an older one, and starts over."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(path_or_bytes=model, sess_options=options, providers=[CPU])
    facts = [session.get_providers(), session.get_session_options().intra_op_num_threads]
    for arg in (*session.get_inputs(), *session.get_outputs()):
        facts.append((arg.name, arg.type, [size if isinstance(size, int) else None for size in arg.shape]))
    logits, past = step(session, ids(20))
    seen = [logits]
    for _ in range(3):
        logits, past = step(session, [int(logits[-1].argmax())], past)
        seen.append(logits)
    seen.append(step(session, [5, 6], {name: each[:, :, :9].copy() for name, each in past.items()})[0])
    seen.append(step(session, [7], past)[0])
    seen.append(session.run(["logits"], feed_for(session, ids(4, 1)), ort.RunOptions())[0][0])
    return facts + [(each.shape, each.dtype) for each in past.values()], np.concatenate(seen)


def test_only_the_import_changes(path):
    facts, logits = program(ort, path.read_bytes())
    expected_facts, expected = program(onnxruntime, str(path))
    assert facts == expected_facts
    same(logits, expected)


def test_feeding_present_back_computes_each_token_once_and_follows_a_rewind(session, runtime, original):
    start, log = computed(runtime), ids(10, seed=5)
    _, past = step(session, log)
    _, past = step(session, [5, 6, 7], past)
    session.set_ep_dynamic_options({"kvcache_rewind": "11"})
    (logits,) = session.run(["logits"], feed_for(session, [9], 11, past))
    same(logits[0], original.fresh([*log, 5, 9])[-1:])
    assert computed(runtime) - start == 14


def test_a_past_that_stands_for_no_tokens_is_refused_and_changes_nothing(session, original):
    _, past = step(session, ids(6))
    _, other = step(session, ids(6, 1))
    key = "past_key_values.1.key"
    for wrong, cause in [
        (step(original.session, ids(6))[1], "cannot take one from elsewhere"),
        ({name: np.zeros_like(each) for name, each in past.items()}, "cannot take one from elsewhere"),
        ({name: each[:, :, 2:] for name, each in past.items()}, "whole or cut at its end"),
        (past | {key: other[key]}, "of other tokens"),
        (past | {key: past[key][:, :, :0]}, "of other tokens"),
    ]:
        with pytest.raises(kv.InvalidRequest, match=cause):
            step(session, [5], wrong)
    with pytest.raises(kv.InvalidRequest, match="outside the vocabulary"):
        step(session, [10**6], past)
    with pytest.raises(kv.InvalidRequest, match=r"Unknown input 'past_key_values.2.key'"):
        session.run(None, {"input_ids": [[5]], "past_key_values.2.key": np.zeros((1, 2, 0, 32))})
    same(session.run(["logits"], {"input_ids": [[5]]})[0][0], original.fresh([*ids(6, 1), 5])[-1:])


def test_an_empty_past_that_could_mean_either_is_refused(tiny, tmp_path):
    path = write_onnx(tiny, tmp_path, takes=())
    original = Original(path)
    with kv.start(path, engine="stateful", kernels="stock", **EXACT) as runtime:
        plain, causal = ort.InferenceSession(runtime), ort.InferenceSession(runtime, providers=CAUSAL)
        _, past = step(plain, ids(5))
        with pytest.raises(kv.InvalidRequest, match="does not tell whether it follows the 5 tokens"):
            step(plain, [7])
        step(plain, [6], past)
        same(step(plain, [7])[0], original.fresh([7]))
        step(causal, ids(5))
        same(step(causal, [7])[0], original.fresh([*ids(5), 7])[-1:])


@pytest.mark.parametrize(
    ("made", "asked", "rows"),
    [
        ({}, {}, 6),
        ({}, {"logits": "last"}, 1),
        ({"logits": "last"}, {}, 1),
        ({"providers": CAUSAL}, {}, 1),
        ({"providers": CAUSAL, "logits": "all"}, {}, 6),
        ({"providers": CAUSAL}, {"logits": "all"}, 6),
    ],
)
def test_the_last_positions_logits_can_come_alone(runtime, original, made, asked, rows):
    with ort.InferenceSession(runtime, **made) as session:
        (logits,) = session.run(["logits"], feed_for(session, ids(6)), **asked)
    assert logits.shape == (1, rows, runtime.vocab_size)
    same(logits[0], original.fresh(ids(6))[-rows:])


def test_with_enable_causallm_a_loop_that_has_lost_count_does_not_start_over(runtime):
    with ort.InferenceSession(runtime, providers=CAUSAL) as session:
        step(session, ids(3))
        with pytest.raises(kv.InvalidRequest, match="needs 4 entries"):
            step(session, [5])


@pytest.mark.parametrize("module", [ort, onnxruntime])
def test_run_options_can_stop_a_run(session, original, module):
    options = module.RunOptions()
    options.terminate = True
    with pytest.raises(kv.KvActorsError, match="terminate"):
        session.run(None, {"input_ids": [[4]]}, options)
    options.terminate = False
    same(session.run([], {"input_ids": [[5]]}, options)[0][0], original.fresh([5]))


def test_our_options_have_the_originals_attributes():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
        for field in dir(theirs):
            if field[0] != "_" and not callable(value := getattr(theirs, field)):
                assert getattr(ours, field) == getattr(value, "value", value)


def test_the_originals_arguments_reach_the_device(path, caplog):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    given = {"device_type": "CPU", "precision": "FP16", "num_streams": 2}
    with (
        caplog.at_level(logging.WARNING, "kvactors"),
        ort.InferenceSession(str(path), options, ["CUDAExecutionProvider", OPENVINO], [{}, given]) as session,
    ):
        settings = session._owned._ctx.settings
        assert (settings.threads, settings.kv_precision, session._owned.devices) == (1, "f16", ["CPU"])
        assert session.get_providers() == [OPENVINO, CPU]
        assert session.get_provider_options()[OPENVINO]["num_streams"] == "2"
    skipped, idle = caplog.messages
    assert "CUDAExecutionProvider" in skipped and "no effect: num_streams" in idle


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"device_type": "GPU.1"}, {"devices": [kv.Device("GPU.1")]}),
        ({"device_type": "CPU_FP32"}, {"devices": [kv.Device("CPU")], "kv_precision": "f32"}),
        (
            {"device_type": "AUTO: GPU.7, CPU", "num_of_threads": 3},
            {"devices": [kv.Device("CPU")], "threads": 3},
        ),
        (
            {
                "device_type": "NPU",
                "load_config": json.dumps({"NPU": {"MAX_PROMPT_LEN": 128}, "CPU": {"A": 1}}),
            },
            {"devices": [kv.Device("NPU", properties={"MAX_PROMPT_LEN": 128})]},
        ),
    ],
)
def test_provider_options_become_settings(options, settings):
    assert Providers([OPENVINO, CPU], [options, {}]).settings == settings
    assert Providers([CPU, (OPENVINO, options)], None).settings == {"devices": [kv.Device("CPU")]}


def openvino(**options):
    return {"providers": [(OPENVINO, options)]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sess_options": [CPU]}, "must be a SessionOptions"),
        ({"providers": CPU}, "is a list"),
        ({"providers": [(OPENVINO, "GPU")]}, "a name and a dict"),
        ({"providers": [OPENVINO], "provider_options": {"device_type": "CPU"}}, "one dict for each"),
        ({"provider_options": [{"device_type": "GPU"}]}, "one dict for each"),
        ({"logits": "first"}, "'all' or 'last'"),
        ({"path_or_bytes": "other.onnx"}, "one model"),
        (openvino(device_typ="CPU"), "Did you mean 'device_type'"),
        (openvino(device_type="TPU"), "device_type is CPU"),
        (openvino(device_type="GPU,CPU"), "device_type is CPU"),
        (openvino(device_type="GPU.7"), "not present"),
        (openvino(device_type="CPU") | {"devices": ["GPU"]}, "devices= differs"),
        (openvino(precision="INT8"), "Unknown precision"),
        (openvino(num_of_threads="-1"), "must be a number"),
        (openvino(enable_causallm="yes"), "True or False"),
        (openvino(load_config="{CPU"), "not JSON"),
        (openvino(load_config={"CPU": 1}), "Invalid load_config"),
        (openvino(reshape_input="input_ids[1,1]"), "reshape_input is not supported"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(tiny, arguments, cause):
    with pytest.raises(kv.InvalidRequest, match=cause):
        ort.InferenceSession(tiny, **arguments)


def test_real_options_with_an_initializer_or_an_adapter_are_refused(runtime, session, path, tmp_path):
    weights = [each for each in onnx.load(path).graph.initializer if len(each.dims) == 2]
    for weight in weights[:: len(weights) // 4]:
        value = onnxruntime.OrtValue.ortvalue_from_numpy(onnx.numpy_helper.to_array(weight) * 2)
        shared, external = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
        shared.add_initializer(weight.name, value)
        external.add_external_initializers([weight.name], [value])
        for options in (shared, external):
            with pytest.raises(kv.InvalidRequest, match="has an initializer"):
                ort.InferenceSession(runtime, options)
    file, adapter, options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    file.set_parameters({"lora_a": value})
    file.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    session.run(None, {"input_ids": [[5]]}, options)
    options.add_active_adapter(adapter)
    with pytest.raises(kv.InvalidRequest, match="LoRA adapter"):
        session.run(None, {"input_ids": [[5]]}, options)
