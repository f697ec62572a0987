import re

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from kvactors.models import load_model
from kvactors.tokenizer.detokenizer import DeltaStream
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.conftest import SMOLLM

TEXTS = ["👩‍👩‍👧‍👦 family", "안녕하세요 세계", "สวัสดีชาวโลก", "a 🙂 b  🙂", "the cat  sat"]


def sentencepiece():
    pieces = ["▁", "t", "h", "e", "c", "a", "▁t", "▁th", "▁the", "▁c", "▁ca", "▁cat"]
    vocabulary = {piece: i for i, piece in enumerate([*(f"<0x{n:02X}>" for n in range(256)), *pieces])}
    merges = [(piece[:-1], piece[-1]) for piece in pieces if len(piece) > 1]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, {})


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return (
        sentencepiece() if request.param == "sentencepiece" else Tokenizer.load(load_model(SMOLLM).tokenizer)
    )


def run(tokenizer, tokens, stops=(), earlier=()):
    stream, deltas = DeltaStream(tokenizer, stops, earlier, not earlier), []
    for token in tokens:
        deltas.append(stream.push(token, None))
        if stream.stopped:
            break
    return [delta for delta in (*deltas, stream.flush()) if delta]


@pytest.mark.parametrize("text", TEXTS)
def test_deltas_are_whole_characters_wherever_a_reply_is_cut_and_continued(tokenizer, text):
    tokens = tokenizer.encode(text)
    for cut in range(len(tokens) + 1):
        deltas = run(tokenizer, tokens[:cut]) + run(tokenizer, tokens[cut:], earlier=tokens[:cut])
        assert "".join(delta.text for delta in deltas) == text
        assert [token for delta in deltas for token in delta.tokens] == tokens


@pytest.mark.parametrize("text", TEXTS)
def test_any_part_of_a_text_can_stop_it(tokenizer, text):
    for start in range(len(text)):
        for stop in {text[start : start + size] for size in (1, 2, 6)}:
            deltas, kept = run(tokenizer, tokenizer.encode(text), [stop]), text[: text.index(stop)]
            assert "".join(delta.text for delta in deltas) == kept
            assert tokenizer.decode([token for delta in deltas for token in delta.tokens]) == kept


def test_an_added_token_decodes_as_the_tokenizers_own_decoder_has_it(tokenizer):
    """Gemma 3 lists the runs of spaces that indent code as added tokens."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    names = ["▁▁▁▁", "ĠĠx", "<b>", "\n\n\n", "two words"]
    backend.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in [*names, "café"]])
    extended, start = Tokenizer(backend, {}), tokenizer.encode("the")
    for name in names:
        tokens = [*start, backend.token_to_id(name), *start]
        assert "".join(delta.text for delta in run(extended, tokens)) == backend.decode(tokens)
    assert extended.decode([backend.token_to_id("café")]) == "café"


def test_text_after_a_marker_gets_no_space_before_it():
    backend = sentencepiece().backend
    backend.add_special_tokens(["<s>"])
    ids, ends = Tokenizer(backend, {}).encode_with_ends("the <s>", controls=False, after_marker=True)
    assert (ids[:3], backend.decode(ids), ends[-1]) == (backend.encode("<s>the").ids[1:], "the <s>", 7)


def test_text_streams_whole_from_a_model(rt):
    text = " ".join(TEXTS)
    with rt.spawn().stream("Hello", regex=text) as turn:
        deltas = [delta.text for delta in turn]
    assert "".join(deltas) == turn.reply.text == text
    assert len(deltas) > 20


@pytest.mark.parametrize(
    ("text", "stops", "kept"),
    [
        ("abXYZWcd", ["XYZW"], "ab"),
        ("Hello world", ["orl"], "Hello w"),
        ("Hello world", ["rld", "worl"], "Hello "),
        ("aXYbXYZ", ["XYZ"], "aXYb"),
        ("aaab", ["aab"], "a"),
        ("XYb", ["XY"], ""),
    ],
)
def test_a_stop_string_is_never_seen_by_the_user_or_the_next_turn(rt, oracle, text, stops, kept):
    chat = rt.spawn()
    with chat.stream("Go", regex=re.escape(text), stop=stops, logprobs=0) as turn:
        assert "".join(delta.text for delta in turn) == kept
    reply = turn.reply
    assert (reply.text, reply.finish_reason, chat.messages[-1]["content"]) == (kept, "stop", kept)
    assert chat.tokens[reply.usage.prompt_tokens :] == reply.tokens == [each.token for each in reply.logprobs]
    oracle.check(chat, "More")
    assert f"assistant\n{kept}<|im_end|>\n<|im_start|>user\nMore" in rt.decode(chat.tokens)


def test_the_start_of_a_stop_string_is_given_back_when_the_reply_ends(rt):
    assert rt.spawn().generate("Go", regex="abXY", stop="XYZ").text == "abXY"
