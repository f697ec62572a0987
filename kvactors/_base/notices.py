"""Warnings about input that is ignored, which a client would otherwise repeat with every request."""

import functools
import logging


@functools.lru_cache(1024)
def log_once(warning: str) -> None:
    """Logs `warning` unless it was logged recently. Callers bound its length, and quote what a user wrote."""
    logging.getLogger("kvactors").warning("%s", warning)
