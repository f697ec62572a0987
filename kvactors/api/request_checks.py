"""Checks a request of token ids before it is sent, so that a batch of them can be refused whole."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvactors._base.threads import run_blocking
from kvactors.api.runtime import RuntimeBase
from kvactors.options import Options


class RequestChecks:
    def __init__(self, rt: RuntimeBase) -> None:
        self._processor, self._persistence = rt._ctx.processor, rt._ctx.persistence
        self.encoder = self._processor.model.encoder
        self.has_tokenizer = self._processor.model.tokenizer is not None

    def is_stored(self, name: str) -> bool:
        return self._persistence is not None and name in self._persistence.database

    def tokens(self, tokens: Sequence[int], what: str) -> None:
        self._processor.check_tokens(tokens, what)

    def merged(self, options: Options, changes: Mapping[str, Any]) -> Options:
        return self._processor.merge(options, changes)

    def grammar(self, options: Options) -> None:
        """Blocks while the grammar is compiled."""
        run_blocking(self._processor.check_grammar(options))
