"""Turns errors into the statuses and documents that OpenAI's and Anthropic's clients expect."""

import logging
import re
from collections.abc import Collection, Mapping

from kvactors.api.bodies.fields import InvalidField, Json
from kvactors.errors import Closed, ContextOverflow, DeviceFailed, InvalidRequest, KvActorsError

logger = logging.getLogger("kvactors.server")
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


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
        self.status, self.param, self.code, self.headers = status, param, code or _CODES.get(status), headers

    def for_openai(self) -> Json:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def as_api_error(error: Exception, field_names: Collection[str]) -> ApiError:
    """Returns what to tell the client. The server's own faults are only logged, as they can name its files.

    A refusal by the runtime is traced to one of the body's `field_names` if it mentions just that one.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidField):
        return ApiError(400, str(error), param=error.name, code=error.code)
    if isinstance(error, ContextOverflow):
        # Clients shorten their history when they see OpenAI's words or Anthropic's, so this has both.
        message = (
            f"This model's maximum context length is {error.limit} tokens, and the "
            f"prompt is too long: {error.used + error.asked} tokens > {error.limit} maximum."
        )
        return ApiError(400, message, code="context_length_exceeded")
    if isinstance(error, InvalidRequest):
        named = {word for word in re.findall(r"\w+", str(error)) if word in field_names}
        return ApiError(400, str(error), param=named.pop() if len(named) == 1 else None)
    if isinstance(error, Closed):
        return ApiError(503, "The server is shutting down.")
    logger.error("A request failed: %s", error, exc_info=None if isinstance(error, KvActorsError) else error)
    if isinstance(error, DeviceFailed):
        return ApiError(503, "No device could run the model. The server's log has the cause.")
    return ApiError(500, "The server failed. Its log has the cause.")
