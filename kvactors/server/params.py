"""A request's JSON body. Each parameter is used, known to be harmless, or refused."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from kvactors._base.validation import MAX_DEPTH, checked
from kvactors.api.openai_options import from_openai
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Exchange, Json
from kvactors.server.service import Service

REQUIRED: Any = object()
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
_SAMPLING = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "regex"),
)
_HINTS = (
    *("user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
"""For OpenAI's billing and routing. They do not change a reply."""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Params:
    """What is left of the body. A null counts as absent."""

    def __init__(self, exchange: Exchange) -> None:
        try:
            body = msgspec.json.decode(exchange.body.decode("utf-8-sig"), type=dict[str, Any])
        except (UnicodeDecodeError, msgspec.DecodeError) as error:
            raise ApiError(400, f"The body is not a JSON object in UTF-8: {error}") from None
        except RecursionError:
            raise ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep.") from None
        self._left = {
            k: v for k, v in checked(body, Json, "body").items() if v is not None and k not in _HINTS
        }
        self._exchange, self._names = exchange, set(self._left)
        self.model = check_model(exchange.service, self.take("model", str, exchange.service.model_names[0]))
        self.stream: bool = self.take("stream", bool, False)
        self.include_usage = bool(self.take("stream_options", StreamOptions, StreamOptions()).include_usage)

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._left:
            if default is REQUIRED:
                raise ApiError(
                    400, f"Missing parameter {name!r}.", param=name, code="missing_required_parameter"
                )
            return default
        try:
            return msgspec.convert(self._left.pop(name), kind)
        except msgspec.ValidationError as error:
            raise invalid(name, str(error).replace("`$", f"`{name}")) from None

    def take_present(self, *names: str) -> Json:
        """Unchecked, for `options` to check."""
        return {name: self._left.pop(name) for name in names if name in self._left}

    def allow_only(self, name: str, *harmless: object) -> None:
        """For a feature that the server lacks, and the values that ask for nothing of it."""
        if name in self._left and self._left.pop(name) not in harmless:
            raise unsupported(name, harmless)

    def options(self, given: Mapping[str, Any]) -> Json:
        """The runtime's options, from `given` in OpenAI's chat terms and the body's sampling parameters.

        It is the last to be called, and refuses whatever is left.
        """
        salt = _salt(self._exchange.tenant, self.take("cache_salt", str))
        given = {**given, **self.take_present(*_SAMPLING)}
        if (arguments := self.take("chat_template_kwargs", Json)) is not None:
            given["template_args"] = arguments
        if given.get("tool_choice", "auto") == "auto" and _any_strict(given.get("tools")):
            # A call that the model chooses to make is held to its schema only where it must be the only one.
            given["parallel_tool_calls"] = False
        for name in self._left:
            raise unsupported(name[:80])
        self._exchange.options = given.keys() & self._names
        return from_openai(given) | {"cache_salt": salt}


def check_model(service: Service, name: str) -> str:
    if name not in service.model_names:
        message = f"The model {name!r:.200} is not served here. Ask for {service.model_names[0]!r}."
        raise ApiError(404, message, param="model", code="model_not_found")
    return name


def invalid(name: str, reason: str) -> ApiError:
    return ApiError(400, f"Invalid {name}: {reason:.500}", param=name, code="invalid_value")


def unsupported(name: str, harmless: Collection[object] = ()) -> ApiError:
    values = " or ".join(msgspec.json.encode(value).decode() for value in harmless)
    message = f"This server does not support {name!r}{f' other than {values}' if values else ''}."
    return ApiError(400, message, param=name, code="unsupported_parameter")


def _any_strict(tools: Any) -> bool:
    functions = (
        (tool.get("function") for tool in tools if isinstance(tool, dict)) if isinstance(tools, list) else ()
    )
    return any(isinstance(function, dict) and function.get("strict") for function in functions)


def _salt(tenant: str, own: str | None) -> str | None:
    """A client's own salt divides its tenant's cache further, and can never name another's."""
    if own is None:
        return tenant or None
    return f"{tenant}/{hashlib.sha256(own.encode()).hexdigest()}"
