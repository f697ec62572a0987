"""Getting the GIL back soon after an inference, while the caller's own Python code is busy."""

import sys

SWITCH_MICROSECONDS = 500
"""A thread waits this long before it asks for the GIL. Python's own 5 ms is as long as two small steps."""


class QuickSwitching:
    """Shortens Python's switch interval for one step. An interval that the program sets is left as it is."""

    def __enter__(self) -> None:
        self._usual = _interval()
        if self._usual > SWITCH_MICROSECONDS:
            _set_interval(SWITCH_MICROSECONDS)

    def __exit__(self, *_: object) -> None:
        if self._usual > SWITCH_MICROSECONDS == _interval():
            _set_interval(self._usual)


def _interval() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_interval(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.5) / 1e6)  # Python rounds it down.
