import pytest

from kvactors.backends.native import convert
from kvactors.backends.native.widen import widen
from tests.models.variants import VARIANTS
from tests.tiny import write_tiny_model
from tests.tiny_families import FAMILIES, write_family
from tests.tiny_hybrids import HYBRIDS, write_hybrid

NAMES = [*VARIANTS, *HYBRIDS, *FAMILIES]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A tiny model is mostly widened to f16. Here it stays as narrow as a trained one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVACTORS_CACHE", str(tmp_path_factory.mktemp("narrow")))
        patch.setattr(convert, "widen", lambda *_: False)
        yield


@pytest.fixture
def widening(tmp_path, monkeypatch):
    """Conversion as users get it, into a cache of the test's own."""
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path / "widened"))
    monkeypatch.setattr(convert, "widen", widen)


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """Writes the tiny model of one of NAMES, once."""
    root = tmp_path_factory.mktemp("families")

    def folder(name):
        if (root / name).exists():
            return root / name
        if name in VARIANTS:
            return write_tiny_model(root / name, **VARIANTS[name])
        if name in HYBRIDS:
            return write_hybrid(root / name, HYBRIDS[name])
        return write_family(root / name, FAMILIES[name])

    return folder
