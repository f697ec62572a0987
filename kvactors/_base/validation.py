"""Checking what callers hand in. msgspec constructors check nothing, so the public handles do."""

import contextlib
import difflib
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec

from kvactors.errors import InvalidRequest

T = TypeVar("T")
MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 64, 2**20, 2**28
MAX_INT = 2**63 - 1
_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


class Takes(NamedTuple):
    """Marks a field of `Options` or `Settings` that accepts more than the type that it is kept as."""

    annotation: str | None = None
    """The type that the field accepts, as source for scripts/keywords.py."""
    convert: Callable[[Any], Any] | None = None
    """A function that runs before the field is checked, perhaps more than once."""

    @classmethod
    def of(cls, kind: Any) -> "Takes":
        return next((each for each in getattr(kind, "__metadata__", ()) if isinstance(each, cls)), cls())


def converters(struct: type) -> dict[str, Callable[[Any], Any]]:
    kinds = get_type_hints(struct, include_extras=True)
    return {name: convert for name, kind in kinds.items() if (convert := Takes.of(kind).convert)}


def checked(
    value: Any, kind: type[T], what: str, adapt: Callable[[Any], Any] | None = None, *, prose: bool = False
) -> T:
    """Returns a private copy of `value` as a `kind`, or raises an InvalidRequest that names the wrong part.

    `adapt` gives a stand-in for any part that is not plain data. With it, or with `prose`, half an emoji
    becomes U+FFFD. Otherwise that is refused, as it would silently change a name or a path.
    """
    try:
        return msgspec.convert(_Copier(adapt, prose or adapt is not None).copy(value, 0), kind)
    except (msgspec.ValidationError, TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"Invalid {what}: {str(error).replace('`$.', '`'):.500}") from None


def checked_name(name: Any) -> str:
    """Returns a name of any script or emoji. Refuses what steers a terminal or reorders nearby text."""
    text = checked(name, str, "name")
    if (
        not 0 < len(text) <= 200
        or not _BIDI_CONTROLS.isdisjoint(text)
        or any(unicodedata.category(character) in ("Cc", "Zl", "Zp") for character in text)
    ):
        raise InvalidRequest(f"A name is 1 to 200 printable characters, not {text[:80]!r}.")
    return text


def checked_path(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or len(text) > 2**15:
        raise InvalidRequest("Invalid path: expected a str or a Path of at most 32,768 characters.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for a user that it cannot find.)


def checked_meta(meta: Any) -> dict[str, Any]:
    """Returns a private copy of `meta`, which must come back from JSON unchanged. None gives {}."""
    copy = checked({} if meta is None else meta, dict[str, Any], "meta")
    with contextlib.suppress(TypeError):
        if msgspec.json.decode(msgspec.json.encode(copy)) == copy:
            return copy
    raise InvalidRequest("meta must be JSON data: its keys are text, and its numbers finite.")


def refuse_unknown(names: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name)[:80], known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
            raise InvalidRequest(f"Unknown {what} {name!r:.80}. {hint}")


class _Copier:
    """Copies a value into the built-in types that a snapshot can hold, and stops at the limits of size.

    A part that is referred to many times counts each time, as it would in a prompt or a file.
    """

    def __init__(self, adapt: Callable[[Any], Any] | None, prose: bool) -> None:
        self._adapt, self._prose = adapt, prose
        self._values = self._characters = 0

    def copy(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, str):
            return self._text(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, float):
            return float(value)
        if isinstance(value, int):
            if -(2**63) <= value < 2**64:
                return int(value)
            if self._adapt is None:
                raise ValueError("it has a number that does not fit in 64 bits")
        if isinstance(value, msgspec.Struct):
            if hasattr(value, "to_message"):  # A Reply stands for its text. Its timings must reach no prompt.
                return self._text(str(value))
            value = {k: v for k, v in msgspec.structs.asdict(value).items() if v is not msgspec.UNSET}
        if isinstance(value, Mapping):
            self._count(2 * len(value))
            return {self.copy(key, depth + 1): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            self._count(len(value))
            # Token ids are by far the commonest items, so they skip the call.
            return [x if type(x) is int and 0 <= x < 2**30 else self.copy(x, depth + 1) for x in value]
        if isinstance(value, os.PathLike):
            # A message's own path may have bytes that are not UTF-8, as it is never stored.
            return os.fspath(value) if depth < 2 else self.copy(os.fspath(value), depth)
        if hasattr(value, "tolist"):  # Arrays, tensors and their scalars
            size = getattr(value, "size", 0)
            if isinstance(size, int) and size > MAX_VALUES:
                self._count(size)
            return self.copy(value.tolist(), depth + 1)
        if self._adapt is None:
            raise TypeError(f"a {type(value).__name__} is not plain data")
        return self.copy(self._adapt(value), depth + 1)

    def _text(self, value: str) -> str:
        self._characters += len(value)
        if self._characters > MAX_CHARACTERS:
            raise ValueError(f"it has more than the limit of {MAX_CHARACTERS:,} characters")
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:  # A lone surrogate, which no tokenizer or file can hold
                if not self._prose:
                    raise
                return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return str.__str__(value)  # A plain str, also from a subclass such as NumPy's.

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")
