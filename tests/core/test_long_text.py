"""A long text is tokenized in windows, and gets the ids that it would get whole."""

import random

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from kvactors.tokenizer import windows

PIECES = ["the", " tide", "s", " ", "   ", "\n\n", "1234567", "潮汐", "🌊", "é", ".", "<s>", "a" * 30]


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
def test_windows_give_the_whole_texts_ids_and_ends(monkeypatch, splitter):
    monkeypatch.setattr(windows, "WINDOW", 1000)
    monkeypatch.setattr(windows, "MARGIN", 200)
    mixed, sizes = "".join(random.Random(0).choices(PIECES, k=3000)), []
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.train_from_iterator([mixed[:3000]], trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>"]))

    def encode(text):
        sizes.append(len(text))
        return backend.encode(text)

    for text in (mixed, "7 " * 3000, "a" * 5001, " " * 5001, "🌊" * 3000, "z" * 3000, ""):
        whole, (ids, ends) = backend.encode(text), windows.encode_in_windows(encode, text)
        assert (ids, list(ends)) == (whole.ids, [end for _, end in whole.offsets])
        assert text is not mixed or max(sizes) == 1000
