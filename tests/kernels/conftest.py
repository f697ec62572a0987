import pytest

from tests.models.variants import VARIANTS
from tests.tiny import write_tiny_model
from tests.tiny_families import FAMILIES, write_family
from tests.tiny_hybrids import HYBRIDS, write_hybrid

NAMES = [*VARIANTS, *HYBRIDS, *FAMILIES]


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
