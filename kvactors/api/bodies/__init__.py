"""Reads the bodies of OpenAI's and Anthropic's HTTP requests, for the server and for `kvactors batch`.

A field is refused only if ignoring it would mislead. Any other field that has no use here is ignored, and
named in `Request.ignored`.
"""

from collections.abc import Mapping
from typing import Any

from kvactors.api.bodies.anthropic import read_messages
from kvactors.api.bodies.completions import read_chat, read_completion
from kvactors.api.bodies.fields import Fields
from kvactors.api.bodies.request import Request
from kvactors.api.bodies.responses import read_response
from kvactors.errors import InvalidRequest

__all__ = ["Request", "read_body"]
_READERS = {
    "/chat/completions": read_chat,
    "/completions": read_completion,
    "/responses": read_response,
    "/messages": read_messages,
}


def read_body(url: str, body: Mapping[str, Any]) -> Request:
    """Reads a request that is answered without a server, and so cannot refer to stored responses."""
    fields = Fields(body)
    fields.take_present("model", "stream", "stream_options")
    fields.refuse("previous_response_id", advice="Only a server keeps responses.")
    for ending, read in _READERS.items():
        if url.rstrip("/").endswith(ending):
            return read(fields)
    raise InvalidRequest(f"The url must end in one of {', '.join(_READERS)}, unlike {url!r:.80}.")
