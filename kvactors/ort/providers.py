"""From ONNX Runtime's providers and their options to kvactors' devices and settings."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from kvactors._base.validation import checked, checked_path, refuse_unknown
from kvactors.api.machine import KINDS, present_devices
from kvactors.errors import InvalidRequest
from kvactors.settings import Device

logger = logging.getLogger("kvactors")
OPENVINO, CPU = "OpenVINOExecutionProvider", "CPUExecutionProvider"

_MAPPED = ("device_type", "device_id", "precision", "num_of_threads", "load_config", "enable_causallm")
_TUNING = (
    "cache_dir",
    "model_priority",
    "num_streams",
    "enable_opencl_throttling",
    "enable_qdq_optimizer",
    "disable_dynamic_shapes",
)
"""Provider options that change no result, and mean nothing here."""
_UNSUPPORTED = ("device_luid", "context", "reshape_input", "layout")
_KV_PRECISIONS = {"FP32": "f32", "ACCURACY": "f32", "FP16": "f16"}
_DEVICE = re.compile(r"(CPU|[GN]PU(?:\.[0-9]+)?)(?:_(FP16|FP32))?")


def get_available_providers() -> list[str]:
    return [OPENVINO, CPU]


def get_device() -> str:
    """The kinds of device that this machine has, such as "CPU-GPU"."""
    return "-".join(dict.fromkeys(name[:3] for name in present_devices()))


class Providers:
    """The providers that a session was given. The first that is available decides."""

    def __init__(self, providers: Any, provider_options: Any) -> None:
        self.options: dict[str, dict[str, str]] = {}
        for name, options in _paired(providers, provider_options):
            if name in get_available_providers():
                self.options.setdefault(name, {str(key): _text(value) for key, value in options.items()})
            else:
                logger.warning("Skipping %.80r. The providers are %s and %s.", name, OPENVINO, CPU)
        self.settings: dict[str, Any] = {}
        """The settings of `kvactors.start` that the providers stand for."""
        self.causal = False
        """Whether `enable_causallm` is on."""
        if providers:
            self.options.setdefault(CPU, {})
        else:
            self.options = {OPENVINO: {}, CPU: {}}
        if next(iter(self.options)) == CPU:
            self.settings["devices"] = [Device("CPU")]
        else:
            self._read(self.options[OPENVINO])

    def _read(self, options: dict[str, str]) -> None:
        refuse_unknown(options, (*_MAPPED, *_TUNING, *_UNSUPPORTED), "provider option")
        if refused := [name for name in options if name in _UNSUPPORTED]:
            raise InvalidRequest(f"The provider option {refused[0]} is not supported. Leave it out.")
        if idle := [name for name in options if name in _TUNING]:
            logger.warning("These provider options have no effect: %s.", ", ".join(idle))
        precision = options.get("precision")
        if options.keys() & {"device_type", "device_id", "load_config"}:
            properties = _properties(options.get("load_config", ""))
            names, suffix = _devices(options.get("device_id", options.get("device_type", "CPU")))
            self.settings["devices"] = [
                Device(name, properties=properties.get(name[:3], {})) for name in names
            ]
            precision = precision or suffix
        if precision is not None:
            refuse_unknown([precision], _KV_PRECISIONS, "precision")
            self.settings["kv_precision"] = _KV_PRECISIONS[precision]
        if (threads := options.get("num_of_threads")) is not None:
            if not re.fullmatch("[0-9]{1,6}", threads):
                raise InvalidRequest(f"num_of_threads must be a number, not {threads!r:.40}.")
            self.settings["threads"] = max(int(threads), 1)  # The provider also reads 0 as 1.
        causal = options.get("enable_causallm", "false")
        if causal not in ("true", "True", "false", "False"):
            raise InvalidRequest(f"enable_causallm is True or False, not {causal!r:.40}.")
        self.causal = causal.lower() == "true"


def _paired(providers: Any, provider_options: Any) -> list[tuple[str, Mapping[Any, Any]]]:
    if not isinstance(providers, list | tuple | None):
        raise InvalidRequest(f"providers is a list such as [{OPENVINO!r}], not {providers!r:.80}.")
    entries = list(providers or ())
    if provider_options is not None:
        if not isinstance(provider_options, list | tuple) or len(provider_options) != len(entries):
            raise InvalidRequest("provider_options must be a list with one dict for each of providers.")
        entries = list(zip(entries, provider_options, strict=True))
    pairs: list[tuple[str, Mapping[Any, Any]]] = []
    for entry in entries:
        match entry:
            case str(name):
                pairs.append((name, {}))
            case (str(name), Mapping() as options):
                pairs.append((name, options))
            case _:
                raise InvalidRequest(
                    f"A provider is a name, or a name and a dict of options, not {entry!r:.120}."
                )
    return pairs


def _text(value: object) -> str:
    """Spells an option's value as a string, as ONNX Runtime does."""
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _devices(device_type: str) -> tuple[list[str], str | None]:
    """Returns the devices' names, and the precision that an older spelling such as GPU_FP16 includes."""
    mode, _, listed = device_type.replace(" ", "").rpartition(":")
    if (mode, listed) == ("", "AUTO"):
        return list(present_devices()), None
    matches = [match for name in listed.split(",") if (match := _DEVICE.fullmatch(name))]
    if mode not in ("", "AUTO", "MULTI", "HETERO") or len(matches) != (listed.count(",") + 1 if mode else 1):
        raise InvalidRequest(
            f"device_type is CPU, GPU, GPU.1, NPU, AUTO or such as AUTO:GPU,CPU, not {device_type!r:.80}."
        )
    present = {spelling for name in present_devices() for spelling in (name, name[:3], f"{name}.0")}
    # A sequence runs on one device. If none is there, starting on the first says so.
    first = next((match for match in matches if match[1] in present), matches[0])
    return [first[1]], first[2]


def _properties(load_config: str) -> dict[str, dict[str, Any]]:
    """OpenVINO's properties for each kind of device. Older releases of the provider take a file's path."""
    if not load_config.strip():
        return {}
    try:
        config = json.loads(load_config if "{" in load_config else checked_path(load_config).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"load_config is not JSON, or a file of it: {error}.") from error
    properties = checked(config, dict[str, dict[str, Any]], "load_config")
    if idle := [name for name in properties if name not in KINDS]:
        logger.warning("These parts of load_config have no effect: %.200s.", ", ".join(idle))
    return properties
