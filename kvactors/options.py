"""Generation options: the full set, a patch to it, and the Struct types that schemas came from."""

import hashlib
import weakref
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from kvactors._validation import MAX_INT, checked, refuse_unknown
from kvactors.errors import InvalidRequest

Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-100, le=100)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
STRUCT_KEY = "x-struct"
_CAPPED = ("max_tokens", "top_k")


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that steers a reply. docs/api.md describes each field."""

    max_tokens: Annotated[int, Meta(ge=1)] = 512
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    top_k: Annotated[int, Meta(ge=0)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(le=1e9)]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Annotated[list[StopString], Meta(max_length=64)] = []
    stop_tokens: Annotated[list[Annotated[list[int], Meta(min_length=1)]], Meta(max_length=64)] = []
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=1024)] | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    workload_type: Literal["Default", "Efficient"] = "Default"
    on_overflow: Literal["error", "drop_oldest"] = "error"
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    template_args: dict[str, Any] | None = None
    encoder_tokens: list[int] | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str = "auto"
    prefill: str | None = None

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def merge(self, changes: Mapping[str, Any]) -> "Options":
        """These options with `changes` applied, all or nothing."""
        if not changes:
            return self
        refuse_unknown(changes, self.__struct_fields__, "option")
        changes = {**changes, **{name: _capped(changes[name]) for name in _CAPPED if name in changes}}
        if changes.get("json_schema") is not None and changes.get("regex") is not None:
            raise InvalidRequest("Give json_schema or regex, not both.")
        for given, other in (("json_schema", "regex"), ("regex", "json_schema")):
            if changes.get(given) is not None:
                changes[other] = None
        if "json_schema" in changes:
            changes["json_schema"] = as_schema(changes["json_schema"])
        if isinstance(stop := changes.get("stop", []), str | None):
            changes["stop"] = [] if stop is None else [stop]
        return checked(msgspec.structs.asdict(self) | changes, Options, "option")

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> "Options":
        """A model's own defaults, read as transformers reads them."""
        names = {"max_new_tokens": "max_tokens", "repetition_penalty": "repetition_penalty"}
        changes: dict[str, Any] = {}
        if config.get("do_sample"):
            changes["temperature"] = 1.0
            names |= {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
        changes |= {ours: config[theirs] for theirs, ours in names.items() if config.get(theirs) is not None}
        return cls().merge(changes)


class OptionPatch(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Some of the options. Ranges are checked when the patch is merged."""

    max_tokens: int | UnsetType = UNSET
    temperature: float | UnsetType = UNSET
    top_k: int | UnsetType = UNSET
    top_p: float | UnsetType = UNSET
    min_p: float | UnsetType = UNSET
    repetition_penalty: float | UnsetType = UNSET
    presence_penalty: float | UnsetType = UNSET
    frequency_penalty: float | UnsetType = UNSET
    logit_bias: dict[int, float] | UnsetType | None = UNSET
    seed: int | UnsetType | None = UNSET
    stop: str | list[str] | UnsetType | None = UNSET
    stop_tokens: list[list[int]] | UnsetType = UNSET
    ignore_eos: bool | UnsetType = UNSET
    logprobs: int | UnsetType | None = UNSET
    timeout: float | UnsetType | None = UNSET
    priority: int | UnsetType = UNSET
    workload_type: str | UnsetType = UNSET
    on_overflow: str | UnsetType = UNSET
    json_schema: dict[str, Any] | UnsetType | None = UNSET
    regex: str | UnsetType | None = UNSET
    template_args: dict[str, Any] | UnsetType | None = UNSET
    encoder_tokens: list[int] | UnsetType | None = UNSET
    cache_salt: str | UnsetType | None = UNSET
    tools: list[dict[str, Any]] | UnsetType | None = UNSET
    tool_choice: str | UnsetType = UNSET
    prefill: str | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "json_schema", as_schema(self.json_schema))
        for name in _CAPPED:
            msgspec.structs.force_setattr(self, name, _capped(getattr(self, name)))

    def changes(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in Options.__struct_fields__}
        return {name: value for name, value in values.items() if value is not UNSET}


def _capped(limit: Any) -> Any:
    """A limit such as 10**20 means none. So does the largest number that a snapshot can hold."""
    return min(limit, MAX_INT) if type(limit) is int else limit


# A type cannot travel in a message, so its schema carries a key that finds it again in this process.
_structs: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def as_schema(value: Any) -> Any:
    """A Struct type as a JSON schema that forbids extra properties; anything else as it is."""
    if not (isinstance(value, type) and issubclass(value, msgspec.Struct)):
        return value
    try:
        schema = msgspec.json.schema(value)
    except TypeError as error:
        raise InvalidRequest(f"{value.__name__} has no JSON schema: {error}") from None
    for definition in schema.get("$defs", {}).values():
        if "properties" in definition:
            definition["additionalProperties"] = False
    digest = hashlib.sha256(msgspec.json.encode(schema)).hexdigest()[:12]
    key = f"{value.__module__}.{value.__qualname__}:{digest}"
    _structs[key] = value
    return schema | {STRUCT_KEY: key}


def struct_type(key: str | None) -> Any:
    """The type behind a schema's key, or Any if this process never saw it."""
    return _structs.get(key or "", Any)
