"""Imports OpenVINO without its converter, whose import is slow and reports to Google Analytics.

`openvino.convert_model` still works: it imports the converter when it is first used.
"""

import importlib
import sys
from typing import Any

_CONVERTER = "openvino.tools.ovc"


def _late_attribute(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


if "openvino" not in sys.modules:
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]  # OpenVINO takes this for not installed.
    try:
        vars(importlib.import_module("openvino"))["__getattr__"] = _late_attribute
    finally:
        del sys.modules[_CONVERTER]
