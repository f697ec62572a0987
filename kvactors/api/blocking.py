"""`start`: the same verbs without `await`, for notebooks and scripts."""

import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from types import TracebackType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from kvactors._base.help import lists_keywords
from kvactors._base.misuse import WrongKind, warn_if_on_loop
from kvactors._base.option_keywords import OptionKeywords, Value
from kvactors._base.threads import run_blocking
from kvactors.actors.supervisor import Supervisor
from kvactors.api import notebook
from kvactors.api.conversation import Conversation, ConversationBase, Ids, Prompt
from kvactors.api.group import Group, GroupBase, GroupMembers
from kvactors.api.openai_options import CompletionKeywords
from kvactors.api.runtime import Messages, Restored, Runtime, RuntimeBase
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.api.stream import Turn
from kvactors.replies import Delta, Reply
from kvactors.settings import Settings
from kvactors.workers.local import LocalWorkers

P = ParamSpec("P")
T = TypeVar("T")
Verb = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


def _blocking(verb: Verb[P, T]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(verb)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        warn_if_on_loop()
        return _unasync(run_blocking(verb(self.aio, *args, **kwargs)))

    return call


# These three only retype `_blocking`, for the verbs whose result changes type on the way.
def _blocking_chat(verb: Verb[P, Conversation]) -> "Callable[Concatenate[Any, P], BlockingConversation]":
    return _blocking(verb)  # type: ignore[arg-type]


def _blocking_chats(
    verb: Verb[P, Restored[Conversation]],
) -> "Callable[Concatenate[Any, P], Restored[BlockingConversation]]":
    return _blocking(verb)  # type: ignore[arg-type]


def _blocking_group(verb: Verb[P, Group]) -> "Callable[Concatenate[Any, P], BlockingGroup]":
    return _blocking(verb)  # type: ignore[arg-type]


def _blocking_generator(
    verb: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    def drain(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        try:
            while True:
                yield run_blocking(items.__anext__())
        except StopAsyncIteration:
            return
        finally:
            # Closing never waits, and the garbage collector may do it in a thread that must not block.
            with contextlib.suppress(StopIteration):
                items.aclose().send(None)

    @functools.wraps(verb)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        warn_if_on_loop()
        return drain(verb(self.aio, *args, **kwargs))

    return call


def _unasync(value: Any) -> Any:
    if isinstance(value, Restored):
        by_name = {name: _unasync(chat) for name, chat in value.by_name.items()}
        return Restored(map(_unasync, value), by_name, value.meta)
    if isinstance(value, Turn):
        return BlockingTurn(value)
    if isinstance(value, Group):
        return BlockingGroup(value._supervisor, value._actors, value.name)
    return BlockingConversation.of(value._actor) if isinstance(value, Conversation) else value


class BlockingTurn(Generic[Value]):
    """A context manager over a reply's deltas. Leaving it early cancels the reply."""

    def __init__(self, turn: Turn[Value]) -> None:
        self._turn = turn

    @property
    def reply(self) -> Reply[Value]:
        return self._turn.reply

    @property
    def replies(self) -> list[Reply[Value]]:
        return self._turn.replies

    def __enter__(self) -> Self:
        warn_if_on_loop()
        run_blocking(self._turn.__aenter__())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run_blocking(self._turn.__aexit__(kind, error, traceback))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            return run_blocking(self._turn.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


class BlockingConversation(ConversationBase):
    """A conversation, from `BlockingRuntime.spawn`. Any thread may use it."""

    ask = _blocking(Conversation.ask)
    generate = _blocking(Conversation.generate)
    regenerate = _blocking(Conversation.regenerate)
    edit = _blocking(Conversation.edit)
    sample = _blocking(Conversation.sample)
    select = _blocking(Conversation.select)
    prune = _blocking(Conversation.prune)
    set_options = _blocking(Conversation.set_options)
    set_meta = _blocking(Conversation.set_meta)
    set_ep_dynamic_options = _blocking(Conversation.set_ep_dynamic_options)
    rewind = _blocking(Conversation.rewind)
    redo = _blocking(Conversation.redo)
    fork = _blocking_chat(Conversation.fork)
    append = _blocking(Conversation.append)
    feed = _blocking(Conversation.feed)
    choose = _blocking(Conversation.choose)
    score = _blocking(Conversation.score)
    score_tokens = _blocking(Conversation.score_tokens)
    probe = _blocking(Conversation.probe)
    compact = _blocking(Conversation.compact)
    save = _blocking(Conversation.save)
    park = _blocking(Conversation.park)
    move = _blocking(Conversation.move)
    cancel = _blocking(Conversation.cancel)
    close = _blocking(Conversation.close)
    delete = _blocking(Conversation.delete)

    @lists_keywords
    def stream(
        self, prompt: Prompt = None, *, tokens: Ids | None = None, **options: Unpack[OptionKeywords[Value]]
    ) -> BlockingTurn[Value]:
        """Generate, as a context manager over deltas. The log keeps only the deltas that are read."""
        return BlockingTurn(self.aio.stream(prompt, tokens=tokens, **options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BlockingGroup(GroupBase[BlockingConversation]):
    """Several conversations that act together, from `BlockingRuntime.group`. Any thread may use it."""

    _handle = BlockingConversation
    generate = _blocking(Group.generate)
    probe = _blocking(Group.probe)
    ask = _blocking(Group.ask)
    append = _blocking(Group.append)
    rewind = _blocking(Group.rewind)
    fork = _blocking_group(Group.fork)
    close = _blocking(Group.close)
    delete = _blocking(Group.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class WatchedExit:
    """An `__exit__` that notes its bound method, which a `with` statement holds until its block ends.

    Ctrl-C can land as `__exit__` begins, before its first line. The method's release then closes the runtime.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, manager: Any, owner: type | None = None) -> Callable[..., None]:
        bound: Callable[..., None] = self._method.__get__(manager, owner)
        if manager is not None:
            manager._exit = weakref.ref(bound)
        return bound


def close_after_block(manager: object, runtime: RuntimeBase) -> None:
    """Ties `runtime` to the block that `manager`, which has a WatchedExit, is entering."""
    if (bound := getattr(manager, "_exit", None)) and bound():  # Otherwise no `with` statement is the caller.
        runtime._supervisor.blocks.append(bound)


class BlockingRuntime(RuntimeBase[BlockingConversation]):
    """A model on its devices, from `start`. Any thread may use it."""

    _handle = BlockingConversation

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor)
        self.aio = Runtime(supervisor)
        """The async handle, usable from any event loop."""

    spawn = _blocking_chat(Runtime.spawn)
    open = _blocking_chat(Runtime.open)
    delete = _blocking(Runtime.delete)
    map = _blocking_generator(Runtime.map)
    load = _blocking_chat(Runtime.load)
    save = _blocking(Runtime.save)
    restore = _blocking_chats(Runtime.restore)
    close = _blocking(Runtime.close)

    if TYPE_CHECKING:  # A ParamSpec carries only the first of several overloads.

        @overload
        def complete(
            self,
            /,
            messages: Messages,
            *,
            stream: Literal[False] | None = False,
            **options: Unpack[CompletionKeywords[Value]],
        ) -> Reply[Value]: ...

        @overload
        def complete(
            self,
            /,
            messages: Messages,
            *,
            stream: Literal[True],
            **options: Unpack[CompletionKeywords[Value]],
        ) -> BlockingTurn[Value]: ...

        @overload
        def complete(
            self, /, messages: Messages, *, stream: bool, **options: Unpack[CompletionKeywords[Value]]
        ) -> Reply[Value] | BlockingTurn[Value]: ...

        def complete(self, /, messages: Messages, **options: Any) -> Any: ...

    else:
        complete = _blocking(Runtime.complete)

        def __aenter__(self, *exception):
            raise WrongKind(
                "Use `with kv.start(...) as rt`, or, in async code, `async with kv.open_runtime(...) as rt`."
            )

        __aexit__ = __aenter__

    def group(self, members: GroupMembers) -> BlockingGroup:
        """Return a handle on several conversations. Give them, or a dict that names each."""
        return BlockingGroup(self._supervisor, self.aio.group(members)._actors)

    def __enter__(self) -> Self:
        close_after_block(self, self)
        return self

    @WatchedExit
    def __exit__(self, *exception: object) -> None:
        self.close()


@lists_keywords
def start(model: Any, **settings: Unpack[SettingKeywords]) -> BlockingRuntime:
    """Load `model` (a hub id, a folder or an openvino.Model) and run it until it is closed or out of use."""
    warn_if_on_loop()
    parsed = Settings.parse(settings)
    supervisor, workers = Supervisor(parsed), functools.partial(LocalWorkers, model)
    try:
        return notebook.start_runtime(lambda: BlockingRuntime(supervisor.start(workers)), parsed.store)
    except BaseException:  # A notebook keeps the traceback, and with it the runtime.
        supervisor.closed = True
        supervisor.shut_down()
        raise
