"""Hub ids, with the client's calls replaced by a folder."""

import shutil
import subprocess
import sys

import huggingface_hub
import pytest

from kvactors.errors import ModelError
from kvactors.models import load_model
from kvactors.models.hub import choose_files
from tests.models.edits import shard


class FakeHub:
    def __init__(self, remote, local):
        self.remote, self.local, self.online, self.asked = remote, local, True, []
        self.card, self.breaks_at, self.fault = None, None, None

    def model_info(self, repo, revision, timeout):
        self.asked.append((repo, revision))
        if not self.online:
            raise ConnectionError("no route")
        siblings = [{"rfilename": path.name} for path in self.remote.iterdir()]
        return huggingface_hub.ModelInfo(id=repo, siblings=siblings, cardData=self.card)

    def snapshot_download(self, repo, revision, allow_patterns):
        self.local.mkdir(exist_ok=True)
        for name in set(allow_patterns) - {self.breaks_at}:
            shutil.copy2(self.remote / name, self.local)
        if self.fault:
            raise self.fault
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
        "sys.modules['kvactors.models.stock_graph.builder'] = None;"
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


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "tokenizer_config.json"])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), ConnectionError("reset"), None])
def test_a_download_that_breaks_gives_its_cause_and_resumes(hub, name, fault):
    shard(hub.remote)
    hub.breaks_at, hub.fault = name, fault
    with pytest.raises(
        ModelError, match=f"download of owner/tiny failed.*{fault.args[-1] if fault else name}"
    ):
        load_model("owner/tiny")
    hub.online = False
    with pytest.raises(ModelError, match="no route"):
        load_model("owner/tiny")
    hub.online, hub.breaks_at, hub.fault = True, None, None
    assert load_model("owner/tiny").tokenizer == hub.local


def test_offline_another_programs_broken_download_gives_the_cause(hub):
    shard(hub.remote)
    hub.online = False
    shutil.copytree(hub.remote, hub.local, ignore=shutil.ignore_patterns("model-00002*"))
    with pytest.raises(ModelError, match="no route"):
        load_model("owner/tiny")


@pytest.mark.parametrize("base", ["owner/tiny", ["owner/tiny"]])
def test_a_gguf_repository_names_its_original(hub, base):
    (hub.remote / "model.safetensors").rename(hub.remote / "tiny-Q4_K_M.gguf")
    hub.card = {"base_model": base}
    with pytest.raises(ModelError, match=r"does not read GGUF.*here 'owner/tiny'"):
        load_model("other/tiny-GGUF")
    assert not hub.local.exists()


@pytest.mark.parametrize(
    "name", ["llama3:8b", "hf.co/owner/tiny-GGUF:Q4_K_M", "absent.GGUF", "m/a.gguf", "m", "m/sha256-12"]
)
def test_ollamas_and_llama_cpps_models_are_told_what_to_give(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    for file in "a.gguf", "sha256-12":
        (tmp_path / "m" / file).write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(ModelError, match=r"does not read GGUF\. Give the hub id"):
        load_model(name)
    assert not hub.asked


def test_a_gguf_file_beside_safetensors_is_passed_over(folder):
    (folder / "tiny.gguf").write_bytes(b"GGUF")
    assert load_model(folder).built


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
