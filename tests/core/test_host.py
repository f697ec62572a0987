"""Start-up. The cgroup files are made up; their names and formats are the kernel's."""

import os
import subprocess
import sys

import openvino as ov
import psutil
import pytest

import kvactors as kv
from kvactors.backends import host
from kvactors.backends.devices import plan_devices
from kvactors.settings import Settings

MIB = 2**20
LAYOUTS = {
    "v2, limited by an ancestor": (
        "0::/pods/one\n",
        {
            "pods/one/memory.max": "max",
            "pods/one/cpu.max": "max 100000",
            "pods/memory.max": 500 * MIB,
            "pods/memory.current": 300 * MIB,
            "pods/memory.stat": f"anon 5\ninactive_file {200 * MIB}",
            "pods/cpu.max": "50000 100000",
        },
    ),
    "v1, with the host's path and only its own group mounted": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n",
        {
            "memory/memory.limit_in_bytes": 500 * MIB,
            "memory/memory.usage_in_bytes": 100 * MIB,
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(own, files):
        for name, content in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64)
    return make


def plans(*devices):
    return plan_devices(Settings.parse({"devices": list(devices)}))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_budgets_and_threads_follow_the_cgroup(container, layout):
    container(*LAYOUTS[layout])
    (plan,) = plans("CPU")
    assert (plan.kv_budget, plan.host_budget, plan.threads) == (100 * MIB, 50 * MIB, 1)


def test_without_limits_openvino_chooses_and_workers_divide_the_affinity(container, monkeypatch):
    container("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [4, 5, 6, 7], raising=False)
    assert [plan.threads for plan in (*plans("CPU"), *plans("CPU", "CPU"))] == [None, 2, 2]


def test_openvinos_type_tables_are_built_on_import():
    """Building them runs Python code under a C++ lock, so two workers that both did it would deadlock."""
    program = """
import sys, kvactors, openvino as ov
called = []
sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
ov.Type.f16.to_dtype()
sys.setprofile(None)
print(called)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def with_gpus(monkeypatch, **vendors):
    facts = {"DEVICE_TYPE": ov.properties.device.Type.DISCRETE, "GPU_DEVICE_TOTAL_MEM_SIZE": 2**33}

    class Core(ov.Core):
        available_devices = ("CPU", *vendors)

        def get_property(self, device, name):
            if device == "CPU":
                return super().get_property(device, name)
            return facts.get(name, f"GPU: vendor={vendors[device]:#x} arch=v12.0.0")

    monkeypatch.setattr(ov, "Core", Core)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["CPU", "GPU.0"]),
        ({"seed": 0}, ["CPU"]),
        ({"seed": 0, "devices": ["GPU.1"]}, ["GPU.1"]),
    ],
)
def test_only_intel_gpus_serve_unasked_and_none_in_a_seeded_runtime(monkeypatch, settings, expected):
    with_gpus(monkeypatch, **{"GPU.0": 0x8086, "GPU.1": 0x10DE, "GPU.2": 0x1002})
    assert [plan.name for plan in plan_devices(Settings.parse(settings))] == expected


@pytest.mark.parametrize(("settings", "listings"), [({}, 1), ({"devices": ["CPU"]}, 0), ({"seed": 0}, 0)])
def test_a_start_lists_the_devices_once_at_most(tiny, monkeypatch, settings, listings):
    asked = []
    monkeypatch.setattr(ov.Core, "available_devices", property(lambda _: asked.append(1) or ["CPU", "NPU"]))
    with kv.start(tiny, **settings) as rt:
        assert (rt.devices, len(asked)) == (["CPU"], listings)


def test_ctrl_c_outlives_cores_that_are_freed_elsewhere_or_out_of_order():
    program = """
import signal, threading, openvino as ov
def loaded():
    core = ov.Core()
    core.get_property("CPU", "FULL_DEVICE_NAME")
    return core
def interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        print("interrupted")
def free_elsewhere(cores):
    (thread := threading.Thread(target=cores.clear)).start()
    thread.join()
early = [loaded()]
import kvactors
free_elsewhere(early); interrupt()
free_elsewhere([loaded()]); interrupt()
first, second = loaded(), loaded()
del first, second; interrupt()
"""
    # OpenVINO's converter reports usage when it is imported, unless this says that it runs in CI.
    said = subprocess.check_output(
        [sys.executable, "-c", program], text=True, env=os.environ | {"CI": "true"}
    )
    assert said.split() == ["interrupted"] * 3
