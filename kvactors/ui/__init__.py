"""Jupyter widgets. A conversation shows as a `ChatView`, and a runtime as a `Dashboard`."""

import weakref
from typing import Any

from IPython.core.getipython import get_ipython

from kvactors.ui.chat import ChatView
from kvactors.ui.dashboard import Dashboard

__all__ = ["ChatView", "Dashboard", "mimebundle"]

_VIEWS = {view.__name__: view for view in (ChatView, Dashboard)}
_shown: weakref.WeakValueDictionary[Any, ChatView | Dashboard] = weakref.WeakValueDictionary()


def mimebundle(handle: Any, view_name: str, **arguments: Any) -> Any:
    """How `handle` shows as a cell's value: one widget however often it is displayed, or text."""
    if getattr(get_ipython(), "kernel", None) is None:
        return {"text/plain": repr(handle)}
    view = _shown.get(handle)
    if view is None or view.comm is None:
        view = _shown[handle] = _VIEWS[view_name](handle)
    elif isinstance(view, ChatView):
        view.chat = handle  # It may have been left on another branch.
    return view._repr_mimebundle_(**arguments)
