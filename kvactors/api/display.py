"""Lets a handle show as a widget when it is a notebook cell's last value."""

import importlib
from typing import Any, ClassVar


class Displayable:
    _view: ClassVar[str]
    """The name of its widget in kvactors.ui, which is imported only if a notebook asks."""

    def _repr_mimebundle_(self, **arguments: Any) -> Any:
        return importlib.import_module("kvactors.ui").mimebundle(self, self._view, **arguments)
