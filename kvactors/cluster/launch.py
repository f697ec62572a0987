"""Connecting this process to Ray, or starting a Ray that talks to nothing outside this machine."""

import importlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from kvactors.errors import DeviceFailed, InvalidRequest

OBJECT_STORE_BYTES = 512 * 2**20
"""Only moving KV passes through Ray's object store, which by default takes 30% of memory."""
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": True}


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise InvalidRequest('A cluster needs Ray. Install the extra: pip install ".[cluster]"') from None


class _Connection:
    """A process has one connection to Ray, so clusters share it, and the last to leave ends it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None
        self._open = ExitStack()

    @contextmanager
    def use(self, address: str | None, cpus: int) -> Iterator[None]:
        """A Ray that the program connected to by itself is used, and left as it is."""
        ray = import_ray()
        with self._lock:
            if not ray.is_initialized():
                self._open.enter_context(_connected(ray, address, cpus))
                self._address = address
            elif address not in (None, self._address):
                raise InvalidRequest(
                    f"This process is already connected to a Ray, so it cannot connect to {address}. "
                    "Leave address out to use that one."
                )
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._address = None
                    self._open.close()


connection = _Connection()


@contextmanager
def _connected(ray: Any, address: str | None, cpus: int) -> Iterator[None]:
    """On Linux, Ray's processes die with the thread that started them, so that thread stays."""
    started: Future[None] = Future()
    finished = threading.Event()

    def keep() -> None:
        try:
            if address is None:
                _start_local(ray, cpus)
            else:
                ray.init(address, **_QUIET)
        except Exception as error:  # Ray raises ConnectionError, ValueError, RuntimeError and more.
            task = "start a local Ray" if address is None else f"connect to Ray at {address}"
            started.set_exception(DeviceFailed(f"Cannot {task}: {error}"))
        else:
            started.set_result(None)
            finished.wait()
        ray.shutdown()

    thread = threading.Thread(target=keep, name="kvactors-ray", daemon=True)
    thread.start()
    try:
        started.result()
        yield
    finally:
        finished.set()
        thread.join()


def _start_local(ray: Any, cpus: int) -> None:
    """Starts a Ray on loopback. Two of the switches are private: if Ray renames them, the start fails."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        # In spite of its name, that variable selects loopback on every system. Otherwise Ray finds its
        # address by the route to a public DNS server, and listens there. This process has already read it.
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports off, this server still starts, only to ask the metadata
        # addresses of three clouds which of them it is in.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",  # Never a cluster that RAY_ADDRESS or an earlier `ray start` names.
            num_cpus=max(cpus, os.cpu_count() or 1),
            # OpenVINO finds its own devices, and Ray would ask a metadata address about a TPU.
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            **_QUIET,
        )
