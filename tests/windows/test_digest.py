"""Windows converts a model, and computes with it, as Linux does."""

import json
import os

import pytest

from tests.windows.digest import digests


@pytest.mark.windows
@pytest.mark.skipif("LINUX_DIGEST" not in os.environ, reason="`make test-windows` sets LINUX_DIGEST")
def test_smollm_has_the_same_bits_as_on_linux():
    linux = json.loads(os.environ["LINUX_DIGEST"])
    assert digests(f"Z:{linux['folder']}") == linux["digests"]
