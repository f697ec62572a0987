"""Frees the runtime that a cell made before it was run again, or says what still holds it.

Jupyter keeps every widget until it is closed, also once its output is gone, and a widget holds its runtime.
"""

import gc
import warnings
import weakref
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from kvactors.actors.context import RuntimeContext
from kvactors.api.conversation import ConversationBase
from kvactors.api.runtime import RuntimeBase
from kvactors.ui.live import LiveWidget

_STILL_HELD = (
    "Earlier runs of this cell have left {} runtime{} open and in memory. A runtime is freed once nothing "
    "refers to it: `%reset -f out` clears the output history, which keeps each cell's last value, `del` "
    "drops a variable, and `view.close()` a view. Or call `rt.close()` before you start another."
)


class _Shown(NamedTuple):
    cell: str
    run: int
    view: weakref.ref[LiveWidget]
    lease: weakref.ref[object]
    """Gone once nothing keeps the runtime open."""
    ctx: weakref.ref[RuntimeContext]


_shown: list[_Shown] = []


def note(view: LiveWidget, handle: ConversationBase | RuntimeBase) -> None:
    """Records that the running cell made `view`, and closes those that it made before, of other runtimes.

    A runtime that a variable still names is taken to be in use, and is left alone.
    """
    shell: Any = get_ipython()
    if getattr(shell, "kernel", None) is None:
        return
    request = shell.get_parent()
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    if not cell:
        return
    run, ctx = shell.execution_count, handle._ctx if isinstance(handle, RuntimeBase) else handle._actor.ctx
    named = [v for name, v in list(shell.user_ns.items()) if isinstance(v, RuntimeBase) and name[:1] != "_"]
    in_use = [handle._lease, *(runtime._lease for runtime in named)]
    _shown[:] = [each for each in _shown if _is_open(each)]
    replaced = [
        each for each in _shown if each.cell == cell and each.run != run and each.lease() not in in_use
    ]
    _shown.append(_Shown(cell, run, weakref.ref(view), weakref.ref(handle._lease), weakref.ref(ctx)))
    if not replaced:
        return
    for each in replaced:
        _close(each.view())
    gc.collect()
    if held := len({id(each.lease()) for each in replaced if _is_open(each)}):
        warnings.warn(_STILL_HELD.format(held, "s" * (held > 1)), stacklevel=1)


def _close(view: LiveWidget | None) -> None:
    if view is not None:
        view.close()


def _is_open(shown: _Shown) -> bool:
    return shown.lease() is not None and (ctx := shown.ctx()) is not None and not ctx.registry.closed
