"""GGUF files read as the models that they were made from. `test_llama_cpp.py` holds both to llama.cpp."""

import json
import pickle
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kvactors as kv
from kvactors.errors import ModelError
from kvactors.models import convert_model, load_model
from kvactors.models.sources.gguf.names import choose_gguf
from kvactors.models.spec import projections, tensors
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.models.drive import Stateful, graph_of, some_tokens
from tests.models.variants import GGUF_VARIANTS, write_variant
from tests.tiny import CHATML
from tests.tiny_families import QWEN3_5_MOE, write_family
from tests.tiny_gguf import write_gguf

TOKENS = some_tokens(60)


@pytest.mark.parametrize("variant", [name for name in GGUF_VARIANTS if "moe" not in name])
def test_a_file_gives_the_logits_of_its_folder(tmp_path, variant):
    folder = write_variant(tmp_path / "m", GGUF_VARIANTS[variant])
    models = [load_model(each, weights="f32") for each in (write_gguf(folder, tmp_path / "m.gguf"), folder)]
    assert_allclose(*(Stateful(model.read_graph()).feed(TOKENS) for model in models), atol=1e-3)
    assert len({(model.vocab_size, model.max_context, model.windows) for model in models}) == 1


@pytest.mark.parametrize("variant", ["granitemoe", "qwen3_moe"])
def test_experts_come_out_of_their_stacks(tmp_path, variant):
    folder = write_variant(tmp_path / "m", GGUF_VARIANTS[variant])
    packed, original = load_model(write_gguf(folder, tmp_path / "m.gguf")).built, load_model(folder).built
    assert packed.spec == original.spec
    for tensor in tensors(original.spec):
        assert_array_equal(packed.source.read(tensor), original.source.read(tensor))


def test_fused_tensors_read_like_separate_ones(tmp_path):
    def fuse(stored):
        fusions = {
            "blk.1.attn_qkv": ("attn_q", "attn_k", "attn_v"),
            "blk.0.attn_qkv_gate": ("attn_qkv", "attn_gate"),
        }
        fusions["blk.0.ssm_beta_alpha"] = "ssm_beta", "ssm_alpha"
        fusions["blk.2.ffn_gate_up_exps"] = "ffn_gate_exps", "ffn_up_exps"
        for name, parts in fusions.items():
            stored[f"{name}.weight"] = np.concatenate(
                [stored.pop(f"{name[:6]}{p}.weight") for p in parts], -2
            )
        return stored | {"blk.3.nextn.enorm.weight": np.ones(4, np.float32)}

    folder, drafting = write_family(tmp_path / "m", QWEN3_5_MOE), {"qwen35moe.block_count": 4}
    drafting["qwen35moe.nextn_predict_layers"] = 1
    plain = load_model(write_gguf(folder, tmp_path / "a.gguf", "Q8_0")).built
    fused = load_model(write_gguf(folder, tmp_path / "b.gguf", "Q8_0", tensors=fuse, metadata=drafting)).built
    for tensor in tensors(plain.spec):
        assert_array_equal(fused.source.read(tensor), plain.source.read(tensor))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q5_1"])
def test_blocks_decode_to_the_rows_that_the_original_rounds_to(tmp_path, kind):
    folder = write_variant(tmp_path / "m", GGUF_VARIANTS["granite"])
    built, original = (
        load_model(write_gguf(folder, tmp_path / "m.gguf", kind)).built,
        load_model(folder).built,
    )
    source, number = pickle.loads(pickle.dumps(built.source)), gguf.GGMLQuantizationType[kind]
    for projection in projections(built.spec):
        blocks = source.blocks(projection)
        for part, tensor in zip(blocks, projection.weights, strict=True):
            assert (part.type, part.scale) == (kind, projection.scale)
            assert_array_equal(part.data, gguf.quantize(original.source.read(tensor), number))
        decoded = np.concatenate(
            [gguf.dequantize(part.data, number) * np.float32(part.scale) for part in blocks]
        )
        assert_array_equal(np.concatenate([*source.matrix(projection)]), decoded)


def test_a_file_chats_with_its_own_tokenizer_template_and_end_tokens(folder, tmp_path):
    sampling = {"general.sampling.temp": 0.6, "tokenizer.chat_template.tool_use": "{{ tools }}" + CHATML}
    path = write_gguf(folder, tmp_path / "sha256-12", "BF16", metadata=sampling)
    model, expected = load_model(path), Tokenizer.load(folder)
    assert (model.name, model.eos_tokens, model.generation["temperature"]) == ("sha256-12", (2, 0), 0.6)
    tokenizer = Tokenizer.load(model.tokenizer)
    assert (tokenizer.fingerprint, tokenizer.templates.keys()) == (
        expected.fingerprint,
        {"default", "tool_use"},
    )
    with kv.start(path, devices=["CPU"]) as rt:
        chat = rt.spawn()
        reply = chat.generate("Hello wörld", regex="[0-9]{3}")
        prompt = "<|im_start|>user\nHello wörld<|im_end|>\n<|im_start|>assistant\n"
        assert chat.tokens[: reply.usage.prompt_tokens] == expected.encode(prompt)
    assert reply.text.isdigit()


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, {}),
        ({"temp": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"penalty_repeat": 1.25}, {"repetition_penalty": 1.25}),
    ],
)
def test_a_files_sampling_defaults_take_effect(folder, tmp_path, stored, expected):
    metadata = {f"general.sampling.{key}": value for key, value in stored.items()}
    model = load_model(write_gguf(folder, tmp_path / "m.gguf", metadata=metadata))
    assert kv.Options.from_generation_config(model.generation) == kv.Options(**expected)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_suppressed_tokens_are_never_written_even_after_a_restart(folder, tmp_path, as_gguf):
    suppressed = [*range(7), *range(8, 400)]  # The last ones are outside the vocabulary.
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    metadata = {"tokenizer.ggml.suppress_tokens": suppressed}
    model = write_gguf(folder, tmp_path / "m.gguf", metadata=metadata) if as_gguf else folder
    for _ in range(2):
        with kv.start(model, devices=["CPU"], store=tmp_path / "store") as rt:
            assert rt.open("chat").generate("Hi", max_tokens=3).tokens == [7, 7, 7]


def test_a_sentencepiece_vocabulary_joins_by_score(folder, tmp_path):
    pieces = ["\u2581", "a", "b", "c", "bc", "ab", "\u2581a"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[6] * 256, *[1] * len(pieces)]}
    vocabulary |= {
        "scores": [-float(at) for at in range(len(tokens))],
        "bos_token_id": 1,
        "add_bos_token": None,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    tokenizer = Tokenizer.load(
        load_model(write_gguf(folder, tmp_path / "m.gguf", metadata=metadata)).tokenizer
    )
    ids = tokenizer.encode("abc é")
    assert [tokens[token] for token in ids] == ["\u2581a", "bc", "\u2581", "<0xC3>", "<0xA9>"]
    assert (tokenizer.prefix, tokenizer.decode(ids)) == ([1], "abc é")


def test_a_split_file_loads_by_any_part_or_by_its_folder(folder, tmp_path):
    (home := tmp_path / "split").mkdir()
    write_gguf(folder, home / "m.gguf", split=8)
    parts = sorted(home.iterdir())
    assert len(parts) == 3
    assert graph_of(parts[1]) == graph_of(home) == graph_of(write_gguf(folder, tmp_path / "m.gguf"))
    with pytest.raises(ModelError, match="one of 3 parts"):
        load_model(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[2].unlink()
    with pytest.raises(ModelError, match=f"has no {parts[2].name}"):
        load_model(parts[0])


def test_a_converted_file_stands_alone(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "m.gguf", "Q8_0")
    model, output = load_model(path), convert_model(path, output=tmp_path / "out")
    path.unlink()
    converted = load_model(output)
    assert (converted.fingerprint, converted.eos_tokens) == (model.fingerprint, model.eos_tokens)
    assert Tokenizer.load(converted.tokenizer).templates == {"default": CHATML}


def test_a_second_start_parses_no_header(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "m.gguf")
    script = "import sys; sys.modules['gguf'] = None; from kvactors.models import load_model;"
    script += "print(load_model(sys.argv[1]).fingerprint)"
    fingerprint = load_model(path).fingerprint
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == fingerprint


def test_a_file_that_is_cut_anywhere_says_so(folder, tmp_path):
    data = write_gguf(folder, path := tmp_path / "m.gguf", "Q4_0").read_bytes()
    load_model(path)
    for size in [0, 3, 20, *range(50, 9000, 411), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match=r"m\.gguf is damaged \(it is cut short"):
            load_model(path)


def test_a_damaged_header_loads_or_is_refused_cleanly(folder, tmp_path):
    data, rng = write_gguf(folder, tmp_path / "m.gguf", "Q4_0").read_bytes(), np.random.default_rng(0)
    refused = 0
    for at in [*rng.integers(0, 700, 40), *rng.integers(700, 7500, 20)]:
        (path := tmp_path / f"{at}.gguf").write_bytes(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        try:
            load_model(path)
        except ModelError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer, 'novel', is unknown"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer, 'default', is unknown"),
        ({"tokenizer.ggml.model": "bert"}, "unknown kind 'bert'"),
        ({"llama.expert_count": 8}, "num_experts"),
        ({"llama.attention.causal": False}, "embedding model"),
        ({"llama.block_count": None}, "lacks 'block_count'"),
        ({"llama.block_count": 3}, r"no tensor blk\.2"),
        ({"llama.block_count": 1}, r"blk\.1\..* belongs to nothing"),
        ({"llama.feed_forward_length": 64}, r"shape of blk\.0\.ffn_gate"),
    ],
)
def test_what_cannot_be_run_is_named(folder, tmp_path, changes, named):
    with pytest.raises(ModelError, match=named):
        load_model(write_gguf(folder, tmp_path / "m.gguf", metadata=changes))


def test_a_quantisation_is_chosen_by_its_name():
    split = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    files = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m.F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *split]
    choices = {
        None: files[1:2],
        "f16": files[2:3],
        "UD-Q4_K_M": files[:1],
        "Q8_0": split,
        files[3]: files[3:4],
    }
    assert {tag: choose_gguf("repo", files, tag) for tag in choices} == choices
    with pytest.raises(ModelError, match=r"no GGUF file for Q4_K\. Name one of these: .*m-BF16\.gguf"):
        choose_gguf("repo", files, "Q4_K")
    with pytest.raises(ModelError, match="several GGUF models"):
        choose_gguf("repo", ["one-Q4_K_M.gguf", "other-Q4_K_M.gguf"], None)
