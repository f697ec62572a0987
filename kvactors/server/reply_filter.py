"""Decides what a client is shown of one reply: only what is new to it, and no call that it must not run."""

from msgspec.structs import replace

from kvactors.replies import Delta, Reply
from kvactors.server.errors import ApiError

_MALFORMED = "The model wrote a malformed tool call. Try again, or make the tool strict."


class ReplyFilter:
    """A stream shows a call while it is written, and cannot take it back if it proves malformed.

    Clients such as LangChain and Anthropic's would complete its JSON and run it, so the request fails
    instead. Only a call that the token limit cuts off may stay unfinished, as it does with the providers.
    """

    def __init__(self, known_content: str, streams: bool) -> None:
        self._known, self._streams = known_content, streams
        self._open_calls: set[str] = set()
        self._call_broke_off = False

    def shown(self, delta: Delta) -> Delta:
        if self._known:
            delta = self._without_known_start(delta)
        if self._streams and (delta.call_pieces or self._open_calls):
            delta = self._with_calls_checked(delta)
        return delta

    def check_end(self, reply: Reply) -> None:
        if self._open_calls and reply.finish_reason != "length":
            raise ApiError(500, _MALFORMED)

    def _without_known_start(self, delta: Delta) -> Delta:
        """A reply begins with its prefill, but a client that has a message continued wants only the rest."""
        known, all_known = self._known, self._known.startswith(delta.content)
        self._known = known[len(delta.content) :] if all_known else ""
        return replace(delta, content="" if all_known else delta.content.removeprefix(known))

    def _with_calls_checked(self, delta: Delta) -> Delta:
        earlier, written = self._open_calls, [piece.id for piece in delta.call_pieces]
        self._open_calls = earlier.union(written) - {call.id for call in delta.tool_calls}
        # The reply goes on past a call that it never finished, with more text or with another call.
        if self._call_broke_off or (written and self._open_calls - {written[-1]}):
            raise ApiError(500, _MALFORMED)
        # The parser gives a call's text as content once it knows that the call will not be whole.
        self._call_broke_off = bool(delta.content and earlier & self._open_calls)
        return replace(delta, content="") if self._call_broke_off else delta
