"""Writes the typed keywords from `Options` and `Settings`. Run it after changing either.

`Unpack` takes only a TypedDict that is spelled out in source, and no type checker can derive one from a
class. tests/core/test_keywords.py fails while what is written is out of date.
"""

import ast
import inspect
import itertools
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvactors._base.validation import Takes
from kvactors.options import Options
from kvactors.settings import Settings

PACKAGE = Path(__file__).parents[1] / "kvactors"

OPTIONS = '''"""Generated from `kvactors.options.Options` by scripts/keywords.py. Do not edit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Generic, Literal, TypedDict

from msgspec import UNSET, Struct, UnsetType
from typing_extensions import TypeForm, TypeVar

Value = TypeVar("Value", default=Any)
"""The type of `Reply.value`."""
Tool = Callable[..., object] | Mapping[str, Any]


class OptionKeywords(TypedDict, Generic[Value], total=False):
    """Options, whose defaults the model's generation config may change:

{described}
    """

{keywords}


class OptionFields(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
{fields}
'''

SETTINGS = '''"""Generated from `kvactors.settings.Settings` by scripts/keywords.py. Do not edit."""

from collections.abc import Callable, Collection, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from kvactors.events import Event, Trace
from kvactors.settings import Device


class SettingKeywords(TypedDict, total=False):
    """Settings, where a size is bytes as an int, or text such as "2GiB":

{described}
    """

{keywords}
'''


class Field(NamedTuple):
    name: str
    kind: Any
    takes: str | None
    default: Any
    doc: str


def fields(struct: type[msgspec.Struct]) -> Iterator[Field]:
    body = typing.cast(ast.ClassDef, ast.parse(inspect.getsource(struct)).body[0]).body
    docs = {
        ast.unparse(field.target): ast.literal_eval(doc.value)
        for field, doc in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }
    for name, kind in typing.get_type_hints(struct, include_extras=True).items():
        if name not in docs:
            raise SystemExit(f"{struct.__name__}.{name} needs a docstring, for help() to show.")
        yield Field(name, kind, Takes.of(kind).annotation, getattr(struct(), name), docs[name])


def spelled(kind: Any, containers: dict[type, str]) -> str:
    """As source, without its constraints."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return spelled(arguments[0], containers)
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(json.dumps, arguments))}]"
    inner = [spelled(argument, containers) for argument in arguments]
    if origin in (typing.Union, types.UnionType):
        return " | ".join(inner)
    name = "None" if kind is types.NoneType else containers.get(origin, kind.__name__)
    return f"{name}[{', '.join(inner)}]" if inner else name


def described(field: Field) -> str:
    default = json.dumps(field.default) if isinstance(field.default, str) else repr(field.default)
    spelling = f"{field.name}={default}".replace("frozenset()", "()")
    return f"{spelling:<28}  {field.doc}"


def keyword(field: Field) -> str:
    return f"{field.name}: {field.takes or spelled(field.kind, {list: 'Sequence', dict: 'Mapping'})}"


def message_field(field: Field) -> str:
    """A message must decode from JSON, so a field that also takes functions or types cannot say so."""
    kind = "Any" if field.takes else f"{spelled(field.kind, {})} | UnsetType"
    return f"{field.name}: {kind.replace('None | UnsetType', 'UnsetType | None')} = UNSET"


def sources() -> dict[Path, str]:
    def written(template: str, struct: type[msgspec.Struct]) -> str:
        parts = {"described": described, "keywords": keyword, "fields": message_field}
        found = list(fields(struct))
        return template.format(
            **{key: "\n".join(f"    {line(f)}" for f in found) for key, line in parts.items()}
        )

    return {
        PACKAGE / "_base" / "option_keywords.py": written(OPTIONS, Options),
        PACKAGE / "api" / "setting_keywords.py": written(SETTINGS, Settings),
    }


if __name__ == "__main__":
    for path, source in sources().items():
        path.write_text(source, "utf-8", newline="\n")
