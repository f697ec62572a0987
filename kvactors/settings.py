"""How a runtime is set up: the keyword arguments of `open_runtime` and `start`.

`Settings` is their one definition, from which scripts/keywords.py writes their typed form.
"""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvactors._base.validation import Takes, checked, converters, refuse_unknown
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


Devices = Annotated[list[str | Device], Meta(min_length=1)]


def _listed(given: Any) -> Any:
    if isinstance(given, str | Device):
        return [given]
    return list(given) if isinstance(given, set | frozenset) else given


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """`help(kvactors.SettingKeywords)` describes each field."""

    devices: Annotated[Devices | None, Takes("Device | Sequence[str | Device] | None", _listed)] = None
    """Such as "CPU", "GPU.1" or a `Device`. By default, those that suit."""
    engine: EngineName = "auto"
    """The engine: "auto", "paged" or "stateful"."""
    kernels: Literal["auto", "native", "stock"] = "auto"
    """On a CPU, "native" for kvactors' own or "stock" for OpenVINO's."""
    weights: Literal["int8", "int4", "int4-sym", "f16", "f32"] = "int8"
    """The weights: "int8", "int4", "int4-sym" (NPUs), "f16" or "f32"."""
    kv_precision: Literal["int8", "f16", "f32"] = "int8"
    """The KV: "int8" ("f16" on OpenVINO's operations), "f16" or "f32"."""
    kv_budget: Size | None = None
    """The size of the KV on each device. By default, from what is free."""
    host_budget: Size | None = None
    """The size of the parked KV in host memory."""
    disk_budget: Size | None = None
    """The size of the parked KV on disk."""
    max_context: Annotated[int, Meta(ge=2)] | None = None
    """The longest log, in tokens. By default, the model's."""
    speculate: bool = True
    """Draft tokens, which speeds replies and never changes them."""
    draft: Annotated[Annotated[str, Meta(min_length=1)] | None, Takes("str | PathLike[str] | None")] = None
    """A small model with the same tokenizer, to draft tokens."""
    exact: bool = True
    """False lets OpenVINO's operations round activations."""
    workload_type: Literal["Default", "Efficient"] = "Default"
    """With "Efficient", an NPU is compiled to save power."""
    threads: Count | None = None
    """CPU threads in all. By default, one for each core."""
    max_batch: Count = 64
    """Replies in progress on one device."""
    prefill_chunk: Count | None = None
    """Prompt tokens in one step. By default 256, or 128 beside replies."""
    capacity_policy: Literal["max_utilization", "no_evict", "static_batch"] = "max_utilization"
    """Admission: this, "no_evict" or "static_batch"."""
    mailbox_size: Count = 64
    """Queued messages beyond which `tell` and `submit` raise."""
    watchdog: Annotated[float, Meta(gt=0, le=86400)] = 120.0
    """Seconds after which a step counts as hung."""
    max_restarts: Annotated[int, Meta(ge=0)] = 5
    """Faults after which a device is retired."""
    trace: Annotated[frozenset[Trace], Takes("Collection[Trace]", _listed)] = frozenset()
    """Further events: "steps", "blocks" and "tensors"."""
    tokenizer: Any = None
    """A folder, a hub id or a tokenizer, in place of the model's."""
    on_event: Annotated[Any, Takes("Callable[[Event], object] | None")] = None
    """A function that is called with each event."""
    stream_timeout: Annotated[float, Meta(gt=0)] = 5.0
    """Seconds for which a stalled reader can keep messages waiting."""
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    """Makes a run reproducible."""
    store: Annotated[Annotated[str, Meta(min_length=1)] | None, Takes("str | PathLike[str] | None")] = None
    """A folder that keeps the conversations."""
    store_kv_budget: Size | None = None
    """The size of the KV in the store."""
    idle_timeout: Annotated[float, Meta(gt=0)] = 300.0
    """Seconds after which an idle, stored conversation is unloaded."""
    max_idle: Annotated[int, Meta(ge=0)] = 4096
    """Idle, stored conversations that stay loaded."""

    @property
    def float_kv(self) -> Literal["f16", "f32"]:
        """The KV precision on OpenVINO's operations, whose int8 cache drifts under rewinds."""
        return "f32" if self.kv_precision == "f32" else "f16"

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Settings":
        refuse_unknown(arguments, cls.__struct_fields__, "argument")
        plain = dict(arguments)
        tokenizer = plain.pop("tokenizer", None)
        on_event: Callable[[Event], None] | None = plain.pop("on_event", None)
        if on_event is not None and not callable(on_event):
            raise InvalidRequest("on_event must be a function that takes an event.")
        plain |= {name: convert(plain[name]) for name, convert in _CONVERTERS.items() if name in plain}
        settings = checked(plain, cls, "argument")
        if settings.draft and not settings.speculate:
            raise InvalidRequest("A draft model is of no use with speculate=False. Leave one of them out.")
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


_CONVERTERS = converters(Settings)


def parse_size(size: Size | None, default: int) -> int:
    """Bytes, from an int or from text such as "2GiB" or "500 MB"."""
    if size is None:
        return default
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise InvalidRequest(f"{size!r} is not a size. Give bytes as an int, or text such as '2GiB'.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
