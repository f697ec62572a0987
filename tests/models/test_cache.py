import os
import subprocess
import sys

import pytest

from kvactors.errors import ModelError
from kvactors.models import cache_dir, convert_model, load_model
from kvactors.models.cache import cached
from kvactors.models.stock_graph import builder
from tests.tiny import write_tiny_model

BUILD_SLOWLY = """
import os, sys, time
from kvactors.models.cache import cached

def build(folder):
    print("building", flush=True)
    (folder / "data").write_text("half")
    if sys.argv[1] == "die":
        os._exit(1)
    time.sleep(0.5)
    (folder / "data").write_text("whole")

print((cached("m", 1, 1, build) / "data").read_text())
"""


def start_builder(fate):
    return subprocess.Popen([sys.executable, "-c", BUILD_SLOWLY, fate], stdout=subprocess.PIPE, text=True)


def test_the_variable_overrides_the_place(cache, monkeypatch):
    assert cache_dir() == cache
    monkeypatch.delenv("KVACTORS_CACHE")
    assert "kvactors" in cache_dir().parts


def test_a_graph_is_written_only_when_it_is_read_and_only_once(folder, cache, monkeypatch):
    model = load_model(folder)
    assert not list(cache.glob("models/*/*"))
    model.read_graph()
    monkeypatch.delattr(builder, "write_graph")
    os.utime(*cache.glob("models/*/*/openvino_model.bin"), (1, 1))
    assert load_model(folder).read_graph().get_variables()


def test_an_entry_is_rebuilt_for_a_file_in_a_subfolder_too():
    def build(folder):
        (folder / "templates").mkdir()
        for name in "config.json", "templates/tool_use.jinja":
            (folder / name).write_text("whole")

    (cached("m", 1, 1, build) / "templates/tool_use.jinja").unlink()
    assert (cached("m", 1, 1, build) / "templates/tool_use.jinja").read_text() == "whole"


def test_changed_weights_replace_their_entry(folder, cache):
    before = convert_model(folder)
    write_tiny_model(folder, seed=1)
    assert [convert_model(folder)] == list(cache.glob("models/*/*")) != [before]


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_model.xml", "manifest.json"])
@pytest.mark.parametrize("damage", ["delete", "truncate", "flip"])
def test_a_damaged_entry_is_rebuilt(folder, name, damage):
    entry = convert_model(folder)
    weights, data = (entry / "openvino_model.bin").read_bytes(), (entry / name).read_bytes()
    (entry / name).unlink()
    if damage != "delete":
        (entry / name).write_bytes(data[:-9] if damage == "truncate" else bytes([data[0] ^ 1]) + data[1:])
    assert (convert_model(folder) / "openvino_model.bin").read_bytes() == weights
    assert (entry / name).read_bytes()[:1] == data[:1]


def test_two_processes_build_once():
    processes = [start_builder("live") for _ in range(2)]
    words = [word for process in processes for word in process.communicate()[0].split()]
    assert sorted(words) == ["building", "whole", "whole"]


def test_a_killed_build_is_not_used_and_is_cleared_away():
    assert start_builder("die").communicate()[0].split() == ["building"]
    entry = cached("m", 1, 1, lambda folder: (folder / "data").write_text("again"))
    assert (entry / "data").read_text() == "again"
    assert list(entry.parent.iterdir()) == [entry]


def test_only_a_conversion_needs_a_writable_cache(folder, tmp_path, monkeypatch):
    ir = convert_model(folder, output=tmp_path / "ir")
    fingerprint = load_model(ir).fingerprint
    monkeypatch.setenv("KVACTORS_CACHE", str(folder / "config.json"))
    with pytest.raises(ModelError, match="KVACTORS_CACHE"):
        load_model(folder).read_graph()
    assert load_model(ir).fingerprint == fingerprint
