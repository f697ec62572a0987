"""Turns a GGUF file's vocabulary into a tokenizer that gives the same ids as llama.cpp's."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, with numbers in runs of so many digits."""
    return (
        rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _cased_words(digits: int, ending: str = "") -> str:
    """GPT-4o's pattern, which also parts words where a capital follows a small letter."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# These take a word that is in the vocabulary whole, whatever the merges say, and start a text with BOS.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_LIKE_TEKKEN = ("tekken", "pixtral")
_SPLITS = {
    **dict.fromkeys((*_LIKE_LLAMA3, "dbrx", "smaug-bpe"), (_words(3),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"), (_words(1),)),
    **dict.fromkeys(
        ("smollm", "refact", "starcoder", "command-r", "exaone", "minerva-7b"), (r"\p{N}", _GPT2)
    ),
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt", "mellum", "trillion", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("gpt-4o", "llama4"), (_cased_words(3, f"{_CONTRACTION}?"),)),
    **dict.fromkeys(_LIKE_TEKKEN, (_cased_words(1),)),
    "qwen35": (_words(1, r"\p{L}\p{M}"),),
}
"""The patterns that cut a text into words, one after another, by llama.cpp's name for the pre-tokenizer."""

# A file names one end token where a model has several, so the others are known by their text.
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"}
_ENDINGS |= {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}
_PADDING = re.compile(r"\[PAD\d+]")
_SPACE = "\u2581"


class Vocabulary:
    """Raises KeyError for a key that the file lacks, and ValueError for an unknown tokenizer."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata
        self._own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._tokens: list[str] = list(self._own["tokens"])
        self._types: list[int] = self._own.get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        while _PADDING.fullmatch(self._tokens[-1]):  # These only fill the embedding's rows, and have no text.
            self._tokens.pop()
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    def start_token(self) -> int | None:
        return self._ids.get(self._named("bos") or "")

    def end_tokens(self) -> list[int]:
        named = (self._own.get(f"{name}_token_id") for name in ("eos", "eot", "eom"))
        known = sorted(self._ids[token] for token in _ENDINGS if token in self._ids)
        return [*(token for token in named if token is not None), *known]

    def config(self) -> dict[str, Any]:
        """Returns tokenizer_config.json."""
        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        config: dict[str, Any] = {f"{new}_token": self._named(old) for new, old in names.items()}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        config["chat_template"] = {
            name: self._metadata[key] for name, key in keys.items() if key in self._metadata
        }
        return config

    def tokenizer(self) -> Tokenizer:
        kind = self._own["model"]
        if kind not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"its tokenizer is of the unknown kind {kind!r}")
        tokenizer = self._byte_level() if kind == "gpt2" else self._sentencepiece()
        tokenizer.add_tokens(self._added_tokens())
        usual = kind != "gpt2" or self._own["pre"] in (*_LIKE_LLAMA3, *_LIKE_TEKKEN)
        if (bos := self._named("bos")) and (self._own.get("add_bos_token", usual) or kind == "gemma4"):
            start = {"id": "BOS", "ids": [self._ids[bos]], "tokens": [bos]}
            tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[start])
        return tokenizer

    def _named(self, name: str) -> str | None:
        """SentencePiece vocabularies have the first three at fixed places, unless the file says otherwise."""
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if self._own["model"] == "llama" else None
        token = self._own.get(f"{name}_token_id", usual)
        return self._tokens[token] if token is not None and token < len(self._tokens) else None

    def _added_tokens(self) -> list[AddedToken]:
        # The file does not say that Phi-3's markers swallow spaces, so llama.cpp too goes by the name.
        strips = re.search("phi-?3", self._metadata.get("general.name", ""), re.IGNORECASE) is not None
        added = []
        for token, kind in zip(self._tokens, self._types, strict=False):
            special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in _ENDINGS
            if special or kind == TokenType.USER_DEFINED:
                rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
                added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
        return added

    def _byte_level(self) -> Tokenizer:
        if (name := self._own.get("pre")) not in _SPLITS:
            raise ValueError(f"its pre-tokenizer, {name or 'default'!r}, is unknown")
        whole_words = name in (*_LIKE_LLAMA3, *_LIKE_TEKKEN)
        tokenizer = Tokenizer(models.BPE(self._ids, self._merges(), ignore_merges=whole_words))
        if self._own.get("normalizer.nfc"):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        scored = self._own["model"] == "llama"
        merges = self._merges_from_scores() if scored else self._merges()
        model = models.BPE(self._ids, merges, unk_token=self._named("unknown"), byte_fallback=True)
        encode = [normalizers.Replace(" ", _SPACE)]
        decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._own.get("add_space_prefix", scored):
            encode.insert(0, normalizers.Prepend(_SPACE))
            decode.append(decoders.Strip(" ", 1, 0))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encode), decoders.Sequence(decode)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        pairs = ((merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in self._own["merges"])
        return [
            pair
            for pair in pairs
            if pair[0] in self._ids and pair[1] in self._ids and "".join(pair) in self._ids
        ]

    def _merges_from_scores(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the token with the highest score."""
        ids, scores = self._ids, self._own["scores"]
        normal = (token for token, index in ids.items() if self._types[index] == TokenType.NORMAL)
        return [
            (token[:at], token[at:])
            for token in sorted(normal, key=lambda token: -scores[ids[token]])
            for at in range(1, len(token))
            if token[:at] in ids and token[at:] in ids
        ]
