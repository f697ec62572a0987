"""llama.cpp runs the same GGUF files, as the oracle for their tokenizers and their logits."""

import ctypes
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvactors as kv
from kvactors.models import load_model
from kvactors.models.locate import find
from kvactors.models.sources.gguf.header import read_header
from kvactors.models.sources.gguf.vocabulary import Vocabulary
from kvactors.models.spec import tensors
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.conftest import SMOLLM
from tests.models.drive import log_softmax, some_tokens
from tests.models.test_export import reference
from tests.models.variants import GGUF_VARIANTS, write_variant
from tests.tiny_families import save_tensors
from tests.tiny_gguf import tile_value_heads, write_gguf

pytestmark = pytest.mark.llama_cpp

TOKENS = some_tokens(96)
ROOT = Path(__file__).parents[2]
TEXTS = [
    *((ROOT / name).read_text("utf-8") for name in ("README.md", "kvactors/models/rope.py")),
    "I'LL pay 1234567.89 €, won't I?\r\n\r\n\t\tÜber  naïve cafe\u0301 ½ ²  ",
    " Привет, мир! 你好，世界。こんにちは 안녕하세요 नमस्ते दुनिया สวัสดี مرحبا 👩‍👩‍👧 🙂\n\n\n",  # noqa: RUF001
    "def f():\n" + " " * 40 + "return {'a': [1, 22, 333]}  # camelCaseHTTPServer/a_b\n",
]
# K-quants need rows of 256 values.
WIDE = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
INT8_ROUNDING = 0.008
"""What it adds to the KL of these tiny models when weights are rounded to int8 anew."""


def quantise(path, kind):
    import llama_cpp

    target, options = path.with_name(f"{kind}.gguf"), llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert not llama_cpp.llama_model_quantize(bytes(path), bytes(target), ctypes.byref(options))
    return target


def oracle_logits(path, tokens):
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


def divergence(right, found):
    right, found = log_softmax(right), log_softmax(found)
    return (np.exp(right) * (right - found)).sum(axis=1).mean()


def with_rounded_weights(folder, path):
    """Returns a copy of the model's folder that has the values of the GGUF file's matrices."""
    original, rounded = load_model(folder).built, load_model(path).built.source
    stored = {tensor.name: original.source.read(tensor) for tensor in tensors(original.spec)}
    for tensor in (each for each in tensors(original.spec) if len(each.shape) == 2):
        stored[tensor.name] = rounded.read(tensor)
        if ".linear_attn." in tensor.name:
            delta = original.spec.layers[0].mixer
            back = replace(delta, key_heads=delta.value_heads // delta.key_heads)
            stored[tensor.name] = np.ascontiguousarray(
                tile_value_heads(tensor.name, stored[tensor.name], back)
            )
    (copy := path.with_suffix("")).mkdir()
    shutil.copyfile(folder / "config.json", copy / "config.json")
    save_tensors(copy, original.config["model_type"], stored)
    return copy


def assert_as_close_as_the_oracle(folder, path, texts=(TOKENS,), allowance=0.0, **settings):
    """Both are held to transformers on the file's own weights, so only their arithmetic counts."""
    rounded, ours, theirs = with_rounded_weights(folder, path), 0, 0
    with kv.start(path, devices=["CPU"], **settings) as rt:
        for tokens in texts:
            right = reference(rounded, tokens)
            ours += divergence(right, np.array(rt.spawn().feed(tokens, logits="all"))) / len(texts)
            theirs += divergence(right, oracle_logits(path, tokens)) / len(texts)
    print(f"KL {ours:.5f}, and llama.cpp's {theirs:.5f}")
    assert ours < 1.15 * theirs + allowance


def assert_same_ids(path, tokenizer):
    from llama_cpp import Llama

    oracle = Llama(str(path), vocab_only=True, verbose=False)
    markers = "".join(f"{marker}user\nHi. " for marker in list(tokenizer.controls)[-3:])
    for text in [*TEXTS, markers]:
        assert tokenizer.prefix + tokenizer.encode(text) == oracle.tokenize(text.encode(), special=True)
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def widened(config):
    wide = {key: size for key, size in WIDE.items() if key in config or key != "moe_intermediate_size"}
    return config | wide | ({"num_attention_heads": 8} if config.get("model_type") == "phi3" else {})


@pytest.mark.parametrize("variant", GGUF_VARIANTS)
def test_llama_cpp_reads_the_tests_files_as_transformers_reads_their_folders(tmp_path, variant):
    """The other tests mean something only if `write_gguf` has llama.cpp's conventions."""
    folder = write_variant(tmp_path / "m", GGUF_VARIANTS[variant])
    logits = oracle_logits(write_gguf(folder, tmp_path / "m.gguf"), TOKENS)
    assert divergence(reference(folder, TOKENS), logits) < 1e-3


@pytest.mark.parametrize("variant", [name for name in GGUF_VARIANTS if name != "granite4"])
def test_each_family_is_as_close_to_transformers_as_in_llama_cpp(tmp_path, variant):
    folder = write_variant(tmp_path / "m", widened(GGUF_VARIANTS[variant]))
    path = quantise(write_gguf(folder, tmp_path / "m.gguf"), "Q4_K_M")
    if load_model(path).built.spec.has_experts:
        # Any rounding flips some choices of experts, so on one text either side may be twice as far off.
        # The KV is f16, as llama.cpp's is. With int8 KV the means are up to 1.16 times llama.cpp's.
        texts = np.random.default_rng(0).integers(3, 290, (8, 200)).tolist()
        assert_as_close_as_the_oracle(folder, path, texts, kv_precision="f16")
    else:
        assert_as_close_as_the_oracle(folder, path)


@pytest.mark.parametrize(
    ("kind", "kernels", "allowance"),
    [
        *((kind, "native", 0) for kind in ("Q8_0", "Q6_K", "Q5_K_S", "Q4_K_S", "Q4_0")),
        *((kind, "native", INT8_ROUNDING) for kind in ("F16", "Q5_1", "Q3_K_M", "IQ4_XS")),
        ("Q4_K_M", "stock", INT8_ROUNDING),
    ],
)
def test_each_type_is_as_close_to_transformers_as_in_llama_cpp(tmp_path, kind, kernels, allowance):
    """The KV is f16, as llama.cpp's is, so that only the weights' formats are compared."""
    folder = write_variant(tmp_path / "m", widened({}))
    path = quantise(write_gguf(folder, tmp_path / "m.gguf"), kind)
    assert_as_close_as_the_oracle(folder, path, allowance=allowance, kernels=kernels, kv_precision="f16")


def test_a_trained_model_has_the_same_ids_and_is_as_close(tmp_path):
    folder = find(SMOLLM).folder
    path = quantise(write_gguf(folder, tmp_path / "m.gguf", "BF16", pre="smollm"), "Q4_0")
    tokenizer = Tokenizer.load(load_model(path).tokenizer)
    assert_same_ids(path, tokenizer)
    assert tokenizer.fingerprint == Tokenizer.load(folder).fingerprint
    # Over one passage, the luck of rounding moves the ratio by more than the limit allows.
    passages = [tokenizer.encode(text)[at : at + 200] for text in TEXTS[:2] for at in range(0, 1000, 200)]
    assert_as_close_as_the_oracle(folder, path, passages)


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        *(
            ("ibm-granite/granite-4.0-350m", pre)
            for pre in ("dbrx", "lfm2", "qwen2", "qwen35", "tekken", "gpt-4o")
        ),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
    ],
)
def test_each_pre_tokenizer_gives_the_same_ids_on_a_real_vocabulary(folder, tmp_path, name, pre):
    real = find(name, "tokenizer").folder
    write_variant(
        folder, {"vocab_size": Tokenizer.load(real).backend.get_vocab_size(), "tie_word_embeddings": True}
    )
    for file in "tokenizer.json", "tokenizer_config.json":
        (folder / file).write_bytes((real / file).read_bytes())
    path = write_gguf(folder, tmp_path / "m.gguf", "F16", pre=pre)
    assert_same_ids(path, Tokenizer.load(load_model(path).tokenizer))


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2"])
def test_llama_cpps_own_vocabularies_give_the_same_ids(name):
    if not (models := os.environ.get("LLAMA_CPP_MODELS")):
        pytest.skip("LLAMA_CPP_MODELS does not name the models/ folder of llama.cpp's source")
    path = Path(models, f"ggml-vocab-{name}.gguf")
    assert_same_ids(path, Tokenizer(Vocabulary(read_header([path]).metadata).tokenizer(), {}))
