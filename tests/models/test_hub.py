"""Hub ids, with the client's calls replaced by a folder."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

from kvactors.errors import ModelError
from kvactors.models import load_model
from kvactors.models.hub import choose_files


class FakeHub:
    def __init__(self, remote, local):
        self.remote, self.local, self.online, self.asked = remote, local, True, []

    def model_info(self, repo, revision, timeout):
        self.asked.append((repo, revision))
        if not self.online:
            raise ConnectionError("no route")
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=path.name) for path in self.remote.iterdir()]
        )

    def snapshot_download(self, repo, revision, allow_patterns):
        self.local.mkdir(exist_ok=True)
        for name in allow_patterns:
            shutil.copy2(self.remote / name, self.local)
        return str(self.local)

    def try_to_load_from_cache(self, repo, name, revision):
        return str(self.local / name) if (self.local / name).exists() else None


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    hub = FakeHub(folder, tmp_path / "snapshot")
    for name in "model_info", "snapshot_download", "try_to_load_from_cache":
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def test_a_second_start_imports_neither_the_client_nor_the_builder(hub):
    model = load_model("owner/tiny@v2")
    assert (model.name, hub.asked) == ("owner/tiny@v2", [("owner/tiny", "v2")])
    script = (
        "import sys; sys.modules.update(huggingface_hub=None, torch=None, transformers=None);"
        "sys.modules['kvactors.models.graph'] = None;"
        "from kvactors.models import load_model; print(load_model('owner/tiny@v2').fingerprint)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == model.fingerprint


def test_a_deleted_download_is_fetched_again(hub):
    fingerprint = load_model("owner/tiny").fingerprint
    (hub.local / "model.safetensors").unlink()
    assert load_model("owner/tiny").fingerprint == fingerprint


def test_offline_only_what_was_downloaded_loads(hub):
    hub.online = False
    shutil.copytree(hub.remote, hub.local, ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ModelError, match=r"'owner/tiny' is not a folder.*no route"):
        load_model("owner/tiny")
    shutil.copy(hub.remote / "model.safetensors", hub.local)
    assert load_model("owner/tiny").tokenizer == hub.local


def test_a_tokenizer_id_fetches_no_weights(hub, folder):
    assert load_model(load_model(folder).read_graph(), tokenizer="owner/tiny").tokenizer == hub.local
    assert not list(hub.local.glob("*.safetensors"))


def test_one_form_of_the_weights_and_no_code_is_fetched():
    small = ["config.json", "tokenizer.json"]
    shards = ["model.safetensors.index.json", "model-00001-of-00002.safetensors"]
    ir = ["openvino_model.xml", "openvino_model.bin"]
    noise = ["modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "vocab.json"]
    assert choose_files(small + shards + noise, "model") == small + shards
    assert choose_files(small + shards + ir + noise + ["openvino_tokenizer.bin"], "model") == small + ir
