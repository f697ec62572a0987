"""Decodes a request's body, and takes the fields that only a server has a use for."""

import hashlib
import re
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

import msgspec

from kvactors._base.notices import log_once
from kvactors._base.validation import MAX_DEPTH
from kvactors.api.bodies import Request
from kvactors.api.bodies.fields import Fields, Json
from kvactors.api.openai_options import CompletionKeywords
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Exchange

R = TypeVar("R", bound=Request)
MAX_PARTS = 2**17
"""The most strings, arrays and objects in a body. Each takes far more memory and time than its bytes."""
_MAX_LOGGED = 32
_TRACEABLE = {*CompletionKeywords.__annotations__, "prompt"} - {"model", "user", "metadata"}
"""The fields that the runtime's refusals call by the same name."""
_PART = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]')
_HALF_EMOJI = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])|\\ud[c-f]..(?<!\\ud[89ab]..\\ud[c-f]..)")
"""The escape of a lone surrogate, which JavaScript writes for text that it cut in the middle of an emoji."""


async def read_request(exchange: Exchange, read: Callable[[Fields], R]) -> R:
    """Returns the request with its tenant's cache salt, and notes on `exchange` how it wants its answer."""

    async def work() -> R:
        fields = Fields(body := _decode(exchange.body))
        exchange.field_names = body.keys() & _TRACEABLE
        exchange.model = exchange.service.served(fields.take("model", str, exchange.service.model_names[0]))
        exchange.wants_stream = fields.take("stream", bool, False)
        stream_options = fields.take_object("stream_options", include_usage=bool)
        exchange.wants_usage = stream_options.get("include_usage", False)
        return read(fields)

    request = await exchange.prepare("body", work)
    for name in request.ignored[:_MAX_LOGGED]:
        log_once(f"The server ignores {name!r:.80} in requests.")
    request.options["cache_salt"] = _salt(exchange.tenant, request.options.get("cache_salt"))
    return request


def _decode(body: bytes) -> Json:
    if len(body) > MAX_PARTS and any(islice(_PART.finditer(body), MAX_PARTS, None)):
        raise ApiError(413, f"The body has over {MAX_PARTS:,} strings, arrays and objects.")
    # Once escaped backslashes are respelled, every backslash begins an escape.
    body = _HALF_EMOJI.sub(rb"\\ufffd", body.replace(rb"\\", rb"\u005c"))
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=Json)
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise ApiError(400, f"The body is not a JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep.") from None


def _salt(tenant: str, own: str | None) -> str | None:
    """A client's own salt divides its tenant's cache, and can never name another tenant's.

    The runtime shares its time equally between the parts before the slash.
    """
    if own is None:
        return tenant or None
    return f"{tenant}/{hashlib.sha256(own.encode()).hexdigest()}"
