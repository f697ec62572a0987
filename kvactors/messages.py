"""What a mailbox takes. Every message round-trips through JSON and MessagePack as `Message`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec

from kvactors._base.chat_messages import clean_messages
from kvactors._base.validation import checked, checked_meta
from kvactors.errors import InvalidRequest
from kvactors.options import OptionPatch


class Generate(OptionPatch, frozen=True, tag=True):
    """Reply to `prompt`, or go on from `tokens` or the end of the log. Options hold for this call."""

    prompt: str | None = None
    tokens: list[int] | None = None


class Regenerate(OptionPatch, frozen=True, tag=True):
    """Give another reply in place of the last, which stays as an alternative."""


class Edit(OptionPatch, frozen=True, tag=True):
    """Add another version of message `index` of the history. A user's message is then answered."""

    index: int
    content: str
    tool_calls: list[dict[str, Any]] | None = None
    """Calls in place of those of an assistant's message. None keeps them."""


class Sample(OptionPatch, frozen=True, tag=True):
    """Give `n` replies in one batch. They are alternatives, and the first is selected."""

    prompt: str | None = None
    n: int = 1


class SetOptions(OptionPatch, frozen=True, tag=True):
    """Change the conversation's default options, all or nothing."""


class _Verb(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Rewind(_Verb, frozen=True, kw_only=True):
    """Drop the last `turns` turns (one by default), or keep the first `to` tokens.

    With `revision`, it is refused unless that is still the conversation's revision. With `keep`,
    what it drops stays as an alternative. With a `mark` from a group, or a node's id, it goes there.
    """

    turns: int | None = None
    to: int | None = None
    revision: int | None = None
    keep: bool = False
    mark: str | None = None


class Select(_Verb, frozen=True):
    """Switch to version `n` of message `index` of the history, and to what last followed it."""

    index: int
    n: int


class Prune(_Verb, frozen=True):
    """Forget every version that is off the current path."""


class Redo(_Verb, frozen=True):
    """Undo the last rewind."""


class Fork(_Verb, frozen=True, kw_only=True):
    """Start an independent conversation from this one, or from its first `to` tokens.

    Unless they are given, it has this one's `temporary` and `meta`, and draws seeds of its own.
    """

    to: int | None = None
    name: str | None = None
    temporary: bool | None = None
    seed_key: str | None = None
    meta: dict[str, Any] | None = None


class SetMeta(_Verb, frozen=True):
    """Change some keys of the conversation's `meta`. A value of None removes its key."""

    changes: dict[str, Any]


class Append(_Verb, frozen=True):
    """Add a message without generating. `fields` are further keys for the template, such as tool_calls.

    `content` is text or a list of text parts. A tool's is whatever it returned.
    """

    content: Any
    role: str = "user"
    fields: dict[str, Any] = {}


class Feed(_Verb, frozen=True):
    """Append ids and return raw logits."""

    tokens: list[int]
    logits: Literal["last", "all"] | None = "last"


class Choose(_Verb, frozen=True):
    """Answer `prompt` with the likeliest of `choices`."""

    prompt: str | None
    choices: list[str]


class Score(_Verb, frozen=True):
    """Return the log-probability of `text` as a continuation."""

    text: str


class ScoreTokens(_Verb, frozen=True):
    """Score `text`, or ids, token by token, each with its `top` likeliest alternatives."""

    text: str | list[int]
    top: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0


class RunProbe(_Verb, frozen=True):
    """Weigh `choices` as answers to `prompt`, and leave no trace.

    Each follows `prefill`. With `end`, each includes its end of turn.
    """

    prompt: str | None
    choices: list[str]
    prefill: str | None = None
    end: bool = False


class Compact(_Verb, frozen=True):
    """Put a summary in place of all but the last `keep_turns` turns. The model writes it if none is given."""

    summary: str | None = None
    keep_turns: Annotated[int, msgspec.Meta(ge=0)] = 2


class SetDynamicOptions(_Verb, frozen=True):
    """ONNX Runtime's dynamic options, once parsed: keep at most `keep` tokens, and set the workload type."""

    keep: int | None = None
    workload_type: str | None = None


class Save(_Verb, frozen=True):
    """Write a snapshot, with the KV cache or without."""

    path: str
    kv: bool = True


class Park(_Verb, frozen=True):
    """Move the KV cache off the device."""


class Move(_Verb, frozen=True):
    """Migrate to another device and stay there."""

    device: str


class Cancel(_Verb, frozen=True):
    """Stop the reply in progress. This message overtakes the others."""


class Close(_Verb, frozen=True):
    """Cancel the reply in progress, fail what is queued, and free the KV cache."""


class Delete(_Verb, frozen=True):
    """As Close, and erase the conversation from the store."""


Message = (
    Generate | SetOptions | Rewind | Redo | Fork | Append | Feed | Choose | Score
    | SetDynamicOptions | Save | Park | Move | Cancel | Close
    | Regenerate | Edit | Sample | Select | Prune | Delete
    | SetMeta | ScoreTokens | RunProbe | Compact
)  # fmt: skip
Generating = Generate | Regenerate | Edit | Sample
"""The messages that can be streamed."""
Writing = Generating | Compact
"""The messages that have the model write, and that Cancel stops."""
Computing = Writing | Feed | Choose | Score | ScoreTokens | RunProbe
"""The messages that run the model."""
Overtaking = Cancel | Close | Delete
"""The messages that take effect at once, ahead of those that are queued."""
MAX_SAMPLES = 128
M = TypeVar("M", bound=Message)


def validated(message: M) -> M:
    """Returns a copy of `message` whose field types are known to be right."""
    if type(message) not in get_args(Message):
        raise InvalidRequest(
            f"A mailbox takes messages such as kvactors.Generate, not {type(message).__name__}."
        )
    if isinstance(message, Append) and isinstance(message.fields, Mapping):
        cleaned = clean_messages([{**message.fields, "role": message.role, "content": message.content}])
        if len(cleaned) != 1:
            raise InvalidRequest(f"append takes one message, and this content makes {len(cleaned)}.")
        [fields] = cleaned
        message = type(message)(fields.pop("content"), fields.pop("role"), fields)
    copy = checked(message, type(message), type(message).__name__, prose=not isinstance(message, Save | Fork))
    if isinstance(copy, Sample) and not 1 <= copy.n <= MAX_SAMPLES:
        raise InvalidRequest(f"sample takes n from 1 to {MAX_SAMPLES}, not {copy.n}.")
    if isinstance(copy, SetMeta | Fork):
        checked_meta(copy.changes if isinstance(copy, SetMeta) else copy.meta)
    if isinstance(copy, Edit) and copy.tool_calls:
        [reply] = clean_messages([{"role": "assistant", "tool_calls": copy.tool_calls}])
        return msgspec.structs.replace(copy, tool_calls=reply["tool_calls"])
    return copy
