"""Types as `json_schema=`. A random model writes whatever the grammar admits, and all of that must decode."""

import dataclasses
import datetime
import decimal
import enum
import gc
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest

import kvactors as kv


class Side(enum.Enum):
    BUY = "buy"
    SELL = "sell.(all)"


@dataclasses.dataclass
class Order:
    side: Side
    format: bool
    due: datetime.date | None


class Flags(TypedDict):
    open: bool
    closed: bool


class Pair(NamedTuple):
    at: datetime.time
    up: bool


class Come(msgspec.Struct, tag=True):
    when: Annotated[datetime.datetime, msgspec.Meta(tz=False)]


class Go(msgspec.Struct, tag=True, array_like=True):
    when: datetime.datetime


class Stay(msgspec.Struct, tag=True, rename="camel"):
    how_long: datetime.timedelta
    until_when: datetime.datetime | None


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9, alias="Lives")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    born: pydantic.NaiveDatetime


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    key: pydantic.UUID4
    rent: decimal.Decimal = pydantic.Field(ge=0, le=99, decimal_places=2)
    path: Path
    rooms: dict[int, bool] = pydantic.Field(min_length=1, max_length=1)


@dataclasses.dataclass
class Basket:
    cat: Cat
    size: Annotated[int, pydantic.Field(ge=3, le=4)]


def few(kind):
    return Annotated[kind, msgspec.Meta(min_length=1, max_length=2)]


@pytest.fixture(scope="module")
def runtime(tiny):
    with kv.start(tiny, devices=["CPU"], kv_budget="64MiB") as rt:
        yield rt


def values(rt, schema, n=8):
    ends = {rt.encode(mark)[0]: 3 for mark in '"]}'}
    with rt.spawn() as chat:
        replies = chat.sample("Hi", n=n, json_schema=schema, temperature=5, seed=1, logit_bias=ends)
    return [reply.value for reply in replies if reply.finish_reason == "eos"]


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        *((kind, kind) for kind in (Order, Side, Pair, Home, Basket, uuid.UUID, decimal.Decimal, bytes)),
        (Flags, dict),
        (Come | Stay | None, Come | Stay | None),
        (Go, Go),
        (Literal["a", 1], str | int),
        (few(set[Side]), set),
        (few(dict[Side, datetime.time]), dict),
        (few(dict[datetime.date, bool]), dict),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_whatever_is_written_is_a_value_of_the_type(runtime, schema, kind):
    found = values(runtime, schema)
    assert len(found) >= 6
    assert all(isinstance(value, kind) for value in found)


def test_fields_are_written_in_the_order_of_their_class(runtime):
    assert list(values(runtime, Flags, n=1)[0]) == ["open", "closed"]


def test_the_items_of_a_list_have_their_type(runtime):
    for kind in (Order, Cat):
        items = [item for value in values(runtime, list[kind]) for item in value]
        assert {type(item) for item in items} == {kind}


def test_a_type_outlives_its_maker_and_is_told_from_its_namesake(runtime):
    def make():
        return dataclasses.make_dataclass("Vote", [("yes", bool)])

    first = make()
    chats = [runtime.spawn(json_schema=kind) for kind in (first, make(), list[bool] | None)]
    gc.collect()
    one, other, _ = (type(chat.generate("Hi").value) for chat in chats)
    assert (one is first, other is first, other.__name__) == (True, False, "Vote")


FLAG = {"type": "boolean"}


@pytest.mark.parametrize(
    ("given", "schema"),
    [
        ({"type": "json_schema", "json_schema": {"name": "f", "strict": True, "schema": FLAG}}, FLAG),
        ({"type": "json_schema", "name": "f", "schema": FLAG}, FLAG),
        ({"name": "f", "schema": FLAG}, FLAG),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "text"}, None),
        ({}, {}),
    ],
)
def test_openais_response_format_is_unwrapped(given, schema):
    assert kv.Options().merge({"json_schema": given}).json_schema == schema


@dataclasses.dataclass
class Unresolved:
    x: "Nowhere"  # noqa: F821


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (Come(datetime.datetime.now()), "not an instance of Come"),
        ('{"type": "object"}', "not an instance of str"),
        ({"type": "json_schema", "json_schema": {"name": "f"}}, "needs `json_schema.schema`"),
        (Unresolved, "Unresolved has no JSON schema.*Nowhere"),
        (complex, "no form for complex"),
        (tuple[Cat, Come], "has no JSON schema.*Come"),
    ],
)
def test_what_has_no_schema_is_refused_by_name(given, words):
    with pytest.raises(kv.InvalidRequest, match=words):
        kv.Generate(json_schema=given)


def test_a_validators_refusal_is_our_error(runtime):
    class Never(pydantic.BaseModel):
        yes: bool

        @pydantic.field_validator("yes")
        @classmethod
        def refuse(cls, value):
            raise ValueError("neither will do")

    with pytest.raises(kv.InvalidRequest, match="neither will do"):
        values(runtime, Never, n=1)


@pytest.mark.processes
def test_pydantic_is_optional():
    code = """
import sys, dataclasses
sys.modules["pydantic"] = None
import kvactors as kv
def tool(x: int): ...
kv.Generate(json_schema=dataclasses.make_dataclass("A", [("x", int)]), tools=[tool])
"""
    subprocess.run([sys.executable, "-c", code], check=True)
