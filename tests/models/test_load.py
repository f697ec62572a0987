"""Every kind of source, and what a user is told about a bad one."""

import shutil

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models import convert_model, export, export_encoder_decoder, load_model
from kvactors.models.sources import base, safetensors
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.models.drive import Stateful, graph_of, some_tokens
from tests.models.edits import edit_json, edit_tensors, shard
from tests.models.variants import LLAMA3, LONGROPE
from tests.tiny import tiny_tokenizer, write_tiny_model


def as_foreign_ir(folder, target):
    """An IR folder without the record that the builder leaves in its graphs."""
    graph = load_model(folder).read_graph()
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
    bare = ov.Model(graph.get_results(), graph.get_sinks(), graph.get_parameters())
    ov.save_model(bare, target / "openvino_model.xml", compress_to_fp16=False)
    return target


def test_a_folder_gives_the_facts_of_its_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 2], "temperature": 0.6}')
    model = load_model(folder)
    assert (model.name, model.tokenizer, model.max_context) == ("tiny", folder.resolve(), 8192)
    assert (model.vocab_size, model.eos_tokens) == (tiny_tokenizer().get_vocab_size(), (0, 2))
    assert (model.generation["temperature"], model.windows) == (0.6, ())
    assert load_model(str(folder), max_context=100).max_context == 100


def test_the_fingerprint_follows_the_computation_and_not_the_place(folder, tmp_path):
    fingerprint = load_model(folder).fingerprint
    assert load_model(write_tiny_model(tmp_path / "same"), max_context=64).fingerprint == fingerprint
    others = [
        load_model(write_tiny_model(tmp_path / "seed", seed=1)),
        load_model(write_tiny_model(tmp_path / "theta", rope_theta=500.0)),
        load_model(folder, weights="f16"),
    ]
    assert len({fingerprint, *(model.fingerprint for model in others)}) == 4


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_shards_and_block_sizes_change_nothing(folder, monkeypatch, weights):
    whole = graph_of(folder, weights=weights)
    shard(folder)
    monkeypatch.setattr(base, "RUN_VALUES", 1000)
    monkeypatch.setattr(safetensors, "_MAPPED_VALUES", 5000)
    assert graph_of(folder, weights=weights) == whole


def test_bfloat16_reads_exactly(folder):
    edit_tensors(folder, lambda tensors: {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items()})
    narrow = graph_of(folder, weights="f32")
    edit_tensors(folder, lambda tensors: {k: v.astype(np.float32) for k, v in tensors.items()})
    assert graph_of(folder, weights="f32") == narrow


@pytest.mark.parametrize("weights", ["int8", "int4", "int4-sym"])
def test_zero_rows_and_widths_that_fit_no_group(tmp_path, weights):
    folder = write_tiny_model(tmp_path / "odd", intermediate_size=75)
    edit_tensors(folder, lambda tensors: {k: v * ("up_proj" not in k) for k, v in tensors.items()})
    assert np.isfinite(Stateful(load_model(folder, weights=weights).read_graph()).feed([3, 4])).all()


def test_json_from_a_windows_editor_in_a_folder_with_an_awkward_name(folder, tmp_path):
    other = write_tiny_model(tmp_path / "modèle [1] 模型")
    config = other / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_text().replace("\n", "\r\n").encode())
    assert load_model(other).fingerprint == load_model(folder).fingerprint


def test_bookkeeping_and_features_that_are_off_are_accepted(folder):
    fingerprint = load_model(folder).fingerprint
    harmless = {"_name_or_path": "x", "attention_dropout": 0.1, "auto_map": {"AutoConfig": "a.B"}}
    edit_json(folder / "config.json", **harmless, lm_head_bias=False, partial_rotary_factor=1.0)
    assert load_model(folder).fingerprint == fingerprint


def test_rope_settings_read_the_same_from_transformers_4_and_5(tmp_path):
    old = write_tiny_model(tmp_path / "4", rope_theta=500.0, rope_scaling=LLAMA3)
    new = write_tiny_model(tmp_path / "5", rope_theta=None, rope_parameters=LLAMA3 | {"rope_theta": 500.0})
    assert load_model(old).fingerprint == load_model(new).fingerprint


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": LLAMA3 | {"mscale": 2}}, "mscale"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs"),
        ({"rope_theta": float("inf")}, "rope_theta"),
        ({"rope_scaling": "yes"}, "rope_scaling"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": None}, "model_type"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"max_position_embeddings": -1}, "max_position_embeddings"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"intermediate_size": 64}, r"config implies \[64, 128\]"),
        ({"intermediate_size": 10**12}, "config implies"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=named):
        load_model(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(ModelError, match=name):
        load_model(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_truncated_file_is_named_even_after_a_good_load(folder, name, kept):
    (folder / "generation_config.json").write_text('{"top_k": 5}')
    load_model(folder)
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        load_model(folder)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
)
@pytest.mark.parametrize("contents", [b"", b"\r\n", b"caf\xe9"])
def test_a_text_file_that_is_empty_or_not_unicode_is_named(folder, name, contents):
    (folder / name).write_bytes(contents)
    with pytest.raises(ModelError, match=name):
        Tokenizer.load(load_model(folder).tokenizer)


def test_a_missing_shard_is_named(folder):
    shard(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match="model-00002-of-00002"):
        load_model(folder)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x * 1e9, "too large"),
        (lambda x: x.astype(np.int8), "quantised"),
    ],
)
def test_unusable_weights_are_refused_and_nothing_is_cached(folder, cache, spoil, named):
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": spoil(tensors["lm_head.weight"])})
    with pytest.raises(ModelError, match=named):
        load_model(folder).read_graph()
    assert not list(cache.glob("models/*/*"))


@pytest.mark.parametrize(
    "arguments",
    [{"weights": "int3"}, {"weights": None}, *({"max_context": size} for size in (0, 8193, 1.5, "64", True))],
)
def test_bad_arguments_are_refused_before_any_work(folder, cache, arguments):
    with pytest.raises(InvalidRequest, match=next(iter(arguments))):
        load_model(folder, **arguments)
    assert not cache.exists()


@pytest.mark.parametrize("source", [None, 7, "", b"model"])
def test_a_source_of_the_wrong_kind(source):
    with pytest.raises(InvalidRequest, match="hub id or a folder"):
        load_model(source)


def test_a_path_that_is_not_a_folder(folder):
    with pytest.raises(ModelError, match="is a file"):
        load_model(folder / "config.json")
    with pytest.raises(ModelError, match="no folder"):
        load_model(str(folder / "absent"))


def test_other_architectures_ask_for_the_extra(folder, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    edit_json(folder / "config.json", model_type="gpt2")
    with pytest.raises(ModelError, match=r"'gpt2'.*`export` extra"):
        load_model(folder)
    with pytest.raises(ModelError, match="not an encoder-decoder"):
        export_encoder_decoder(folder)


@pytest.mark.parametrize(
    ("status", "log", "cause"),
    [
        (-9, "Loading weights", "signal 9, as happens when memory runs out"),
        (0, "", "wrote no graph"),
        (
            1,
            "An Error: x\nTraceback (most recent call last):\n  File y\nOSError: disk\nfull\n",
            "OSError: disk full",
        ),
    ],
)
def test_an_export_that_fails_is_not_blamed_on_the_architecture(status, log, cause):
    assert cause in export.explain(status, log)


def test_a_converted_folder_stands_alone(folder, tmp_path, cache):
    expected = Stateful(load_model(folder, weights="f16").read_graph()).feed(some_tokens(8))
    assert convert_model(folder, weights="f16").is_relative_to(cache)
    output = convert_model(folder, output=tmp_path / "out" / "ir", weights="f16")
    with pytest.raises(InvalidRequest, match="in use"):
        convert_model(folder, output=output)
    shutil.rmtree(folder)
    model = load_model(output)
    assert (model.tokenizer, model.eos_tokens, model.rewinds_by_mask) == (output.resolve(), (2,), True)
    np.testing.assert_array_equal(Stateful(model.read_graph()).feed(some_tokens(8)), expected)


def test_converting_keeps_the_fingerprint(folder, tmp_path):
    output = convert_model(folder, output=tmp_path / "ir")
    model = load_model(folder)
    assert load_model(output).fingerprint == model.fingerprint


def test_a_foreign_ir_is_judged_by_its_config(folder, tmp_path):
    ir = as_foreign_ir(folder, tmp_path / "ir")
    (ir / "openvino_tokenizer.xml").write_text("never read")
    assert load_model(ir).rewinds_by_mask
    edit_json(ir / "config.json", sliding_window=9)
    model = load_model(ir)
    assert (model.windows, model.rewinds_by_mask) == ((9, 9), False)
    edit_json(ir / "config.json", **LONGROPE)
    assert load_model(ir).max_context == 48
    (ir / "config.json").unlink()
    assert (load_model(ir).max_context, load_model(ir, max_context=5000).max_context) == (2048, 5000)


@pytest.mark.parametrize("name", ["openvino_model.xml", "openvino_model.bin"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_ir_is_named(folder, tmp_path, name, kept):
    path = convert_model(folder, output=tmp_path / "ir") / name
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ModelError, match=f"{name}.* is damaged"):
        load_model(path.parent)


def test_a_graph_in_memory(folder, tmp_path):
    graph = load_model(folder).read_graph()
    before = [op.get_friendly_name() for op in graph.get_ordered_ops()]
    tokenizer = tiny_tokenizer()
    model = load_model(graph, tokenizer=tokenizer)
    assert model.tokenizer is tokenizer
    assert (model.max_context, model.folder) == (8192, None)
    model.read_graph().add_outputs("kvactors.rows")
    assert [op.get_friendly_name() for op in graph.get_ordered_ops()] == before
    assert load_model(graph, tokenizer=folder).eos_tokens == (2,)
    other = load_model(write_tiny_model(tmp_path / "other", seed=1)).read_graph()
    assert load_model(other, tokenizer=tokenizer).fingerprint != model.fingerprint
    with pytest.raises(InvalidRequest, match="tokenizer="):
        load_model(graph)


def test_a_graph_that_is_no_stateful_decoder(folder):
    x = ops.parameter([1, 3], ov.Type.f32)
    with pytest.raises(ModelError, match="not stateful"):
        load_model(ov.Model([ops.relu(x)], [x]), tokenizer=folder)
