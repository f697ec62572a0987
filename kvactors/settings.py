"""How a runtime is set up: the keyword arguments of `open_runtime` and `start`."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvactors._validation import checked, refuse_unknown
from kvactors.errors import InvalidRequest
from kvactors.events import Event, Trace

EngineName = Literal["auto", "paged", "stateful"]
Size = int | str
Count = Annotated[int, Meta(ge=1)]


class Device(msgspec.Struct, frozen=True):
    """A device with settings of its own. `properties` go to OpenVINO's compile_model."""

    name: str
    engine: EngineName | None = None
    kv_budget: Size | None = None
    properties: dict[str, Any] = {}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """docs/api.md describes each field."""

    devices: Annotated[list[str | Device], Meta(min_length=1)] | None = None
    engine: EngineName = "auto"
    kernels: Literal["auto", "native", "stock"] = "auto"
    weights: Literal["int8", "int4", "int4-sym", "f16", "f32"] = "int8"
    kv_precision: Literal["f16", "f32"] = "f16"
    kv_budget: Size | None = None
    host_budget: Size | None = None
    disk_budget: Size | None = None
    max_context: Annotated[int, Meta(ge=2)] | None = None
    speculate: bool = True
    exact: bool = True
    workload_type: Literal["Default", "Efficient"] = "Default"
    threads: Count | None = None
    max_batch: Count = 64
    prefill_chunk: Count = 128
    capacity_policy: Literal["max_utilization", "no_evict", "static_batch"] = "max_utilization"
    mailbox_size: Count = 64
    watchdog: Annotated[float, Meta(gt=0, le=86400)] = 120.0
    max_restarts: Annotated[int, Meta(ge=0)] = 5
    trace: frozenset[Trace] = frozenset()
    tokenizer: Any = None
    on_event: Any = None
    stream_timeout: Annotated[float, Meta(gt=0)] = 5.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    store: Annotated[str, Meta(min_length=1)] | None = None
    store_kv_budget: Size | None = None
    idle_timeout: Annotated[float, Meta(gt=0)] = 300.0
    max_idle: Annotated[int, Meta(ge=0)] = 4096

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Settings":
        refuse_unknown(arguments, cls.__struct_fields__, "argument")
        plain = dict(arguments)
        tokenizer = plain.pop("tokenizer", None)
        on_event: Callable[[Event], None] | None = plain.pop("on_event", None)
        if on_event is not None and not callable(on_event):
            raise InvalidRequest("on_event must be a function that takes an event.")
        if isinstance(plain.get("devices"), str | Device):
            plain["devices"] = [plain["devices"]]
        if isinstance(plain.get("trace"), set | frozenset):
            plain["trace"] = list(plain["trace"])
        settings = checked(plain, cls, "argument")
        own = [device.kv_budget for device in settings.devices or () if isinstance(device, Device)]
        for size in (
            settings.kv_budget,
            settings.host_budget,
            settings.disk_budget,
            settings.store_kv_budget,
            *own,
        ):
            parse_size(size, 0)  # A mistyped size should not cost a model download.
        return msgspec.structs.replace(settings, tokenizer=tokenizer, on_event=on_event)


def parse_size(size: Size | None, default: int) -> int:
    """Bytes, from an int or from text such as "2GiB" or "500 MB"."""
    if size is None:
        return default
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise InvalidRequest(f"{size!r} is not a size. Give bytes as an int, or text such as '2GiB'.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
