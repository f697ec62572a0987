"""Translates OpenAI's names for options into ours, for `Runtime.complete` and for request bodies."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal

from typing_extensions import TypeForm

from kvactors._base.option_keywords import OptionKeywords, Value
from kvactors._base.validation import checked, refuse_unknown
from kvactors.errors import InvalidRequest
from kvactors.options import without_sentinels
from kvactors.schemas.values import as_schema

_LABELS = ("model", "user", "metadata", "stream_options")
_FORMATS = ("text", "json_object", "json_schema")


class CompletionKeywords(OptionKeywords[Value], total=False):
    """OpenAI's names, with None for any option's default:

    max_completion_tokens         As max_tokens, and before it.
    response_format               As json_schema: OpenAI's dict, or a type.
    logprobs=True, top_logprobs   As logprobs.
    reasoning_effort              For the chat template. "none" switches thinking off where it can.
    continue_final_message        The last message is the assistant's, and serves as prefill.
    n                             Only 1. For more, see `Conversation.sample`.
    model, user, metadata         Taken, like stream_options, and without effect.
    """

    max_completion_tokens: int | None
    response_format: TypeForm[Value] | UnionType | Mapping[str, Any] | None
    top_logprobs: int | None
    reasoning_effort: str | None
    continue_final_message: bool | None
    n: Literal[1] | None
    model: str | None
    user: str | None
    metadata: Mapping[str, str] | None
    stream_options: Mapping[str, Any] | None


_NAMES = [name for name in CompletionKeywords.__annotations__ if name != "continue_final_message"]


def from_openai_chat(
    messages: list[dict[str, Any]], given: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the messages to answer and our options. It is `from_openai` with continue_final_message."""
    options = from_openai({name: each for name, each in given.items() if name != "continue_final_message"})
    if not checked(given.get("continue_final_message") or False, bool, "continue_final_message"):
        return messages, options
    return final_message_as_prefill(messages, options)


def final_message_as_prefill(
    messages: list[dict[str, Any]], options: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    *earlier, final = messages
    if not earlier or final["role"] != "assistant" or "tool_calls" in final:
        raise InvalidRequest(
            "To be continued, as with continue_final_message, the last message must be the assistant's, "
            "follow another, and have no tool calls."
        )
    prefill = final["content"] + checked(options.get("prefill", ""), str, "prefill")
    return earlier, options | {"prefill": prefill}


def from_openai(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our options, from OpenAI's and ours mixed. What cannot be honoured is an InvalidRequest."""
    refuse_unknown(given, _NAMES, "option")
    ours = {name: each for name, each in given.items() if each is not None and name not in _LABELS}
    if checked(ours.pop("n", 1), int, "n") != 1:
        raise InvalidRequest("n must be 1 here. For several replies, use a conversation's sample.")
    if "max_completion_tokens" in ours:
        ours["max_tokens"] = ours.pop("max_completion_tokens")
    if (schema := _schema(ours.pop("response_format", None))) is not None:
        if "json_schema" in ours:
            raise InvalidRequest("Give response_format or json_schema, not both.")
        ours["json_schema"] = schema
    if (count := _alternatives(ours.pop("logprobs", None), ours.pop("top_logprobs", None))) is not None:
        ours["logprobs"] = count
    if "reasoning_effort" in ours:
        effort = checked(ours.pop("reasoning_effort"), str, "reasoning_effort")
        own = checked(ours.get("template_args", {}), dict[str, Any], "template_args")
        ours["template_args"] = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | own
    return without_sentinels(ours)


def _schema(response_format: Any) -> Any:
    if isinstance(response_format, str) or (
        isinstance(response_format, Mapping) and response_format.get("type") not in _FORMATS
    ):
        raise InvalidRequest(f"response_format takes a dict whose type is one of: {', '.join(_FORMATS)}.")
    return as_schema(response_format)


def _alternatives(logprobs: Any, top: Any) -> Any:
    """OpenAI's `logprobs` is a flag in a chat, and a count like ours in a plain completion."""
    if logprobs is False:
        if top:
            raise InvalidRequest("top_logprobs needs logprobs=True.")
        return None
    if logprobs is True:
        return 0 if top is None else top
    if logprobs is not None and top is not None:
        raise InvalidRequest("With top_logprobs, logprobs is a flag: give logprobs=True.")
    return top if logprobs is None else logprobs
