"""A model's tokenizer and chat templates, and the tokens with which they end a reply."""

from collections.abc import Iterable
from typing import Any

from kvactors.errors import InvalidRequest
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.templates.log_writer import LogWriter
from kvactors.templates.template import COMPLETION
from kvactors.tokenizer.tokenizer import Tokenizer


class ModelText:
    def __init__(self, tokenizer: Any, eos_tokens: Iterable[int]) -> None:
        """`tokenizer` is what `Tokenizer.load` takes. `eos_tokens` come from the model's config."""
        self._has_tokenizer = tokenizer is not None
        self.tokenizer = loaded = Tokenizer.load(tokenizer)
        self.reply_format = ReplyFormat(loaded)
        calls = self.reply_format.calls
        names = (loaded.named().get("eos_token"), calls and calls.handover)
        eos_tokens = [*eos_tokens, *(loaded.markers[name] for name in names if name in loaded.markers)]
        sources = loaded.templates
        default = sources.get("default") or sources.get("tool_use") or COMPLETION
        self._plain = self._with_tools = LogWriter(default, loaded, eos_tokens)
        if sources.get("tool_use", default) != default:
            self._with_tools = LogWriter(sources["tool_use"], loaded, eos_tokens)
        marker = loaded.encode(self._plain.adapter.features.end_of_turn.strip())
        self.end_of_turn = [token for token in marker[-1:] if token in loaded.control_ids]
        # gpt-oss closes its reasoning with the marker that closes a user's message.
        self.eos_tokens = frozenset([*eos_tokens, *self.end_of_turn]) - self.reply_format.markers.keys()
        _ = loaded.fingerprint  # It reads the whole vocabulary, which would stall the first load or save.

    def writer(self, tools: bool) -> LogWriter:
        return self._with_tools if tools else self._plain

    def reads_variable(self, name: str) -> bool:
        """Whether the chat template reads `name`. For "tools", that is the template used with tools."""
        return name in self.writer(name == "tools").adapter.template.variables

    def require_tokenizer(self, what: str) -> None:
        if not self._has_tokenizer:
            raise InvalidRequest(
                f"{what} needs a tokenizer, and the model was loaded without one. "
                "Pass tokenizer=, or work in token ids."
            )

    def require_variable(self, name: str) -> None:
        """Raises unless the chat template reads `name`, such as "tools"."""
        if not self.reads_variable(name):
            raise InvalidRequest(
                f"The model's chat template has no place for {name}, so the model would not see "
                f"them. Use a model that was trained with {name}, or describe them in the system prompt."
            )
