"""Reading ONNX Runtime's dynamic options."""

from collections.abc import Mapping

from kvactors.errors import InvalidRequest
from kvactors.messages import SetDynamicOptions

REWIND, WORKLOAD, REORDER = "kvcache_rewind", "ep.dynamic.workload_type", "kvcache_reorder"


class InvalidDynamicOptions(InvalidRequest, RuntimeError):
    """Also a RuntimeError, which is what code written for ONNX Runtime catches."""


def parse_dynamic_options(options: Mapping[str, str]) -> SetDynamicOptions:
    if not isinstance(options, Mapping):
        raise InvalidDynamicOptions(f"Dynamic options are a dict of strings, not a {type(options).__name__}.")
    if not options:
        raise InvalidDynamicOptions("No options were provided")
    for key, value in options.items():
        if key == REORDER:
            raise InvalidDynamicOptions(
                f"{REORDER} is not supported. Rewind to the first change and feed again."
            )
        if key not in (REWIND, WORKLOAD):
            raise InvalidDynamicOptions(f"Unknown dynamic option {key!r}. Choose from: {REWIND}, {WORKLOAD}.")
        if not isinstance(value, str):
            raise InvalidDynamicOptions(f"The value of {key} must be a string, not {value!r}.")
    keep, workload = options.get(REWIND), options.get(WORKLOAD)
    if keep is not None and not (keep.isascii() and keep.strip().isdecimal() and len(keep) < 20):
        raise InvalidDynamicOptions(f"{REWIND} is the number of tokens to keep, 0 or more, not {keep!r:.40}.")
    if workload not in (None, "Default", "Efficient"):
        raise InvalidDynamicOptions(f"{WORKLOAD} is 'Default' or 'Efficient', not {workload!r:.40}.")
    return SetDynamicOptions(None if keep is None else int(keep), workload)
