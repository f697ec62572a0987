"""Converting a model, and preparing the CPU for it, ahead of its first use."""

import logging
from pathlib import Path

from kvactors.backends.devices import plan_devices
from kvactors.backends.native.convert import rounding_report
from kvactors.backends.native.library import Unavailable
from kvactors.backends.select import build_backend
from kvactors.errors import KvActorsError
from kvactors.models import convert_model, load_model
from kvactors.settings import Settings


def prepare(
    source: str, *, output: Path | None, weights: str, max_context: int | None
) -> tuple[Path, list[str]]:
    """Returns the converted model's folder, and a report on how its layers round."""
    folder = convert_model(source, output=output, weights=weights, max_context=max_context)
    model = load_model(folder if output else source, weights=weights, max_context=max_context)
    settings = Settings(devices=["CPU"])
    try:
        build_backend(model, plan_devices(settings)[0], settings).cache.shutdown()
    except KvActorsError as error:  # The model may be meant for another machine.
        logging.getLogger("kvactors").warning("%s", error)
    try:
        return folder, rounding_report(model)
    except Unavailable:  # Building the backend has said why.
        return folder, []
