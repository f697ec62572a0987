"""The handle on one conversation. Its verbs are sugar for mailbox messages."""

import copy
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from kvactors import messages as mail
from kvactors._base.help import lists_keywords
from kvactors._base.option_keywords import OptionKeywords, Value
from kvactors._base.threads import Promise, wait, wait_shielded
from kvactors._base.validation import checked, refuse_unknown
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.mailbox import Envelope
from kvactors.api.display import Displayable
from kvactors.api.dynamic_options import parse_dynamic_options
from kvactors.api.stream import Pending, Sent, Turn, refuse_inside_stream, withdraw
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.events import ActorStats
from kvactors.kvcache.base import Logits
from kvactors.options import OptionPatch, Options
from kvactors.replies import Node, Part, Probe, Reply, Span, TokenLogprob

P = TypeVar("P", bound=OptionPatch)
Ids = Sequence[int] | Any
"""Token ids: a list, a tuple or a NumPy array."""
Prompt = str | mail.Generating | None
"""A user's turn, or a whole message such as `Regenerate()`."""
_making_handle = threading.Lock()


@lists_keywords
class ConversationBase(Displayable):
    """A conversation's members that wait for nothing, which the async and the blocking handle share."""

    _view = "ChatView"

    def __init__(self, actor: Actor) -> None:
        self._actor, self._lease = actor, actor.ctx.lease()

    @classmethod
    def of(cls, actor: Actor) -> Self:
        """Returns the one handle of this class on `actor`."""
        with _making_handle:
            handle: Self | None = actor.handles[cls]() if cls in actor.handles else None
            if handle is None:
                actor.handles[cls] = weakref.ref(handle := cls(actor))
            return handle

    @property
    def name(self) -> str:
        return self._actor.name

    @property
    def tokens(self) -> list[int]:
        """The log, with the reply in progress as far as it has been delivered."""
        return list(self._actor.log.tokens)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The messages that the model sees."""
        return self._actor.log.messages()

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every message on the current path, also those that have left `messages` to make room."""
        return [node.entry.message() for node in self._actor.record.history.said()]

    @property
    def tree(self) -> list[Node]:
        """Every version of every message, depth first."""
        history = self._actor.record.history
        path = set(history.path())
        return [node.describe(node in path) for node in history.nodes()]

    @property
    def parent(self) -> str | None:
        """The name of the conversation that this one was forked from."""
        return self._actor.lineage.parent

    @property
    def forked_at(self) -> int | None:
        """How many of its parent's tokens a fork began with."""
        return self._actor.lineage.forked_at

    @property
    def spans(self) -> list[Span]:
        """Where each message lies in `tokens`."""
        return self._actor.log.spans()

    @property
    def options(self) -> Options:
        return self._actor.options

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of the JSON data from `set_meta`, which the model never sees."""
        return copy.deepcopy(self._actor.committed.meta)

    @property
    def temporary(self) -> bool:
        """Whether the conversation stays out of the store and out of checkpoints."""
        return self._actor.temporary

    @property
    def kv_length(self) -> int:
        """How many of `tokens` have KV, on the device or parked."""
        return self.stats().kv_length

    @property
    def device(self) -> str:
        return self._actor.binding.worker.label

    @property
    def engine(self) -> str:
        return self._actor.binding.worker.capabilities.kind

    @property
    def revision(self) -> int:
        """A number that rises when the log changes and when a reply starts or ends, and never repeats."""
        return self._actor.revision

    @property
    def can_redo(self) -> bool:
        return bool(self._actor.history.undone)

    @property
    def closed(self) -> bool:
        return self._actor.mailbox.closed

    @property
    def aio(self) -> "Conversation":
        """The async handle, usable from any event loop."""
        return Conversation.of(self._actor)

    def alternatives(self, index: int) -> list[Node]:
        """Returns the versions of `history[index]`, oldest first, or at `len(history)` what might follow."""
        history = self._actor.record.history
        versions = history.versions(checked(index, int, "index"))
        return [node.describe(end is history.head) for node, end in versions]

    def parts(self, span: Span) -> list[Part]:
        """Returns the reasoning, content and tool calls of one of `spans`, in order."""
        if not isinstance(span, Span):
            raise InvalidRequest(f"parts takes one of `spans`, not a {type(span).__name__}.")
        log, start = self._actor.log, span.start
        found = [i for i, entry in enumerate(log.entries) if (entry.start, entry.role) == (start, span.role)]
        if not found:
            raise InvalidRequest(f"No {span.role} message starts at token {start}: the log has changed.")
        return self._actor.ctx.processor.parts(log, found[-1])

    def stats(self) -> ActorStats:
        return self._actor.stats()

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, as `Runtime.encode` does."""
        return self._actor.ctx.processor.encode(text)

    def decode(self, tokens: Ids) -> str:
        """Returns the text of `tokens`, as `Runtime.decode` does."""
        return self._actor.ctx.processor.decode(tokens)

    @overload
    def submit(self, prompt: mail.Sample) -> Pending[list[Reply]]: ...

    @overload
    def submit(
        self,
        prompt: str | mail.Generate | mail.Regenerate | mail.Edit | None = None,
        *,
        tokens: Ids | None = None,
        **options: Unpack[OptionKeywords[Value]],
    ) -> Pending[Reply[Value]]: ...

    @overload
    def submit(self, prompt: mail.Message) -> Pending[Any]: ...

    def submit(
        self,
        prompt: str | mail.Message | None = None,
        *,
        tokens: Ids | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Pending[Any]:
        """Start a reply, or send another message, and return at once. A full mailbox raises Overloaded."""
        if isinstance(prompt, mail.Overtaking):
            raise InvalidRequest(f"{type(prompt).__name__} is not queued, so send it with tell or ask.")
        envelope = self._envelope(_message(prompt, mail.Message, tokens, options))
        self._actor.mailbox.post(envelope, waits=False)
        return Pending(self._actor, envelope, self.of)

    def tell(self, message: mail.Message) -> Sent:
        """Send without waiting. A later failure is logged and becomes an event."""
        if isinstance(message, mail.Overtaking):
            self._overtake(message)
        else:
            self._actor.mailbox.post(self._envelope(message, watched=False), waits=False)
        return Sent()

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"<Conversation {self.name!r} on {self.device} ({self.engine}), {stats.state}: "
            f"{stats.tokens} tokens, KV {stats.kv_length}/{stats.max_context}>"
        )

    def _envelope(self, message: mail.Message, *, streamed: bool = False, watched: bool = True) -> Envelope:
        message = mail.validated(message)
        if isinstance(message, OptionPatch):
            # Bad options are refused now, and not when the actor reaches the message.
            self._actor.ctx.processor.merge(self.options, message.changes())
        # A stream that nobody refers to can never be read, so it is its Turn that keeps the runtime open.
        return Envelope(message, None if streamed else self._lease, streamed=streamed, watched=watched)

    def _overtake(self, message: mail.Overtaking) -> Promise[Any] | None:
        """Acts on `message` at once. Returns the promise of its work, or None if it has none."""
        if isinstance(message, mail.Cancel):
            return self._actor.mailbox.cancel()
        if isinstance(message, mail.Close):
            return self._actor.mailbox.close().outcome
        return lifecycle.delete(self._actor)


@lists_keywords
class Conversation(ConversationBase):
    """A conversation, from `Runtime.spawn`."""

    async def ask(self, message: mail.Message) -> Any:
        """Send a message and wait for its outcome."""
        if isinstance(message, mail.Overtaking):
            if done := self._overtake(message):
                await wait_shielded(done)
            return done.result() if done and isinstance(message, mail.Delete) else None
        envelope = self._envelope(message)
        refuse_inside_stream(self._actor)
        try:
            self._actor.mailbox.post(envelope, waits=True)
            result = await wait(envelope.outcome)
            return Conversation.of(result) if isinstance(result, Actor) else result
        except BaseException as error:
            if not isinstance(error, KvActorsError):  # The caller was cancelled or interrupted.
                await withdraw(self._actor, envelope, type(error))
            raise

    async def generate(
        self,
        /,
        prompt: str | None = None,
        *,
        tokens: Ids | None = None,
        **options: Unpack[OptionKeywords[Value]],
    ) -> Reply[Value]:
        """Reply to `prompt`, a user turn; or go on after `tokens`; or, with neither, from the log's end."""
        reply: Reply = await self.ask(_patch(mail.Generate, options, prompt=prompt, tokens=tokens))
        return reply

    def stream(
        self, prompt: Prompt = None, *, tokens: Ids | None = None, **options: Unpack[OptionKeywords[Value]]
    ) -> Turn[Value]:
        """Generate, as a context manager over deltas. The log keeps only the deltas that are read."""
        message = _message(prompt, mail.Generating, tokens, options)
        return Turn(self._actor, self._envelope(message, streamed=True))

    async def regenerate(self, /, **options: Unpack[OptionKeywords[Value]]) -> Reply[Value]:
        """Replace the last reply with one from a fresh seed. The old one stays as an alternative."""
        reply: Reply = await self.ask(_patch(mail.Regenerate, options))
        return reply

    async def edit(
        self, /, index: int, content: str, **options: Unpack[OptionKeywords[Value]]
    ) -> Reply[Value] | None:
        """Add a version of `history[index]`. A user's message is answered, and that reply is returned."""
        reply: Reply | None = await self.ask(_patch(mail.Edit, options, index=index, content=content))
        return reply

    async def sample(
        self, /, prompt: str | None = None, *, n: int, **options: Unpack[OptionKeywords[Value]]
    ) -> list[Reply[Value]]:
        """Generate `n` replies in one batch. They are alternatives, and the first is selected."""
        replies: list[Reply] = await self.ask(_patch(mail.Sample, options, prompt=prompt, n=n))
        return replies

    async def select(self, index: int, n: int) -> None:
        """Switch to `alternatives(index)[n]`, and to what last followed it."""
        await self.ask(mail.Select(index, n))

    async def prune(self) -> None:
        """Forget every version that is off the current path."""
        await self.ask(mail.Prune())

    async def set_options(self, /, **options: Unpack[OptionKeywords]) -> None:
        """Change the defaults, all or nothing."""
        await self.ask(_patch(mail.SetOptions, options))

    async def set_meta(self, /, **changes: Any) -> None:
        """Keep JSON data with the conversation. A value of None removes its key."""
        await self.ask(mail.SetMeta(changes))

    async def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Set ONNX Runtime's dynamic options: "kvcache_rewind" and "ep.dynamic.workload_type"."""
        await self.ask(parse_dynamic_options(options))

    async def rewind(self, *, turns: int | None = None, to: int | None = None, keep: bool = False) -> None:
        """Undo the last `turns` turns (one by default), or drop all but the first `to` tokens.

        With `keep`, what is dropped stays as an alternative. Right after `compact`, the default undoes that.
        """
        await self.ask(mail.Rewind(turns=turns, to=to, keep=keep))

    async def redo(self) -> None:
        """Undo the last rewind, if nothing was added since."""
        await self.ask(mail.Redo())

    async def fork(
        self,
        *,
        to: int | None = None,
        name: str | None = None,
        temporary: bool | None = None,
        seed_key: str | None = None,
        meta: dict[str, Any] | None = None,
    ) -> "Conversation":
        """Start an independent conversation with the same history, or its first `to` tokens.

        Unless they are given, it has this one's `temporary` and `meta`, and draws seeds of its own.
        """
        fork = mail.Fork(to=to, name=name, temporary=temporary, seed_key=seed_key, meta=meta)
        twin: Conversation = await self.ask(fork)
        return twin

    async def append(self, /, content: Any, *, role: str = "user", **fields: Any) -> None:
        """Add a message without generating. `fields`, such as tool_call_id, reach the chat template."""
        await self.ask(mail.Append(content, role, fields))

    async def feed(self, tokens: Ids, *, logits: Literal["last", "all"] | None = "last") -> Logits | Any:
        """Append ids. Returns logits: [vocabulary] for "last", [len(tokens), vocabulary] for "all"."""
        return await self.ask(mail.Feed(tokens, logits))  # type: ignore[arg-type]

    async def choose(self, prompt: str | None, choices: Sequence[str]) -> Reply:
        """Reply with the likeliest of `choices`. The reply has `probabilities` for all of them."""
        reply: Reply = await self.ask(mail.Choose(prompt, choices))  # type: ignore[arg-type]
        return reply

    async def score(self, text: str) -> float:
        """Return the summed log-probability of `text` as the model's next words. The log is unchanged."""
        total: float = await self.ask(mail.Score(text))
        return total

    async def score_tokens(self, text: str | Ids, *, top: int = 0) -> list[TokenLogprob]:
        """Score `text`, or ids, token by token, each with its `top` alternatives. The log is unchanged."""
        scores: list[TokenLogprob] = await self.ask(mail.ScoreTokens(text, top))  # type: ignore[arg-type]
        return scores

    async def probe(
        self, prompt: str | None, choices: Sequence[str], *, prefill: str | None = None, end: bool = False
    ) -> Probe:
        """Weigh `choices` as answers to `prompt`, and leave no trace.

        Each follows `prefill`. With `end`, each includes its end of turn, as in `choose`.
        """
        probe: Probe = await self.ask(mail.RunProbe(prompt, choices, prefill, end))  # type: ignore[arg-type]
        return probe

    async def compact(self, summary: str | None = None, *, keep_turns: int = 2) -> Reply:
        """Put a summary in place of all but the last `keep_turns` turns. `history` stays whole.

        The model writes the summary if none is given. It is the `content` of the reply.
        """
        reply: Reply = await self.ask(mail.Compact(summary, keep_turns))
        return reply

    async def save(self, path: str | os.PathLike[str], *, kv: bool = True) -> None:
        """Write a snapshot. Without `kv` it is small, and loading recomputes."""
        await self.ask(mail.Save(path, kv))  # type: ignore[arg-type]

    async def park(self) -> None:
        """Move the KV off the device until it is next needed."""
        await self.ask(mail.Park())

    async def move(self, device: str) -> None:
        """Migrate to `device`, and stay there."""
        await self.ask(mail.Move(device))

    async def cancel(self) -> None:
        """Stop the reply in progress, and wait until the log shows it."""
        await self.ask(mail.Cancel())

    async def close(self) -> None:
        """Cancel the reply in progress, fail what is queued, and free the KV. The log stays readable."""
        await self.ask(mail.Close())

    async def delete(self) -> None:
        """Close it, and erase it from the store."""
        await self.ask(mail.Delete())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _message(prompt: Any, kinds: Any, tokens: Ids | None, options: Mapping[str, Any]) -> mail.Message:
    """Returns `prompt` if it is one of those `kinds` of message, and otherwise a Generate for it."""
    if not isinstance(prompt, kinds):
        return _patch(mail.Generate, options, prompt=prompt, tokens=tokens)
    if options or tokens is not None:
        raise InvalidRequest("Give the options in the message, as in Regenerate(max_tokens=8).")
    message: mail.Message = prompt
    return message


def _patch(kind: type[P], options: Mapping[str, Any], **fields: Any) -> P:
    refuse_unknown(options, Options.__struct_fields__, "option")
    return kind(**fields, **options)
