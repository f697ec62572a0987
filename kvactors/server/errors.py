"""Errors as OpenAI's API reports them."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from kvactors.errors import Closed, ContextOverflow, DeviceFailed, InvalidRequest, KvActorsError

logger = logging.getLogger("kvactors.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(KvActorsError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, dict(headers or {})

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception, parameters: Collection[str]) -> ApiError:
    """What to tell the client. The server's own troubles are logged instead, as they can name its files."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflow):
        needed = error.used + error.asked
        message = (
            f"The maximum context length is {error.limit} tokens, and this request needs at least {needed}. "
            "Send less."
        )
        return ApiError(400, message, code="context_length_exceeded")
    if isinstance(error, InvalidRequest):
        named = [name for name in parameters if re.search(rf"\b{name}\b", str(error))]
        return ApiError(400, str(error), param=named[0] if len(named) == 1 else None)
    if isinstance(error, Closed):
        return ApiError(503, "The server is shutting down.")
    logger.error("A request failed: %s", error, exc_info=None if isinstance(error, KvActorsError) else error)
    if isinstance(error, DeviceFailed):
        return ApiError(503, "No device could run the model. The server's log has the cause.")
    return ApiError(500, "The server failed. Its log has the cause.")
