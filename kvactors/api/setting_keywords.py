"""Generated from `kvactors.settings.Settings` by scripts/keywords.py. Do not edit."""

from collections.abc import Callable, Collection, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from kvactors.events import Event, Trace
from kvactors.settings import Device


class SettingKeywords(TypedDict, total=False):
    """Settings, where a size is bytes as an int, or text such as "2GiB":

    devices=None                  Such as "CPU", "GPU.1" or a `Device`. By default, those that suit.
    engine="auto"                 The engine: "auto", "paged" or "stateful".
    kernels="auto"                On a CPU, "native" for kvactors' own or "stock" for OpenVINO's.
    weights="int8"                The weights: "int8", "int4", "int4-sym" (NPUs), "f16" or "f32".
    kv_precision="int8"           The KV: "int8" ("f16" on OpenVINO's operations), "f16" or "f32".
    kv_budget=None                The size of the KV on each device. By default, from what is free.
    host_budget=None              The size of the parked KV in host memory.
    disk_budget=None              The size of the parked KV on disk.
    max_context=None              The longest log, in tokens. By default, the model's.
    speculate=True                Draft tokens, which speeds replies and never changes them.
    draft=None                    A small model with the same tokenizer, to draft tokens.
    exact=True                    False lets OpenVINO's operations round activations.
    workload_type="Default"       With "Efficient", an NPU is compiled to save power.
    threads=None                  CPU threads in all. By default, one for each core.
    max_batch=64                  Replies in progress on one device.
    prefill_chunk=None            Prompt tokens in one step. By default 256, or 128 beside replies.
    capacity_policy="max_utilization"  Admission: this, "no_evict" or "static_batch".
    mailbox_size=64               Queued messages beyond which `tell` and `submit` raise.
    watchdog=120.0                Seconds after which a step counts as hung.
    max_restarts=5                Faults after which a device is retired.
    trace=()                      Further events: "steps", "blocks" and "tensors".
    tokenizer=None                A folder, a hub id or a tokenizer, in place of the model's.
    on_event=None                 A function that is called with each event.
    stream_timeout=5.0            Seconds for which a stalled reader can keep messages waiting.
    seed=None                     Makes a run reproducible.
    store=None                    A folder that keeps the conversations.
    store_kv_budget=None          The size of the KV in the store.
    idle_timeout=300.0            Seconds after which an idle, stored conversation is unloaded.
    max_idle=4096                 Idle, stored conversations that stay loaded.
    """

    devices: Device | Sequence[str | Device] | None
    engine: Literal["auto", "paged", "stateful"]
    kernels: Literal["auto", "native", "stock"]
    weights: Literal["int8", "int4", "int4-sym", "f16", "f32"]
    kv_precision: Literal["int8", "f16", "f32"]
    kv_budget: int | str | None
    host_budget: int | str | None
    disk_budget: int | str | None
    max_context: int | None
    speculate: bool
    draft: str | PathLike[str] | None
    exact: bool
    workload_type: Literal["Default", "Efficient"]
    threads: int | None
    max_batch: int
    prefill_chunk: int | None
    capacity_policy: Literal["max_utilization", "no_evict", "static_batch"]
    mailbox_size: int
    watchdog: float
    max_restarts: int
    trace: Collection[Trace]
    tokenizer: Any
    on_event: Callable[[Event], object] | None
    stream_timeout: float
    seed: int | None
    store: str | PathLike[str] | None
    store_kv_budget: int | str | None
    idle_timeout: float
    max_idle: int
