"""The executor: each request is a message to a conversation, and its callbacks post the responses."""

import secrets
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Self, overload

import numpy as np
import openvino as ov

from kvactors._base.validation import checked
from kvactors.api import model_buffers, model_sources
from kvactors.api.blocking import BlockingConversation, WatchedExit, close_after_block, start
from kvactors.api.conversation import ConversationBase
from kvactors.api.model_buffers import Buffer
from kvactors.api.request_checks import RequestChecks
from kvactors.api.stream import Pending
from kvactors.errors import Closed, InvalidRequest, KvActorsError, Overloaded
from kvactors.events import BlockChanged, Event, Stepped
from kvactors.executor.config import ExecutorConfig, validated
from kvactors.executor.kv_events import KVCacheEventManager
from kvactors.executor.prepared_request import PreparedRequest, prepare
from kvactors.executor.requests import Request, Response
from kvactors.executor.response_queue import ResponseQueue
from kvactors.executor.stats import (
    DebugTensorsPerIteration,
    IterationStats,
    Recorder,
    RequestStatsPerIteration,
)
from kvactors.executor.timeouts import Timeout, deadline_of
from kvactors.replies import Reply
from kvactors.settings import Settings

_SHUT_DOWN = "The executor is shut down."


class Executor:
    """Takes requests in token ids and answers them, many at a time. Any thread may use it."""

    def __init__(
        self,
        model: model_sources.Source | model_sources.Model,
        config: ExecutorConfig | None = None,
        *,
        encoder: model_sources.Source | None = None,
    ) -> None:
        """`model` and `encoder` are each a hub id, a folder, an IR's .xml file or an openvino.Model.

        `model` may also be an ONNX decoder.
        """
        self._config = config = validated(config)
        loaded = model_sources.load(model, encoder, config)
        self._responses, self._recorder = ResponseQueue(config.max_untaken_responses), Recorder(config)
        size = config.event_buffer_max_size
        self._kv_events = KVCacheEventManager(size, loaded.max_context) if size else None
        self._pending: dict[int, Pending[Reply]] = {}
        self._admission = threading.Lock()
        """Held while requests are enqueued. The runtime's threads never take it."""
        self._accepting = True
        # The listener does not refer to the executor, or the runtime's threads would keep both alive.
        listener = partial(_on_event, self._recorder, self._kv_events, config.on_event)
        settings = {name: getattr(config, name) for name in Settings.__struct_fields__}
        settings["on_event"] = listener
        self.runtime = start(loaded, **settings)
        """Holds the conversations that requests name: spawn, rewind, fork, save or close them here."""
        if self._kv_events is not None:
            self._kv_events.start()
        if size and not any(device.engine == "paged" for device in self.runtime.stats().devices):
            self.runtime.close()
            raise InvalidRequest(
                "KV cache events describe the paged engine's blocks, and no device runs that engine. "
                "Leave event_buffer_max_size at 0."
            )

    @classmethod
    def from_buffers(
        cls,
        xml: Buffer | str,
        weights: Buffer,
        config_json: Buffer | str,
        config: ExecutorConfig | None = None,
        *,
        weight_overrides: Mapping[str, Any] | None = None,
        encoder: tuple[Buffer | str, Buffer] | ov.Model | None = None,
    ) -> Self:
        """Makes an executor from the contents of an IR's two files and of config.json.

        `encoder` holds the contents of the encoder's two files.
        `weight_overrides` maps the names of constants in the IR to arrays of the same shape.
        """
        settings, facts = validated(config), model_buffers.read_config(config_json)
        decoder = model_buffers.read_graph(xml, weights, "model")
        encoder_graph = model_buffers.read_encoder(encoder)
        if weight_overrides is not None:
            model_buffers.override_weights(decoder, encoder_graph, weight_overrides)
        return cls(model_sources.load(decoder, encoder_graph, settings, facts), config)

    def enqueue_request(self, request: Request) -> int:
        """Returns the request's id at once."""
        return self.enqueue_requests([request])[0]

    def enqueue_requests(self, requests: Sequence[Request]) -> list[int]:
        """Enqueues all of `requests`, or raises and enqueues none if one is wrong or they do not fit."""
        with self._admission:
            if not self.can_enqueue_requests():
                raise Closed(_SHUT_DOWN)
            if not isinstance(requests, Sequence) or not all(isinstance(r, Request) for r in requests):
                raise InvalidRequest("enqueue_request takes a Request, and enqueue_requests a list of them.")
            names = [self._name(request.conversation) for request in requests]
            chats = {name: chat for name in names if name and (chat := self._conversation(name))}
            batch = self._prepare(requests, names, chats)
            self._check_room(names, chats)
            targets = self._spawn_missing(batch, chats)
            # An idle device would otherwise make a static batch of the first request alone.
            batched = self._config.capacity_policy == "static_batch" and len(batch) > 1
            with self.runtime.together() if batched else nullcontext():
                return list(map(self._submit, batch, targets))

    @overload
    def await_responses(
        self,
        ids: float | timedelta | None = None,
        timeout: Timeout = None,
        *,
        id: int | None = None,
        timeout_ms: float | None = None,
    ) -> list[Response]: ...

    @overload
    def await_responses(
        self, ids: Sequence[int], timeout: Timeout = None, *, timeout_ms: float | None = None
    ) -> list[list[Response]]: ...

    def await_responses(
        self,
        ids: Sequence[int] | Timeout = None,
        timeout: Timeout = None,
        *,
        id: int | None = None,
        timeout_ms: float | None = None,
    ) -> list[Response] | list[list[Response]]:
        """Returns the responses of any request, of one, or of each of several; none where time ran out.

        As in TensorRT-LLM, a lone float or timedelta is the timeout for any request, and an int is an id.
        """
        self._check_open()
        if id is not None:
            if ids is not None:
                raise InvalidRequest("Give id or ids, and not both.")
            ids = checked(id, int, "id")
        elif isinstance(ids, float | np.floating | timedelta) and timeout is None:
            ids, timeout = None, ids
        deadline = deadline_of(timeout, timeout_ms)
        if ids is None:
            return self._responses.take_any(deadline)
        wanted: int | list[int] = checked(ids, int | list[int], "ids")  # type: ignore[arg-type]
        if isinstance(wanted, int):
            return self._responses.take([wanted], deadline)[0]
        return self._responses.take(wanted, deadline)

    def get_num_responses_ready(self, id: int | None = None) -> int:
        self._check_open()
        return self._responses.count(None if id is None else checked(id, int, "id"))

    def cancel_request(self, id: int) -> None:
        """Ends a request with the reason "cancelled". One that is not under way is left as it is."""
        self._check_open()
        if (pending := self._pending.get(checked(id, int, "id"))) is not None:
            pending.cancel()

    def can_enqueue_requests(self) -> bool:
        """Returns True until shutdown begins."""
        return self._accepting and not self.runtime.closed

    def is_participant(self) -> bool:
        """Returns True, as an executor has only one process."""
        return True

    def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Returns statistics for each inference since the last call, up to `iter_stats_max_iterations`."""
        self._check_open()
        return self._recorder.drain(self._recorder.iterations)

    def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        """Returns the requests' progress at each inference since the last call, up to the set number."""
        self._check_open()
        return self._recorder.drain(self._recorder.requests)

    def get_latest_debug_tensors(self) -> list[DebugTensorsPerIteration]:
        """Returns the debug tensors of each inference since the last call, up to the configured number."""
        self._check_open()
        return self._recorder.drain(self._recorder.tensors)

    def get_kv_cache_event_manager(self) -> KVCacheEventManager | None:
        """Returns the source of KV cache events, or None unless `event_buffer_max_size` is set."""
        self._check_open()
        return self._kv_events

    def shutdown(self) -> None:
        """Takes no more requests, waits for those it has, and stops the runtime. It can be repeated."""
        try:
            self._stop_accepting()
            self._responses.drain()
        finally:
            self._close()

    def __enter__(self) -> Self:
        self._check_open()
        close_after_block(self, self.runtime)
        return self

    @WatchedExit
    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.shutdown()
        else:  # An error or Ctrl-C should not wait for replies that nobody will read.
            self._close()

    def _close(self) -> None:
        """Cancels the requests that are left, and stops the runtime."""
        try:
            self._stop_accepting()
            for pending in self._pending.copy().values():
                pending.cancel()
        finally:
            self.runtime.close()
            self._responses.close()
            if self._kv_events is not None:
                self._kv_events.close()

    def _stop_accepting(self) -> None:
        with self._admission:
            self._accepting = False

    def _check_open(self) -> None:
        if self._responses.closed:
            raise Closed(_SHUT_DOWN)

    def _name(self, conversation: str | ConversationBase | None) -> str | None:
        if not isinstance(conversation, ConversationBase):
            return None if conversation is None else checked(conversation, str, "conversation")
        if conversation.closed:
            raise Closed(f"The conversation {conversation.name} is closed.")
        own = self._conversation(conversation.name)
        if own is None or own.aio is not conversation.aio:
            raise InvalidRequest(f"{conversation.name} belongs to another runtime. Use executor.runtime.")
        return conversation.name

    def _conversation(self, name: str) -> BlockingConversation | None:
        rt = self.runtime
        return rt.open(name) if RequestChecks(rt).is_stored(name) else rt.get(name)

    def _prepare(
        self, requests: Sequence[Request], names: list[str | None], chats: dict[str, BlockingConversation]
    ) -> list[PreparedRequest]:
        batch, known = [], {name: chat.options for name, chat in chats.items()}
        for index, (request, name) in enumerate(zip(requests, names, strict=True)):
            try:
                batch.append(prepare(request, self.runtime, name, None if name is None else known.get(name)))
            except InvalidRequest as error:
                if len(requests) > 1:
                    error.add_note(f"It concerns requests[{index}]. None of the requests was enqueued.")
                raise
            if name is not None:
                known.setdefault(name, self.runtime.defaults.merge(batch[-1].defaults))
        return batch

    def _check_room(self, names: list[str | None], chats: dict[str, BlockingConversation]) -> None:
        limit, unfinished = self._config.max_queue_size, self._responses.unfinished
        if limit is not None and unfinished + len(names) > limit:
            raise Overloaded(
                f"{unfinished} requests are unfinished, and {len(names)} more would pass max_queue_size, "
                f"which is {limit}. Await some responses first."
            )
        if (untaken := self._responses.untaken) >= self._config.max_untaken_responses:
            raise Overloaded(
                f"{untaken} responses are untaken, which is max_untaken_responses. Await them first."
            )
        for name, count in Counter(name for name in names if name is not None).items():
            if count + (chats[name].stats().queued if name in chats else 0) > self._config.mailbox_size:
                raise Overloaded(
                    f"{count} more requests for the conversation {name} would pass mailbox_size, "
                    f"which is {self._config.mailbox_size}. Await some of its responses first."
                )

    def _spawn_missing(
        self, batch: list[PreparedRequest], chats: dict[str, BlockingConversation]
    ) -> list[BlockingConversation]:
        """Returns a conversation for each request. If one cannot be spawned, none is left behind."""
        # The names are random, so that no request can name a temporary conversation.
        names = [f"request-{secrets.token_hex(8)}" if each.name is None else each.name for each in batch]
        with ExitStack() as undo:
            for prepared, name in zip(batch, names, strict=True):
                if name not in chats:
                    chats[name] = self.runtime.spawn(
                        name=name, temporary=not prepared.name, **prepared.defaults
                    )
                    undo.callback(chats[name].delete)
            undo.pop_all()
        return [chats[name] for name in names]

    def _submit(self, prepared: PreparedRequest, chat: BlockingConversation) -> int:
        request_id, responses, pending = self._responses.last_id + 1, self._responses, None
        finish = partial(self._finish, request_id)
        try:
            responses.open(request_id)
            self._recorder.follow(request_id, chat)
            pending = self._pending[request_id] = chat.submit(tokens=prepared.tokens, **prepared.options)
            # The done callback would forget it too late, after the conversation's next request has begun.
            pending.outcome.listen(partial(self._recorder.forget, request_id))
            if prepared.name is None:
                pending.then_close()
            if prepared.streaming:
                pending.add_delta_callback(lambda delta: responses.post(prepared.partial(request_id, delta)))
            pending.add_done_callback(lambda done: finish(prepared.final(request_id, done)))
        except BaseException as error:
            # Only a use of `runtime` since the checks, or Ctrl-C, gets here. Earlier requests are under way.
            finish(prepared.failed(request_id, error))
            if pending is not None:
                pending.cancel()
            if not isinstance(error, KvActorsError):
                raise
        return request_id

    def _finish(self, request_id: int, last: Response) -> None:
        self._pending.pop(request_id, None)
        self._recorder.forget(request_id)
        self._responses.post(last)


def _on_event(
    recorder: Recorder,
    kv_events: KVCacheEventManager | None,
    listener: Callable[[Event], object] | None,
    event: Event,
) -> None:
    if isinstance(event, Stepped):
        recorder.record(event)
    elif isinstance(event, BlockChanged) and kv_events is not None:
        kv_events.record(event)
    if listener is not None:
        listener(event)
