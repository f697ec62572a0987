"""The GPU as a device: the doctor, its memory, its crashes, and its place beside a CPU and an NPU."""

import json
import os
import subprocess
import sys

import numpy as np
import openvino as ov
import pytest

import kvactors as kv
from kvactors.backends.devices import DevicePlanner
from kvactors.backends.paged import PagedRunner
from kvactors.backends.select import build_backend
from kvactors.models import convert_model, load_model
from kvactors.settings import Settings
from tests.gpu.conftest import SHAPE, SLOW
from tests.helpers import NPU, exactly, ids
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.gpu


def test_the_doctor_passes_both_engines_and_nothing_replays(small):
    command = [sys.executable, "-m", "kvactors", "doctor", small, "--device", "GPU", "--json"]
    doctor = subprocess.run(command, capture_output=True, text=True, check=False)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    report = json.loads(doctor.stdout)
    assert "arch=v12" in report["devices"]["GPU"]["DEVICE_ARCHITECTURE"]
    assert [(each["engine"], each["replayed"]) for each in report["results"]] == [
        ("paged", []),
        ("stateful", []),
    ]
    for result in report["results"]:
        (check,) = result["self_checks"].values()
        assert (check["failed"], {"cut", "copy"} <= check["errors"].keys()) == ([], True)


@pytest.fixture(scope="module")
def paged(small):
    """A backend with a budget larger than the device."""
    settings = Settings.parse({"devices": ["GPU"], "engine": "paged"} | SLOW | {"kv_budget": "1000TB"})
    return build_backend(load_model(small), DevicePlanner(settings, 4096).plans()[0], settings)


def test_a_page_has_landed_when_its_write_returns(paged):
    """With OpenCL buffers most of these reads see the page as it was before."""
    pages, generator = paged.cache.pool.pages, np.random.default_rng(0)
    seen = np.empty(pages.page_bytes, np.uint8)
    pages.prepare(0)
    for _ in range(50):
        pages.write(0, data := generator.integers(0, 60, pages.page_bytes, np.uint8))
        pages.read(0, seen)
        assert np.array_equal(seen, data)


def test_a_worker_has_its_share_of_the_memory_less_the_weights(small, paged):
    share = ov.Core().get_property("GPU", "GPU_DEVICE_TOTAL_MEM_SIZE") // 4096
    weights = (convert_model(small) / "openvino_model.bin").stat().st_size
    assert share // 2 < paged.cache.capabilities.budget < share - weights // 2
    (plan,) = DevicePlanner(Settings(devices=["GPU"]), 4096).plans()
    assert plan.budget_beside(4000) == plan.kv_budget - 1000 <= share // 4


def test_a_driver_that_crashes_costs_only_its_device(tmp_path, monkeypatch, caplog):
    folder = write_tiny_model(tmp_path, seed=1, **SHAPE)
    monkeypatch.setenv("STANDIN_CRASH_CHILDREN_OF", str(os.getpid()))
    with kv.start(folder) as rt:
        assert rt.devices == ["CPU"]
        assert rt.spawn().generate(tokens=ids(5), **exactly(2)).tokens
    assert "Skipping GPU" in caplog.text
    with pytest.raises(kv.ModelError, match=r"crashed.*SIGSEGV"):
        kv.start(folder, devices=["GPU"])


@pytest.fixture(scope="module")
def three(small):
    with kv.start(small, devices=["CPU", "GPU", NPU], max_restarts=0, kernels="stock", **SLOW) as rt:
        yield rt


def test_one_crowd_on_cpu_gpu_and_npu_and_a_conversation_through_all(three, oracle):
    kinds = [{"device": device} for device in three.devices] * 2 + [{}] * 3
    crowd = [three.spawn(logprobs=5, **exactly(8), **kind) for kind in kinds]
    pending = [chat.submit(tokens=ids(40, n)) for n, chat in enumerate(crowd)]
    traveller = three.spawn()
    for device in ("CPU", "GPU", "NPU", "CPU"):
        traveller.move(device)
        oracle.check(traveller, tokens=ids(18))
        assert traveller.device == device
    for chat, each in zip(crowd, pending, strict=True):
        reply = each.result()
        oracle.check_reply(chat, reply)
    assert [(d.engine, d.generated_tokens > 16) for d in three.stats().devices] == [
        ("paged", True),
        ("paged", True),
        ("npu", True),
    ]


def test_retiring_the_gpu_in_mid_reply_loses_no_token(three, oracle, monkeypatch):
    forward = PagedRunner.forward

    def fail_in_mid_reply(self, rows, tables):
        if rows[0].slot.length >= 46:
            raise RuntimeError("the device was lost")
        return forward(self, rows, tables)

    monkeypatch.setattr(PagedRunner, "forward", fail_in_mid_reply)
    chat, before = three.spawn(device="GPU"), three.stats().devices[1].generated_tokens
    with chat.stream(tokens=ids(40, 20), logprobs=5, **exactly(20)) as stream:
        streamed = [token for delta in stream for token in delta.tokens]
    gpu = three.stats().devices[1]
    assert (gpu.state, 0 < gpu.generated_tokens - before < 20, chat.device != "GPU") == (
        "retired",
        True,
        True,
    )
    assert (streamed, len(streamed)) == (stream.reply.tokens, 20)
    oracle.check_reply(chat, stream.reply)
