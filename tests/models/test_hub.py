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
from tests.models.test_adapters import write_adapter
from tests.tiny_gguf import write_gguf


class FakeHub:
    def __init__(self, remote, local):
        self.remote, self.local, self.online, self.asked = remote, local, True, []
        self.breaks_at, self.fault = None, None

    def model_info(self, repo, revision, timeout):
        self.asked.append((repo, revision))
        if not self.online:
            raise ConnectionError("no route")
        siblings = [{"rfilename": path.name} for path in self.remote.iterdir()]
        return huggingface_hub.ModelInfo(id=repo, siblings=siblings)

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
def test_a_download_that_breaks_gives_its_cause_and_is_completed_later(hub, name, fault):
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


@pytest.mark.parametrize(
    "name", ["owner/tiny-GGUF", "owner/tiny-GGUF@v2:q4_k_m", "hf.co/owner/tiny-GGUF:Q4_K_M"]
)
def test_a_gguf_repository_gives_one_file_and_then_needs_no_network(hub, name):
    expected = load_model(write_gguf(hub.remote, hub.remote / "tiny-Q4_K_M.gguf")).fingerprint
    (hub.remote / "model.safetensors").rename(hub.remote / "tiny-Q8_0.gguf")
    assert load_model(name).fingerprint == expected
    assert [path.name for path in hub.local.iterdir()] == ["tiny-Q4_K_M.gguf"]
    hub.online = False
    assert (load_model(name).name, [repo for repo, _ in hub.asked]) == (name, ["owner/tiny-GGUF"])


@pytest.mark.parametrize(("name", "advice"), [("llama3:8b", "Ollama's registry"), ("absent.GGUF", "no file")])
def test_a_name_that_is_no_hub_id_is_told_what_to_give(hub, name, advice):
    with pytest.raises(ModelError, match=f"{advice}.*owner/name:"):
        load_model(name)
    assert not hub.asked


def test_an_adapter_is_fetched_with_the_weights_beside_it(hub):
    fingerprint = load_model(write_adapter(hub.remote, "owner/other")).fingerprint
    assert load_model("owner/tiny").fingerprint == fingerprint


def test_offline_an_adapter_that_another_program_fetched_loads(hub, folder):
    hub.online = False
    fingerprint = load_model(write_adapter(hub.local, folder)).fingerprint
    assert load_model("owner/tuned").fingerprint == fingerprint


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
