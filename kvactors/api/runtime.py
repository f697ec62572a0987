"""`open_runtime`, and the handle on a runtime."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, Generic, Literal, Unpack, overload

import anyio.lowlevel
from typing_extensions import TypeVar

from kvactors._base.chat_messages import clean_messages, clean_prompt
from kvactors._base.help import lists_keywords
from kvactors._base.misuse import AsyncOnly
from kvactors._base.option_keywords import OptionKeywords, Value
from kvactors._base.threads import in_new_thread, wait
from kvactors._base.validation import checked, checked_meta, checked_name, checked_path
from kvactors.actors import admission, checkpoints, lifecycle
from kvactors.actors.supervisor import MakeWorkers, Supervisor
from kvactors.api.conversation import Conversation, ConversationBase, Ids
from kvactors.api.display import Displayable
from kvactors.api.group import Group, GroupMembers, keyed
from kvactors.api.map import Progress, derive_seed, map_replies
from kvactors.api.openai_options import CompletionKeywords, from_openai_chat
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.api.stream import Completion, Pending, Turn, refuse_inside_stream
from kvactors.errors import InvalidRequest
from kvactors.events import Event, Stats
from kvactors.options import Options, converted
from kvactors.replies import Reply
from kvactors.settings import Count, Settings
from kvactors.store.catalog import StoredConversation
from kvactors.workers.local import LocalWorkers

Messages = Iterable[Any]
"""Dicts in OpenAI's form, or the messages that its client returns."""
PathLike = str | os.PathLike[str]
C = TypeVar("C", bound=ConversationBase, default=Any)
R = TypeVar("R", bound="Runtime")


class Restored(list[C]):
    """A checkpoint's conversations, in the order in which they were saved."""

    def __init__(self, chats: Iterable[C], by_name: dict[str, C], meta: dict[str, Any]) -> None:
        super().__init__(chats)
        self.by_name = by_name
        """The conversations, by the names that they were saved under."""
        self.meta = meta


class RuntimeBase(Displayable, Generic[C]):
    """A runtime's members that wait for nothing, which the async and the blocking handle share."""

    _view = "Dashboard"
    _handle: type[C]

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._ctx, self._lease = supervisor, supervisor.ctx, supervisor.lease()

    @property
    def model(self) -> str:
        return self._ctx.processor.model.name

    @property
    def vocab_size(self) -> int:
        return self._ctx.processor.model.vocab_size

    @property
    def max_context(self) -> int:
        """The longest log that some device can serve."""
        return self._ctx.router.context

    @property
    def devices(self) -> list[str]:
        """Each worker's label."""
        return [worker.label for worker in self._ctx.router.workers]

    @property
    def closed(self) -> bool:
        return self._supervisor.closed

    @property
    def settings(self) -> Settings:
        return self._ctx.settings

    @property
    def defaults(self) -> Options:
        """The options that a new conversation starts from."""
        return self._ctx.processor.defaults

    @property
    def conversations(self) -> list[C]:
        """The open conversations, oldest first."""
        return [self._handle.of(actor) for actor in self._ctx.registry.living()]

    def get(self, name: str) -> C | None:
        """Return the conversation of that name, if it is among `conversations`."""
        actor = self._ctx.registry.get(checked(name, str, "name"))
        return None if actor is None or actor.mailbox.closed else self._handle.of(actor)

    def options(self, /, **changes: Any) -> Options:
        """Return `defaults` with `changes`, or raise if they do not suit this model."""
        return self._ctx.processor.merge(self.defaults, changes)

    def together(self) -> AbstractContextManager[None]:
        """Hold this machine's devices briefly, so that what the block submits starts in one batch."""
        return self._supervisor.together()

    def stats(self, *, actors: bool = True) -> Stats:
        """Return statistics. With `actors=False`, their cost does not grow with the conversations."""
        devices = [worker.stats() for worker in self._ctx.router.workers]
        return Stats(devices, [actor.stats() for actor in self._ctx.registry.living()] if actors else [])

    def events(self, after: int = 0) -> list[Event]:
        """Return the latest 4,096 events, oldest first, or those of them with an id above `after`."""
        return self._ctx.events.since(after)

    def stored(self) -> list[str]:
        """Return the name of every conversation in the store, oldest first."""
        self._ctx.registry.check_open()
        return self._ctx.persistence.database.names() if self._ctx.persistence else []

    def catalog(self, search: str = "") -> list[StoredConversation]:
        """List the stored conversations, or those whose name or meta has each word of `search`."""
        self._ctx.registry.check_open()
        words, persistence = checked(search, str, "search"), self._ctx.persistence
        return persistence.database.catalog(words) if persistence else []

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`. Unlike in a message, a marker such as <|im_end|> is a control token."""
        return self._ctx.processor.encode(text)

    def decode(self, tokens: Ids) -> str:
        """Return the text of `tokens`, markers included."""
        return self._ctx.processor.decode(tokens)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self._ctx.registry.living())} conversations"
        return f"<Runtime {self.model} on {', '.join(self.devices)}: {state}>"


@lists_keywords
class Runtime(RuntimeBase[Conversation]):
    """A model on its devices, from `open_runtime`."""

    _handle = Conversation

    @property
    def aio(self) -> "Runtime":
        return self

    async def open(
        self,
        /,
        name: str,
        system: str | None = None,
        *,
        messages: Messages | None = None,
        device: str | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Conversation:
        """Return the live conversation of that name, else the stored one, else a new one as from `spawn`."""
        name, history, plain = checked_name(name), _opening(system, messages), converted(options)
        self.options(**plain)
        spawn = partial(admission.spawn, self._ctx, history, plain, name, device)
        return Conversation.of(await lifecycle.open_named(self._ctx, name, device, spawn))

    async def delete(self, name: str) -> None:
        """Close and erase the conversation of that name, if there is one. It need not be readable."""
        self._ctx.registry.check_open()
        await wait(lifecycle.delete_named(self._ctx, checked_name(name)))

    async def spawn(
        self,
        /,
        system: str | None = None,
        *,
        messages: Messages | None = None,
        name: str | None = None,
        device: str | None = None,
        temporary: bool = False,
        meta: Mapping[str, Any] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Conversation:
        """Start a conversation with `options` as its defaults.

        `device` pins it. A `temporary` one is never stored or saved. `meta` is JSON data to keep with it.
        """
        history, temporary = _opening(system, messages), checked(temporary, bool, "temporary")
        data = checked_meta(meta)
        actor = await admission.spawn(
            self._ctx, history, options, name, device, temporary=temporary, meta=data
        )
        return Conversation.of(actor)

    @overload
    async def complete(
        self,
        /,
        messages: Messages,
        *,
        stream: Literal[False] | None = False,
        **options: Unpack[CompletionKeywords[Value]],
    ) -> Reply[Value]: ...

    @overload
    async def complete(
        self, /, messages: Messages, *, stream: Literal[True], **options: Unpack[CompletionKeywords[Value]]
    ) -> Turn[Value]: ...

    @overload
    async def complete(
        self, /, messages: Messages, *, stream: bool, **options: Unpack[CompletionKeywords[Value]]
    ) -> Reply[Value] | Turn[Value]: ...

    async def complete(
        self, /, messages: Messages, *, stream: bool | None = False, **options: Unpack[CompletionKeywords]
    ) -> Reply | Turn:
        """Answer `messages` and keep no conversation. Any cached prefix is reused.

        With `stream`, the result is to be iterated for its deltas, and then has the `reply`.
        """
        streamed = stream is not None and checked(stream, bool, "stream")
        if not (history := clean_messages(messages)):
            raise InvalidRequest("There are no messages to answer.")
        chat = await self._one_off(*from_openai_chat(history, options))
        if streamed:
            return Completion(chat)
        async with chat:
            return await chat.generate()

    def map(
        self,
        /,
        prompts: Iterable[str | Messages],
        *,
        system: str | None = None,
        concurrency: int | None = None,
        progress: Progress = False,
        **options: Unpack[OptionKeywords[Value]],
    ) -> AsyncGenerator[Reply[Value], None]:
        """Yield a reply to each of `prompts`, in order. At most `concurrency` prompts are read ahead."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InvalidRequest(f"map takes many prompts, such as a list, not a {type(prompts).__name__}.")
        opening, plain = _opening(system, None), converted(options)
        common = self.options(**plain)
        usual = 2 * self._ctx.settings.max_batch * len(self.devices)
        window: int = checked(usual if concurrency is None else concurrency, Count, "concurrency")

        async def start(numbered: tuple[int, Any]) -> Pending[Reply]:
            index, prompt = numbered
            history = clean_prompt(prompt)
            own: dict[str, Any] = {}
            if common.seed is not None:
                own["seed"] = derive_seed(common.seed, "map", index)
            elif common.seed_key is not None or self.settings.seed is not None:
                own["seed_key"] = str(derive_seed(common.seed_key, "map", index))
            return (await self._one_off(opening + history, plain | own)).submit().then_close()

        return map_replies(prompts, start, window, progress)

    def group(self, members: GroupMembers) -> Group:
        """Return a handle on several conversations. Give them, or a dict that names each."""
        return Group(
            self._supervisor, keyed(members.by_name if isinstance(members, Restored) else members, self._ctx)
        )

    async def load(
        self, path: PathLike, *, name: str | None = None, device: str | None = None
    ) -> Conversation:
        """Resume a saved conversation, under its saved name if that is free."""
        return Conversation.of(await admission.load(self._ctx, checked_path(path), name, device))

    async def save(self, folder: PathLike, *, kv: bool = True, meta: Mapping[str, Any] | None = None) -> None:
        """Save all but the temporary conversations into `folder`, or none. `meta` is JSON data to keep."""
        path, data = checked_path(folder), checked_meta(meta)
        actors = [actor for actor in self._ctx.registry.living() if not actor.temporary]
        for actor in actors:
            refuse_inside_stream(actor)
        await checkpoints.save(self._ctx, actors, path, kv, data)

    async def restore(self, folder: PathLike, *, prefix: str = "") -> Restored[Conversation]:
        """Load all that `save` wrote into `folder`, or nothing. `prefix` goes before each name."""
        restored, meta = await admission.restore(
            self._ctx, checked_path(folder), checked(prefix, str, "prefix")
        )
        chats = [(saved, Conversation.of(actor)) for saved, actor in restored]
        return Restored((chat for _, chat in chats), dict(chats), meta)

    async def close(self) -> None:
        """Close every conversation and stop every thread. It can be repeated."""
        await self._supervisor.close()

    async def _one_off(self, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> Conversation:
        return Conversation.of(await admission.spawn(self._ctx, messages, options, temporary=True))


def _opening(system: str | None, messages: Messages | None) -> list[dict[str, Any]]:
    text = None if system is None else checked(system, str, "system prompt", prose=True)
    first = [] if text is None else [{"role": "system", "content": text}]
    return first + clean_messages([] if messages is None else messages)


@lists_keywords
def open_runtime(model: Any, **settings: Unpack[SettingKeywords]) -> AbstractAsyncContextManager[Runtime]:
    """Load `model` (a hub id, a folder or an openvino.Model) and run it until the `async with` block ends."""
    return AsyncOnly(
        running(Runtime, partial(LocalWorkers, model), settings),
        "Use `async with kv.open_runtime(...) as rt`, or, without async, `with kv.start(...) as rt`.",
    )


@asynccontextmanager
async def running(handle: type[R], make_workers: MakeWorkers, settings: SettingKeywords) -> AsyncIterator[R]:
    supervisor = Supervisor(Settings.parse(settings))
    # anyio imports its backend on first use. That must precede the imports of our threads: Ctrl-C in a
    # thread that is waiting for Python's import lock leaves it held, and every other import then hangs.
    await anyio.lowlevel.checkpoint()
    try:
        runtime = handle(await in_new_thread(partial(supervisor.start, make_workers)))
        yield runtime
    finally:
        supervisor.closed = True
        await supervisor.close()
