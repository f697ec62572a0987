"""Imports OpenVINO without the usage report that its converter sends to Google Analytics on import.

The one switch that holds for a single process is the variable by which it recognises a CI job.
"""

import importlib
import os

_before = os.environ.get("CI")
os.environ["CI"] = "true"
try:
    importlib.import_module("openvino")
finally:
    if _before is None:
        del os.environ["CI"]
    else:
        os.environ["CI"] = _before
