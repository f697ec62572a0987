"""A model's tokenizer and chat template, and the tokens with which they end a reply."""

from collections.abc import Iterable
from typing import Any

from kvactors.text.composer import Composer
from kvactors.text.template import Template
from kvactors.text.tokenizer import Tokenizer


class ModelText:
    def __init__(self, tokenizer: Any, eos_tokens: Iterable[int]) -> None:
        """`tokenizer` is what `Tokenizer.load` takes. `eos_tokens` are those of the model's config."""
        self.tokenizer = loaded = Tokenizer.load(tokenizer)
        self.composer = Composer(Template(loaded))
        marker = loaded.encode(self.composer.end_of_turn.strip())
        self.end_of_turn = [token for token in marker[-1:] if token in loaded.control_ids]
        named = loaded.controls.get(loaded.named().get("eos_token", ""))
        self.eos_tokens = frozenset([*eos_tokens, *self.end_of_turn, *([] if named is None else [named])])
        self.fingerprint = loaded.fingerprint
