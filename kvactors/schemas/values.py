"""What `json_schema=` takes, and the way back from a reply's JSON to a value of the type that was given."""

import functools
import hashlib
import typing
import weakref
from collections.abc import Mapping
from typing import Any

import msgspec

from kvactors.errors import InvalidRequest
from kvactors.schemas import derive, enforce

STRUCT_KEY = "x-struct"
"""A type cannot travel in a message, so its schema carries a key that finds it again in this process."""
RECENT_TYPES = 1024
_types: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""Types by their keys. A class stays while it lives, and a type such as `list[Move]` while it is recent."""
_WRAPPER_KEYS = {"type", "name", "description", "schema", "strict"}


def as_schema(given: Any) -> Any:
    """Returns the schema of a type, or the one in OpenAI's `response_format`. A schema stays as it is."""
    if given is None or isinstance(given, Mapping):
        return given and _unwrapped(given)
    is_alias = hasattr(given, "__value__") or isinstance(given, typing.NewType)
    if not (isinstance(given, type) or typing.get_origin(given) or is_alias):
        raise InvalidRequest(
            f"json_schema takes a dict or a type, not an instance of {type(given).__name__}."
        )
    try:
        return _registered(given).schema
    except (TypeError, NameError, RecursionError) as error:
        raise InvalidRequest(f"{_name(given)} has no JSON schema: {error}") from None


def decode_value(document: str, key: str | None) -> Any:
    """Decodes a reply as the type behind a schema's key, or as plain data if this process never saw it."""
    kind = _types.get(key or "") or _types.get((key or "").partition("#")[0])
    kind = kind.kind if isinstance(kind, _Registered) else kind
    try:
        return msgspec.json.decode(document) if kind is None else derive.decode(document, kind)
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"The reply does not decode: {error}") from None


def _unwrapped(given: Mapping[str, Any]) -> Any:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return given.get("schema", {"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
        case {"type": "json_schema", "schema": schema}:
            return schema
        case {"type": "json_schema"}:
            raise InvalidRequest("A response format of type 'json_schema' needs `json_schema.schema`.")
        case {"schema": schema} if given.keys() <= _WRAPPER_KEYS and "type" not in given:
            return schema  # Taken for a schema, the wrapper would admit anything.
    return given


class _Registered:
    """A type with its schema. Unlike `A | B`, this object can be referred to weakly."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.schema = kind, derive.schema_of(kind)
        for part in enforce.subschemas(self.schema):
            if "properties" in part:
                part.setdefault("additionalProperties", False)
        key = f"{kind.__module__}.{_name(kind)}" if isinstance(kind, type) else _name(kind)
        key += f":{hashlib.sha256(msgspec.json.encode(self.schema)).hexdigest()[:12]}"
        enforce.restate(self.schema)  # Snapshots hold the digest, so it must not depend on this step.
        held = kind if isinstance(kind, type) else self
        if _types.setdefault(key, held) is not held:  # A rerun notebook cell made a type of this name.
            _types[key := f"{key}#{id(held):x}"] = held
        self.schema[STRUCT_KEY] = key


# The cache also keeps alive a type that its caller does not, such as a class made inside a function.
_registered = functools.lru_cache(RECENT_TYPES)(_Registered)


def _name(kind: Any) -> str:
    return kind.__qualname__ if isinstance(kind, type) else repr(kind)
