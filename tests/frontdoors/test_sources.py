"""The forms in which an executor takes a lone decoder."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kvactors as kv
from kvactors.models import convert_model, load_model
from tests.frontdoors.support import config, request, results, run
from tests.helpers import ids


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return convert_model(tiny, output=tmp_path_factory.mktemp("ir"), weights="f32")


def buffers_of(folder):
    return [
        (folder / name).read_bytes() for name in ("openvino_model.xml", "openvino_model.bin", "config.json")
    ]


@pytest.mark.parametrize("form", ["folder", "xml", "graph", "loaded", "buffers", "no tokenizer"])
def test_every_form_gives_the_same_reply(folder, tmp_path, alone, form):
    xml, weights, facts = buffers_of(folder)
    build = {
        "folder": lambda: kv.Executor(str(folder), config()),
        "xml": lambda: kv.Executor(folder / "openvino_model.xml", config()),
        "graph": lambda: kv.Executor(load_model(folder).read_graph(), config()),
        "loaded": lambda: kv.Executor(load_model(folder), config()),
        "buffers": lambda: kv.Executor.from_buffers(xml.decode(), bytearray(weights), facts, config()),
        "no tokenizer": lambda: kv.Executor(
            shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*")), config()
        ),
    }[form]
    with build() as executor:
        assert run(executor, request(ids(20), 6)) == [alone(ids(20), 6)]
        (result,) = results(executor, executor.enqueue_request(kv.Request([5], 3, logit_bias={2: 100})))
    # A bare graph has no config to name its end of sequence.
    assert result.finish_reason == ("length" if form == "graph" else "eos")
    assert (result.text is not None) == (form in ("folder", "xml", "loaded"))


def test_without_a_tokenizer_text_is_refused(folder):
    with kv.Executor.from_buffers(*buffers_of(folder), config()) as executor:
        streamed = results(executor, executor.enqueue_request(request([5], 4, True)))
        assert [len(result.output_token_ids) for result in streamed] == [1, 1, 1, 1, 0]
        for call in (
            lambda: executor.enqueue_request(kv.Request([5], 1, stop=["."])),
            lambda: executor.enqueue_request(kv.Request([5], 1, regex="a+")),
            lambda: executor.runtime.spawn().generate("Hello"),
            lambda: executor.runtime.encode("Hello"),
            lambda: executor.runtime.decode([5]),
        ):
            with pytest.raises(kv.InvalidRequest, match="needs a tokenizer"):
                call()
    with kv.Executor.from_buffers(*buffers_of(folder), config(tokenizer=folder)) as executor:
        assert results(executor, executor.enqueue_request(kv.Request([5], 9, regex="ab")))[0].text == "ab"


def test_an_override_equals_a_model_with_that_weight(tiny, folder, tmp_path, alone):
    name = "model.layers.1.mlp.down_proj.weight"
    tensors = load_file(tiny / "model.safetensors")
    tensors[name] = -tensors[name]
    changed = shutil.copytree(tiny, tmp_path / "changed")
    save_file(tensors, changed / "model.safetensors")
    overrides = {name: tensors[name].astype(np.float64)}
    with (
        kv.Executor(changed, config()) as expected,
        kv.Executor.from_buffers(*buffers_of(folder), config(), weight_overrides=overrides) as executor,
    ):
        assert run(executor, request(ids(9), 8)) == run(expected, request(ids(9), 8)) != [alone(ids(9), 8)]


def test_a_compressed_weight_takes_integers_that_fit(tiny, tmp_path):
    buffers = buffers_of(convert_model(tiny, output=tmp_path / "int8", weights="int8"))
    head = np.zeros_like(load_file(tiny / "model.safetensors")["lm_head.weight"], np.int64)
    for values, cause in ((head + 0.5, "stored as i8"), (head + 128, "i8 cannot hold")):
        with pytest.raises(kv.InvalidRequest, match=cause):
            kv.Executor.from_buffers(*buffers, weight_overrides={"lm_head.weight": values})
    with kv.Executor.from_buffers(*buffers, config(), weight_overrides={"lm_head.weight": head}) as executor:
        assert run(executor, request(ids(9), 3)) == [[0, 0, 0]]


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"xml": b"<net>"}, kv.ModelError, "not an OpenVINO IR"),
        ({"xml": b""}, kv.ModelError, "not an OpenVINO IR"),
        ({"weights": b"short"}, kv.ModelError, "not an OpenVINO IR and its weights"),
        ({"weights": b""}, kv.ModelError, "not an OpenVINO IR and its weights"),
        ({"weights": "openvino_model.bin"}, kv.InvalidRequest, "must be bytes"),
        ({"config_json": "{"}, kv.ModelError, "config JSON is damaged"),
        ({"config_json": "[]"}, kv.ModelError, "not an object"),
        ({"encoder": b"xml"}, kv.InvalidRequest, "pair of buffers"),
        ({"weight_overrides": {"lm_head": [0]}}, kv.InvalidRequest, "Did you mean 'lm_head.weight'"),
        ({"weight_overrides": {"lm_head.weight": [0]}}, kv.InvalidRequest, r"shape \[1\], not \[298, 128\]"),
        (
            {"weight_overrides": {"lm_head.weight": np.full((298, 128), np.nan)}},
            kv.InvalidRequest,
            "cannot hold",
        ),
    ],
)
def test_bad_buffers_are_refused(folder, changes, error, cause):
    arguments = dict(zip(("xml", "weights", "config_json"), buffers_of(folder), strict=True))
    with pytest.raises(error, match=cause):
        kv.Executor.from_buffers(**arguments | changes)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [("absent", kv.ModelError, "no folder"), ("absent.xml", kv.ModelError, "has no absent.xml")],
)
def test_a_missing_model_is_named(tmp_path, name, error, cause):
    with pytest.raises(error, match=cause):
        kv.Executor(tmp_path / name)
