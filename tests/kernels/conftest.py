import os

import pytest

from kvactors.backends.native.build import Unavailable, library


@pytest.fixture(scope="package", autouse=True)
def kernels():
    """A machine may lack a compiler, but CI must not fall back unnoticed."""
    try:
        library()
    except Unavailable as reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The kernels are unavailable: {reason}.")
