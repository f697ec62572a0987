"""Checking what callers hand in. msgspec constructors check nothing, so the edge does."""

import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from kvactors.errors import InvalidRequest

T = TypeVar("T")
MAX_DEPTH = 64


def checked(value: Any, kind: type[T], what: str) -> T:
    """A private copy of `value` as a `kind`, or an InvalidRequest that names the wrong part."""
    try:
        return msgspec.convert(_plain(value, 0), kind)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise InvalidRequest(f"Invalid {what}: {str(error).replace('`$.', '`')}") from None


def refuse_unknown(names: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
            raise InvalidRequest(f"Unknown {what} {name!r}. {hint}")


def _plain(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, str):
        value.encode()  # Refuses lone surrogates, which no tokenizer or file can hold.
        return value
    if isinstance(value, msgspec.Struct):
        value = {k: v for k, v in msgspec.structs.asdict(value).items() if v is not msgspec.UNSET}
    if isinstance(value, Mapping):
        return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [item if type(item) is int else _plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        return value.tolist()
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"a {type(value).__name__} is not plain data")
