"""The former home of the library's loader."""

from kvactors.backends.native.library import Unavailable, library

__all__ = ["Unavailable", "library"]
