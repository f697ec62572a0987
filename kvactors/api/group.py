"""A handle on several conversations. It has no state or scheduler of its own: it only sends them mail."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Generic, Self, TypeVar, Unpack

from kvactors import messages as mail
from kvactors._base.help import lists_keywords
from kvactors._base.option_keywords import OptionKeywords, Value
from kvactors._base.threads import until_done, wait_shielded
from kvactors._base.validation import checked, checked_name
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope
from kvactors.actors.supervisor import Supervisor
from kvactors.actors.transaction import apply_to_all, fork_all, named, naming
from kvactors.api.conversation import Conversation, ConversationBase
from kvactors.api.display import Displayable
from kvactors.api.stream import refuse_inside_stream, withdraw
from kvactors.errors import InvalidRequest, KvActorsError, as_error
from kvactors.history.marks import mark_of
from kvactors.options import converted
from kvactors.replies import Probe, Reply

C = TypeVar("C", bound=ConversationBase)
GroupMembers = Iterable[ConversationBase] | Mapping[str, ConversationBase]
Prompts = str | Mapping[str, str | None] | None
"""One prompt for all, or one for each of some members."""
Mark = Mapping[str, str | None]
"""Each member's place, from `Group.mark`, or the id of one of its nodes."""


class UnknownMember(InvalidRequest, KeyError):
    """Also a KeyError, as a group is indexed like a dict."""

    __str__ = Exception.__str__


def keyed(members: GroupMembers, ctx: RuntimeContext) -> dict[str, Actor]:
    """Returns the actors by their keys. A copy of a member keeps its key, unless keys would then clash."""
    if isinstance(members, str) or not isinstance(members, Iterable):
        raise InvalidRequest(f"group takes conversations, such as a list, not a {type(members).__name__}.")
    chats = list(members.values() if isinstance(members, Mapping) else members)
    for chat in chats:
        if not isinstance(chat, ConversationBase):
            raise InvalidRequest(f"A group's members are conversations, not a {type(chat).__name__}.")
        if chat._actor.ctx is not ctx:
            raise InvalidRequest(f"{chat.name} belongs to another runtime.")
    actors = [chat._actor for chat in chats]
    if isinstance(members, Mapping | GroupBase):
        keys = [checked_name(key) for key in (members.names if isinstance(members, GroupBase) else members)]
    else:
        keys = [actor.lineage.member or actor.name for actor in actors]
        keys = keys if len(set(keys)) == len(keys) else [actor.name for actor in actors]
    if len(set(actors)) < len(actors) or len(set(keys)) < len(keys):
        raise InvalidRequest("A conversation, or a name, can be in a group only once.")
    return dict(zip(keys, actors, strict=True))


class GroupBase(Displayable, Generic[C]):
    """A group's members that wait for nothing, which the async and the blocking handle share."""

    _view = "GroupView"
    _handle: type[C]

    def __init__(self, supervisor: Supervisor, actors: dict[str, Actor], name: str | None = None) -> None:
        self._supervisor, self._actors, self._lease = supervisor, actors, supervisor.lease()
        self.name = name
        """The name that `fork` gave the group, if it made it."""

    @property
    def names(self) -> list[str]:
        """The members' keys, in order. A fork has the same as its original."""
        return list(self._actors)

    @property
    def aio(self) -> "Group":
        """The async handle, usable from any event loop."""
        return self if isinstance(self, Group) else Group(self._supervisor, self._actors, self.name)

    def __len__(self) -> int:
        return len(self._actors)

    def __iter__(self) -> Iterator[C]:
        return map(self._handle.of, self._actors.values())

    def __getitem__(self, member: str) -> C:
        return self._handle.of(self._actors[self._key(member)])

    def __contains__(self, member: object) -> bool:
        return self._find(member) is not None

    def mark(self) -> dict[str, str]:
        """Return each member's place, for `rewind`. It is JSON data, good in forks and after restarts."""
        return {key: mark_of(actor.history) for key, actor in self._actors.items()}

    def diff(self, other: "GroupBase[Any]") -> dict[str, int | None]:
        """Return, for each member, the index in `history` of the first message that differs, or None."""
        if not isinstance(other, GroupBase):
            raise InvalidRequest(f"diff takes another group, not a {type(other).__name__}.")
        return {key: _first_difference(actor, other[key]._actor) for key, actor in self._actors.items()}

    def __repr__(self) -> str:
        shown = ", ".join(self.names[:8]) + ", ..." * (len(self) > 8)
        return f"<Group{f' {self.name!r}' if self.name else ''} of {len(self)}: {shown}>"

    def _find(self, member: object) -> str | None:
        """Returns the key of a member, given its key, its conversation or that conversation's name."""
        if isinstance(member, str) and member in self._actors:
            return member
        wanted = member._actor if isinstance(member, ConversationBase) else member
        return next((key for key, actor in self._actors.items() if wanted in (actor, actor.name)), None)

    def _key(self, member: object) -> str:
        if (key := self._find(member)) is None:
            raise UnknownMember(f"There is no member {member!r:.80} in {self!r}.")
        return key


@lists_keywords
class Group(GroupBase[Conversation]):
    """Several conversations that act together, from `Runtime.group`."""

    _handle = Conversation

    async def generate(
        self, /, prompt: Prompts = None, **options: Unpack[OptionKeywords[Value]]
    ) -> dict[str, Reply[Value]]:
        """Have every member reply to `prompt` in one batch, or those that a dict gives a prompt."""
        plain = converted(options)
        return await self.ask({key: mail.Generate(own, **plain) for key, own in self._each(prompt).items()})

    async def probe(
        self, prompt: Prompts, choices: Sequence[str], *, prefill: str | None = None, end: bool = False
    ) -> dict[str, Probe]:
        """Probe every member in one batch, or those that a dict gives a prompt. It leaves no trace."""
        listed = checked(choices, list[str], "choices", prose=True)
        return await self.ask(
            {k: mail.RunProbe(own, listed, prefill, end) for k, own in self._each(prompt).items()}
        )

    async def ask(self, message: mail.Message | Mapping[str, mail.Message]) -> dict[str, Any]:
        """Send `message` to every member in one batch, or each its own, and return their results.

        If some fail, the others still finish. The error then has `failures` and `results`, by member.
        """
        envelopes = self._envelopes(message)
        try:
            with self._supervisor.together():
                for key, envelope in envelopes.items():
                    try:
                        self._actors[key].mailbox.post(envelope, waits=True)
                    except KvActorsError as error:
                        envelope.finish(error=error)
            for envelope in envelopes.values():
                await until_done(envelope.outcome)
        except BaseException as error:  # The caller was cancelled or interrupted.
            for key, envelope in envelopes.items():
                self._actors[key].mailbox.cancel(envelope)
            for key, envelope in envelopes.items():
                await withdraw(self._actors[key], envelope, type(error))
            raise
        return _gathered(envelopes)

    async def append(
        self, /, content: Any, *, role: str = "user", skip: str | Iterable[str] = (), **fields: Any
    ) -> None:
        """Add a message to every member but those to `skip`, or to none if one cannot take it."""
        left_out = set(
            map(self._key, skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip])
        )
        message = mail.validated(mail.Append(content, role, fields))
        await self._apply({key: message for key in self._actors if key not in left_out})

    async def rewind(self, mark: Mark) -> None:
        """Take every member to its place in `mark`, or none. What they drop stays as versions."""
        await self._apply({key: mail.Rewind(mark=own, keep=True) for key, own in self._places(mark).items()})

    async def fork(self, name: str, *, at: Mark | None = None, temporary: bool | None = None) -> "Group":
        """Copy every member, now or `at` a mark, or none. The copy of "ann" is called "`name`/ann".

        Each copy draws the same noise as its original, so the two differ only by what is done to them.
        """
        prefix, marks = checked_name(name), None if at is None else self._places(at)
        temporary = None if temporary is None else checked(temporary, bool, "temporary")
        self._refuse_inside_streams()
        twins = await fork_all(self._supervisor.ctx, self._actors, f"{prefix}/", marks, temporary)
        return Group(self._supervisor, dict(zip(self._actors, twins, strict=True)), prefix)

    async def close(self) -> None:
        """Close every member."""
        for closing in [actor.mailbox.close() for actor in self._actors.values()]:
            await wait_shielded(closing.outcome)

    async def delete(self) -> None:
        """Close every member, and erase it from the store."""
        for key, gone in [(key, lifecycle.delete(actor)) for key, actor in self._actors.items()]:
            await wait_shielded(gone)
            with naming(key):
                gone.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _each(self, given: Any) -> dict[str, Any]:
        """Returns a value for each member: `given` itself, or what it maps the member to."""
        if isinstance(given, Mapping):
            return {self._key(member): own for member, own in given.items()}
        return dict.fromkeys(self._actors, given)

    def _envelopes(self, given: Any) -> dict[str, Envelope]:
        """Checks every message before any is sent."""
        envelopes = {}
        for key, message in self._each(given).items():
            if isinstance(message, mail.Overtaking | mail.Fork):
                raise InvalidRequest(f"A group's ask does not take {type(message).__name__}.")
            with naming(key):
                refuse_inside_stream(self._actors[key])
                envelopes[key] = self[key]._envelope(message)
        return envelopes

    def _places(self, mark: Mark) -> dict[str, str]:
        places = self._each(checked(mark, dict[str, str | None], "mark"))
        if missing := [key for key in self._actors if key not in places]:
            raise InvalidRequest(f"The mark has no place for the member {missing[0]!r}.")
        return {key: places[key] or "" for key in self._actors}

    async def _apply(self, sent: Mapping[str, mail.Message]) -> None:
        self._refuse_inside_streams()
        await apply_to_all(self._supervisor.ctx, self._actors, sent)

    def _refuse_inside_streams(self) -> None:
        for actor in self._actors.values():
            refuse_inside_stream(actor)


def _gathered(envelopes: Mapping[str, Envelope]) -> dict[str, Any]:
    errors = {key: envelope.outcome.error() for key, envelope in envelopes.items()}
    failures = {key: as_error(error, key) for key, error in errors.items() if error is not None}
    results = {key: envelope.outcome.result() for key, envelope in envelopes.items() if key not in failures}
    if not failures:
        return results
    raised = named(first := next(iter(failures.values())), list(failures))
    raised.failures, raised.results = failures, results
    raise raised from first


def _first_difference(one: Actor, other: Actor) -> int | None:
    for index, (ours, theirs) in enumerate(zip_longest(one.history.said(), other.history.said())):
        if ours is not theirs and not (ours and theirs and ours.entry.message() == theirs.entry.message()):
            return index
    return None
