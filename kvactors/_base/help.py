"""Makes `help()` list the keywords behind `**options: Unpack[...]`, as it does not follow annotations."""

import inspect
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def lists_keywords(target: T) -> T:
    """Adds a TypedDict's docstring to that of a function, or of a class's methods, that unpack it."""
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if inspect.isfunction(function) and function.__doc__:
            for annotation in function.__annotations__.values():
                if getattr(annotation, "__origin__", None) is typing.Unpack:
                    texts = [function.__doc__, *_docstrings(typing.get_args(annotation)[0])]
                    function.__doc__ = "\n\n".join(map(inspect.cleandoc, texts))
    return target


def _docstrings(keywords: Any) -> Iterator[str]:
    """Yields the docstrings of a TypedDict's bases, then its own."""
    kind = typing.get_origin(keywords) or keywords
    if typing.is_typeddict(kind):
        for base in getattr(kind, "__orig_bases__", ()):
            yield from _docstrings(base)
        yield kind.__doc__
