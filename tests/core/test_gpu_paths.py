"""What can be tried of the GPU code without a GPU: host tensors play remote ones, and a CPU the device."""

import types

import openvino as ov
import pytest

import kvactors as kv
from kvactors.backends import paged, pages, state
from kvactors.backends.stateful import StatefulRunner
from kvactors.doctor import examine
from kvactors.engine import factory, self_check
from kvactors.kvcache.paged import PagedCache
from tests.helpers import exactly, ids


def test_remote_pages_grow_and_are_copied_through_regions(tiny, oracle, monkeypatch):
    created = []

    def create_tensor(element, shape, properties):
        created.append(shape[0])
        tensor = ov.Tensor(element, shape)
        tensor.data[...] = 0
        return tensor

    def remote(compiled, request, budget):
        context = types.SimpleNamespace(create_tensor=create_tensor)
        device = types.SimpleNamespace(inputs=compiled.inputs, get_context=lambda: context)
        return pages.RemotePages(device, request, budget, largest=200 * 4096)

    monkeypatch.setattr(ov, "RemoteTensor", ov.Tensor)
    monkeypatch.setattr(paged, "HostPages", remote)
    with kv.start(tiny, engine="paged", kernels="stock") as rt:
        early = rt.spawn()
        early.feed(ids(70))
        rt.spawn().feed(ids(5000, 1))
        twin = early.fork(to=50)
        early.park()
        assert [oracle.check(chat, tokens=[1]).usage.cached_tokens for chat in (twin, early)] == [50, 70]
        assert (sorted(set(created)), rt.max_context) == ([64, 128, 200], 200 * 32)


@pytest.fixture
def self_checked(monkeypatch):
    choose = factory.EngineFactory._choose_kernels

    def choose_and_check(self):
        self_check.self_check(engine := choose(self), self.model.vocab_size, "GPU")
        return engine

    monkeypatch.setattr(factory.EngineFactory, "_choose_kernels", choose_and_check)


def break_cutting(monkeypatch):
    inputs, copy_tip = StatefulRunner._inputs, PagedCache._copy_tip

    def unmasked(self, slot, tokens, wanted):
        return inputs(self, slot, tokens, wanted) | {"attention_mask": [[1] * len(slot.mask)]}

    def blank(self, slot, used):
        copy_tip(self, slot, used)
        self.pool.pages.write(slot.blocks[-1].page, self._scratch * 0)

    monkeypatch.setattr(StatefulRunner, "_inputs", unmasked)
    monkeypatch.setattr(PagedCache, "_copy_tip", blank)


@pytest.mark.parametrize("broken", [False, True])
def test_the_self_check_falls_back_to_replay(tiny, engine, oracle, self_checked, monkeypatch, caplog, broken):
    if broken:
        break_cutting(monkeypatch)
    with kv.start(tiny, engine=engine) as rt:
        chat = rt.spawn()
        chat.generate(tokens=ids(50), **exactly(10))
        assert oracle.check(chat.fork(to=55), tokens=[1]).usage.cached_tokens == (0 if broken else 55)
        chat.rewind(to=40)
        assert oracle.check(chat, tokens=[1]).usage.cached_tokens == (0 if broken else 40)
    assert ("will replay" in caplog.text) == broken


def test_state_that_cannot_be_read_is_replayed(tiny, oracle, self_checked, monkeypatch):
    monkeypatch.setattr(
        state.StateLayout, "read", lambda *_: (_ for _ in ()).throw(RuntimeError("compressed"))
    )
    with kv.start(tiny, engine="stateful") as rt:
        chat = rt.spawn()
        chat.feed(ids(50))
        chat.park()
        assert oracle.check(chat).usage.cached_tokens == 0
        assert rt.stats().devices[0].restarts == 0


def test_the_doctor_finds_a_device_that_rewinds_wrongly(tiny, engine, monkeypatch):
    assert examine(tiny, kv.Device("CPU", engine=engine)).passed
    break_cutting(monkeypatch)
    verdict = examine(tiny, kv.Device("CPU", engine=engine))
    assert not verdict.passed
    assert verdict.errors["rewind"] > 0.05
