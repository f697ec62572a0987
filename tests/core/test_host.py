"""Start-up. The cgroup files are made up; their names and formats are the kernel's."""

import subprocess
import sys

import psutil
import pytest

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
