"""A tool's definition from a function: its signature, annotations, defaults and docstring."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from kvactors.errors import InvalidRequest
from kvactors.schemas import derive, enforce
from kvactors.schemas.queries import Schema

_MAX_INLINED = 256
"""The most references to inline. A type that is used twice at each level would otherwise explode."""


def describe(tool: Callable[..., Any]) -> dict[str, Any]:
    """Returns a tool's name, description and parameters. A record class stands for its fields."""
    import docstring_parser

    function: Any = tool
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if not hasattr(function, "__name__"):
        function = function.__call__ if function.__call__.__doc__ or not function.__doc__ else function
    doc = docstring_parser.parse(_docstring(function))
    try:
        record = tool if _is_record(tool) else _arguments(tool, function)
        parameters = _inlined(derive.schema_of(record))
    except (TypeError, NameError, ValueError, SyntaxError, RecursionError) as error:
        raise InvalidRequest(f"The parameters of the tool {name!r} have no JSON schema: {error}") from None
    properties = parameters.setdefault("properties", {})
    for argument, text in [*_remarks(record), *((each.arg_name, each.description) for each in doc.params)]:
        if argument in properties and text:
            properties[argument]["description"] = " ".join(text.split())
    kept = {key: parameters[key] for key in ("properties", "required", "$defs") if key in parameters}
    return {
        "name": name,
        "description": (doc.description or "").strip(),
        "parameters": {"type": "object"} | kept,
    }


def _docstring(function: Any) -> str:
    """A class inherits no docstring here, and the signature that `dataclass` makes up does not count."""
    if not isinstance(function, type):
        return inspect.getdoc(function) or ""
    text = vars(function).get("__doc__") or ""
    return "" if text.startswith(f"{function.__name__}(") else inspect.cleandoc(text)


def _remarks(record: Any) -> Iterator[tuple[str, str]]:
    """Yields the name and remark of each argument that is annotated as in `Annotated[int, "How many."]`."""
    for name, kind in getattr(record, "__annotations__", {}).items():
        yield from ((name, each) for each in getattr(kind, "__metadata__", ()) if isinstance(each, str))


def _is_record(tool: Any) -> bool:
    return isinstance(tool, type) and (
        dataclasses.is_dataclass(tool)
        or issubclass(tool, msgspec.Struct)
        or hasattr(tool, "__required_keys__")
        or derive.is_pydantic(tool)
    )


def _arguments(tool: Callable[..., Any], function: Any) -> type:
    """Returns a dataclass with a field for each argument that a call can name."""
    bound = tool.keywords if isinstance(tool, functools.partial) else {}
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(inspect.unwrap(function), "__globals__", vars(module) if module else {})
    fields = []
    for name, each in inspect.signature(tool).parameters.items():
        if each.kind is each.POSITIONAL_ONLY and each.default is each.empty:
            raise TypeError(f"{name!r} is positional only, and a model names its arguments.")
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) and name not in bound:
            fields.append((name, _annotation(each, names), _field(each.default)))
    return dataclasses.make_dataclass("Arguments", fields, kw_only=True, init=True, repr=False, eq=False)


def _annotation(parameter: inspect.Parameter, names: dict[str, Any]) -> Any:
    """Resolves one annotation alone, as the return type may be imported only for a type checker."""
    if parameter.annotation is parameter.empty:
        return kind if (kind := type(parameter.default)) in (str, int, float, bool) else Any
    holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
    return typing.get_type_hints(holder, names, {}, include_extras=True)["it"]


def _field(default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return dataclasses.field()
    if derive.is_pydantic(default) and hasattr(default, "is_required"):  # `Field(...)`
        return default
    if default.__class__.__hash__ is not None:
        with contextlib.suppress(TypeError):
            msgspec.to_builtins(default)
            return dataclasses.field(default=default)
    return dataclasses.field(default_factory=lambda: default)  # Optional, with no default shown.


def _inlined(schema: Schema) -> Schema:
    """Inlines definitions and gives each enum a type, as templates follow no references and read `type`."""
    enforce.restate(schema, readable=enforce.FORMATS)
    definitions = schema.pop("$defs", {})
    left, kept = _MAX_INLINED, False

    def inline(part: Schema, within: tuple[str, ...]) -> None:
        nonlocal left, kept
        for each in [each for each in enforce.subschemas(part) if "$ref" in each]:
            name = each["$ref"].rpartition("/")[2]
            if name in within or left == 0:
                kept = True
                continue
            left -= 1
            definition = msgspec.to_builtins(definitions[name])  # A copy
            inline(definition, (*within, name))
            del each["$ref"]
            each |= definition | each

    inline(schema, ())
    if kept:
        schema["$defs"] = definitions
    kinds = {str: "string", int: "integer", bool: "boolean"}
    for part in enforce.subschemas(schema):
        part.pop("title", None)
        part.pop("discriminator", None)
        if len(found := {type(value) for value in part.get("enum", ())}) == 1 and found <= kinds.keys():
            part.setdefault("type", kinds[found.pop()])
        if "type" in part:  # `type` goes first, as in the schemas that models were trained on.
            rest = dict(part)
            part.clear()
            part |= {"type": rest["type"]} | rest
    return schema
