"""A type's JSON schema and its decoder: pydantic's if the type is made with pydantic, else msgspec's."""

import dataclasses
import sys
import typing
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect as info

from kvactors.schemas.queries import Schema


def schema_of(kind: Any) -> Schema:
    """Returns the type's schema. Raises TypeError, or NameError for an annotation that names nothing."""
    if _uses_pydantic(kind):
        from kvactors.schemas import with_pydantic

        return with_pydantic.schema_of(kind)
    schema = msgspec.json.schema(kind, schema_hook=_refuse)
    _complete(info.type_info(kind), schema, dict(schema.get("$defs", {})))
    return schema


def decode(document: str, kind: Any) -> Any:
    """Returns a JSON document as an instance of `kind`. Raises a ValueError or a msgspec.DecodeError."""
    if _uses_pydantic(kind):
        from kvactors.schemas import with_pydantic

        return with_pydantic.decode(document, kind)
    return msgspec.json.decode(document, type=kind)


def is_pydantic(part: Any) -> bool:
    """Whether `part` is a model, a field or a constraint of pydantic's."""
    home = part if isinstance(part, type) else type(part)
    return (
        home.__module__.partition(".")[0] in ("pydantic", "pydantic_core", "annotated_types")
        or hasattr(home, "__pydantic_validator__")
        or hasattr(home, "__get_pydantic_core_schema__")
    )


def _refuse(kind: type) -> Schema:
    raise TypeError(f"JSON has no form for {kind.__name__}.")


def _uses_pydantic(kind: Any) -> bool:
    return "pydantic" in sys.modules and any(map(is_pydantic, _parts(kind, set())))


def _parts(kind: Any, seen: set[int]) -> Iterator[Any]:
    """Yields the type, and all that it is made of: arguments, annotations, fields and their defaults."""
    yield kind
    inner = [*typing.get_args(kind), *filter(None, [typing.get_origin(kind)])]
    if (aliased := getattr(kind, "__value__", getattr(kind, "__supertype__", None))) and id(kind) not in seen:
        seen.add(id(kind))
        inner.append(aliased)
    elif isinstance(kind, type) and id(kind) not in seen:
        seen.add(id(kind))
        if dataclasses.is_dataclass(kind):
            yield from (field.default for field in dataclasses.fields(kind))
        if not issubclass(kind, msgspec.Struct):  # Only msgspec can decode what is in a Struct.
            inner += typing.get_type_hints(kind, include_extras=True).values()
    for each in inner:
        yield from _parts(each, seen)


def _complete(kind: info.Type, schema: Schema, unvisited: dict[str, Schema]) -> None:
    """Adds what msgspec's schema leaves out: the form of times and of keys, and the order of fields."""
    if "$ref" in schema:
        if (definition := unvisited.pop(schema["$ref"].rpartition("/")[2], None)) is None:
            return
        schema = definition
    inside: list[tuple[info.Type, Schema]] = []
    match kind:
        case info.Metadata():
            inside = [(kind.type, schema)]
        case info.DateTimeType() | info.TimeType():
            name = "time" if isinstance(kind, info.TimeType) else "date-time"
            schema.setdefault("format", f"{name}-local" if kind.tz is False else name)
        case info.CollectionType():
            inside = [(kind.item_type, schema.get("items", {}))]
        case info.TupleType():
            inside = list(zip(kind.item_types, schema.get("prefixItems", ()), strict=False))
        case info.DictType():
            inside = [(kind.value_type, schema.get("additionalProperties", {}))]
            if isinstance(kind.key_type, info.IntType):
                schema["propertyNames"] = {"type": "integer"}
            elif not isinstance(kind.key_type, info.StrType | info.AnyType):
                schema.setdefault("propertyNames", _key_schema(kind.key_type))
        case info.UnionType():
            inside = list(_members(kind, schema))
        case info.StructType() | info.DataclassType() | info.TypedDictType() | info.NamedTupleType():
            # Counted from the end, as a Struct that is written as an array begins with its tag.
            by_place = zip(reversed(kind.fields), reversed(schema.get("prefixItems", ())), strict=False)
            named = schema.get("properties", {})
            inside = [(field.type, each) for field, each in by_place]
            inside += [(field.type, named[field.encode_name]) for field in kind.fields if named]
            if isinstance(kind, info.DataclassType | info.TypedDictType):
                # A model writes them in this order, which matters if `reasons` stands before `answer`.
                declared = typing.get_type_hints(typing.get_origin(kind.cls) or kind.cls)
                schema["properties"] = {name: named[name] for name in declared if name in named}
    for each, its_schema in inside:
        if isinstance(its_schema, dict):
            _complete(each, its_schema, unvisited)


def _key_schema(kind: info.Type) -> Schema:
    if isinstance(kind, info.LiteralType):
        return {"enum": list(kind.values)}
    formats = {info.DateType: "date", info.DateTimeType: "date-time", info.UUIDType: "uuid"}
    return {"format": formats.get(type(kind), "")}


def _members(union: info.UnionType, schema: Schema) -> Iterator[tuple[info.Type, Schema]]:
    """Pairs a union's types with their schemas. msgspec puts several Structs last, in their own `anyOf`."""
    options = [each for option in schema.get("anyOf", ()) for each in option.get("anyOf", [option])]
    structs = [kind for kind in union.types if _is_struct(kind)]
    others = [kind for kind in union.types if not _is_struct(kind) and not isinstance(kind, info.NoneType)]
    rest = (option for option in options if option != {"type": "null"})
    return zip([*others, *structs], rest, strict=False)


def _is_struct(kind: info.Type) -> bool:
    kind = kind.type if isinstance(kind, info.Metadata) else kind
    return isinstance(kind, info.StructType) and not kind.array_like
