"""Jupyter widgets: `ChatView` for a conversation, `Dashboard` for a runtime and `GroupView` for a group."""

import weakref
from typing import Any

from kvactors.api.notebook import kernel_shell
from kvactors.ui.chat import ChatView
from kvactors.ui.dashboard import Dashboard
from kvactors.ui.group import GroupView
from kvactors.ui.live import LiveWidget

__all__ = ["ChatView", "Dashboard", "GroupView", "mimebundle"]

_VIEWS = {view.__name__: view for view in (ChatView, Dashboard, GroupView)}
# Both sides are weak: a Dashboard does not hold the handle that it was made from, and neither may this.
_shown: weakref.WeakKeyDictionary[Any, weakref.ref[LiveWidget]] = weakref.WeakKeyDictionary()


def mimebundle(handle: Any, view_name: str, **arguments: Any) -> Any:
    """Returns how `handle` shows as a cell's value: one widget however often it is displayed, or text."""
    if kernel_shell() is None:
        return {"text/plain": repr(handle)}
    view = _shown[handle]() if handle in _shown else None
    if view is None or view.comm is None:
        _shown[handle] = weakref.ref(view := _VIEWS[view_name](handle))
    elif isinstance(view, ChatView):
        view.chat = handle  # The view may have been left on another branch.
    return view._repr_mimebundle_(**arguments)
