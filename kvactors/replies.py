"""What a conversation answers with."""

import operator
from collections.abc import Mapping
from typing import Any, Generic, Literal, Self

import msgspec

from kvactors._base.option_keywords import Value
from kvactors.errors import InvalidRequest
from kvactors.schemas.values import STRUCT_KEY, decode_value

FinishReason = Literal["eos", "stop", "tool_calls", "length", "timeout", "cancelled"]


class Exportable(msgspec.Struct, frozen=True):
    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain data, for JSON or a data frame."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields


class TokenLogprob(msgspec.Struct, frozen=True):
    """A token's log-probability under the unmodified model, and the likeliest alternatives."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    entropy: float = 0.0
    """How uncertain the model was at this position, in nats."""


class ToolCall(Exportable, frozen=True):
    """The model's request to run a tool. Its result goes back with `tool_call_id=id`."""

    id: str
    name: str
    arguments: dict[str, Any]


class CallPiece(msgspec.Struct, frozen=True):
    """A stretch of a call's arguments, as JSON text.

    The pieces with one id add up to `ToolCall.arguments`. A broken call never gets its last brace.
    """

    id: str
    name: str
    arguments: str


class Part(msgspec.Struct, frozen=True):
    """A stretch of an assistant's message. Markers, and the space around them, lie between parts."""

    kind: Literal["reasoning", "content", "tool_call"]
    text: str
    start: int
    """Where `text` begins in the decoded tokens of the message's `Span`, in characters."""
    call: ToolCall | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Delta(msgspec.Struct, frozen=True):
    """The next part of a reply. `text` is what `tokens` add, in whole characters, after any prefill."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None
    index: int = 0
    """Which of a `Sample`'s replies the delta belongs to."""
    content: str = ""
    """The answer's next part. Like `reasoning` and `tool_calls`, it lags `text` until it is certain."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    call_pieces: list[CallPiece] = []


class Usage(Exportable, frozen=True):
    prompt_tokens: int
    """The whole context before the reply."""
    cached_tokens: int
    """How many of the prompt's tokens were not computed for this call."""
    completion_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_tokens: int = 0
    """How many of `completion_tokens` are in a reasoning block."""
    dropped_messages: int = 0
    """How many messages this call took out of the context."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


class Reply(Exportable, Generic[Value], frozen=True, kw_only=True, dict=True):
    """What a conversation wrote. As text, and within a message, it stands for its `content`."""

    text: str
    """All that was written. `reasoning`, `content` and `tool_calls` are its parts."""
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    """The calls of the whole message, also if an earlier `generate` wrote its start."""
    tokens: list[int]
    finish_reason: FinishReason
    stop: str | None = None
    """The stop string that ended the reply."""
    usage: Usage
    ttft: float | None = None
    """Seconds from sending the message to the first token; None if there was none."""
    duration: float = 0.0
    logprobs: list[TokenLogprob] | None = None
    probabilities: dict[str, float] | None = None
    """From `choose`: each choice's share of the probability."""
    document: str | None = None
    """Under `json_schema`: the JSON so far, with any part that an earlier call wrote."""
    seed: int | None = None
    """The seed that draws this reply again after the same history. None if nothing was drawn."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"tokens_per_second": self.tokens_per_second}

    def of_schema(self, schema: Mapping[str, Any] | None) -> Self:
        """Has `value` decode as the type that `schema` was made from, if any. Returns the reply."""
        if schema and STRUCT_KEY in schema:
            vars(self)[STRUCT_KEY] = str(schema[STRUCT_KEY])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), vars(self)  # A struct alone would be pickled without its type.

    def __str__(self) -> str:
        return self.content

    def to_message(self) -> dict[str, Any]:
        """Returns the reply as an assistant's chat message, which holds no timings."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in parts.items() if v}

    @property
    def tokens_per_second(self) -> float:
        """The decode rate. The step that gave the first token counts as long as the mean of the others."""
        count, decoding = len(self.tokens), self.duration - (self.ttft or 0)
        if count < 2 or decoding <= 0:
            return 0.0
        steps = count - self.usage.accepted_tokens  # An accepted draft takes no step of its own.
        return count / (decoding * steps / (steps - 1) if steps > 1 else self.duration)

    @property
    def value(self) -> Value:
        """The reply decoded as its `json_schema`: an instance if that was a type, else plain data."""
        if self.document is None:
            raise InvalidRequest("This reply has no value, as it was generated without json_schema.")
        if self.finish_reason == "tool_calls":
            raise InvalidRequest(
                "This reply has no value, as it calls tools. Append their results and generate again, "
                "or give tool_choice='none'."
            )
        if self.finish_reason != "eos":
            raise InvalidRequest(
                f"The reply was cut off ({self.finish_reason}) before its JSON was complete. "
                "Allow it more tokens, or call generate() with the same schema to continue it."
            )
        value: Value = decode_value(self.document, vars(self).get(STRUCT_KEY))
        return value


class Probe(Exportable, frozen=True, kw_only=True):
    """How a conversation would answer, from `probe`."""

    probabilities: dict[str, float]
    """Each choice's share of `mass`. They add up to 1."""
    logprobs: dict[str, float]
    """Each choice's log-probability under the unmodified model."""
    mass: float
    """The choices' share of all that the model could say. If it is small, they do not fit the question."""


class Span(msgspec.Struct, frozen=True):
    """Where a message lies in the token log. Ids added outside any message have the role "raw"."""

    role: str
    content: str
    start: int
    """The message's first token, template markup included. Rewinding to here removes the message."""
    body: int
    """The first token of its content."""
    end: int
    logprobs: tuple[TokenLogprob, ...] = ()
    """One for each token from `body` on, as far as they were generated with `logprobs`."""
    open: bool = False
    """Whether the message is unfinished, so that `generate()` would continue it."""


class Node(msgspec.Struct, frozen=True, kw_only=True):
    """One version of a message in a conversation's tree. Ids outside any message have the role "raw"."""

    id: str
    """A digest of the node and its ancestors, so forks agree on the ids of what they share."""
    parent: str | None
    role: str
    content: str
    fields: dict[str, Any]
    """The message's further keys, such as tool_call_id."""
    tokens: tuple[int, ...]
    """The ids of its content."""
    selected: bool
    """Whether the node is on the current path."""
