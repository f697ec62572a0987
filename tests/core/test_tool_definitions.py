"""What `tools=` and `tool_choice=` take."""

import dataclasses
import datetime
import enum
import functools
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import pydantic
import pytest

import kvactors as kv

if TYPE_CHECKING:
    from decimal import Decimal


class Unit(enum.Enum):
    KG = "kg"
    TON = "ton"


@dataclasses.dataclass
class Place:
    """Somewhere."""

    title: str
    near: "list[Place]"


def price(good: "str", unit: Unit = Unit.KG, *args, day: datetime.date | None = None, **more) -> "Decimal":
    """The price of a good.

    In florins.

    Args:
        good: What to
            look up.
        unit (Unit): The unit.

    Returns:
        The price.
    """


def defined(tool):
    (each,) = kv.Options().merge({"tools": [tool]}).tools
    assert each["type"] == "function"
    return each["function"]


def test_a_function_gives_its_signature_and_docstring():
    day = {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}], "default": None}
    assert defined(price) == {
        "name": "price",
        "description": "The price of a good.\n\nIn florins.",
        "parameters": {
            "type": "object",
            "properties": {
                "good": {"type": "string", "description": "What to look up."},
                "unit": {
                    "type": "string",
                    "enum": ["kg", "ton"],
                    "default": "kg",
                    "description": "The unit.",
                },
                "day": day,
            },
            "required": ["good"],
        },
    }


@pytest.mark.parametrize(
    "doc", ["Add.\n\n:param x: A term.", "Add.\n\nParameters\n----------\nx : int\n    A term."]
)
def test_sphinxs_and_numpys_docstrings_are_read(doc):
    def add(x: int): ...

    add.__doc__ = doc
    found = defined(add)
    assert (found["description"], found["parameters"]["properties"]["x"]["description"]) == (
        "Add.",
        "A term.",
    )


def test_arguments_keep_their_order_and_odd_defaults_are_optional():
    def find(z=object(), tags: list[str] = [], *, schema: Literal[1, 2], self): ...  # noqa: B006, B008

    parameters = defined(find)["parameters"]
    assert (list(parameters["properties"]), parameters["required"]) == (
        ["z", "tags", "schema", "self"],
        ["schema", "self"],
    )


def test_annotations_give_limits_and_descriptions():
    def ours(n: Annotated[int, msgspec.Meta(ge=1, description="How many.")]): ...
    def annotated(n: Annotated[int, pydantic.Field(ge=1, description="How many.")]): ...
    def by_default(n: int = pydantic.Field(ge=1, description="How many.")): ...

    for parameters in (defined(each)["parameters"] for each in (ours, annotated, by_default)):
        assert parameters["properties"] == {
            "n": {"type": "integer", "minimum": 1, "description": "How many."}
        }
        assert parameters["required"] == ["n"]


def test_a_remark_describes_an_argument_and_a_default_gives_its_type():
    def find(good: Annotated[str, "What."], limit=3): ...

    assert defined(find)["parameters"]["properties"] == {
        "good": {"type": "string", "description": "What."},
        "limit": {"type": "integer", "default": 3},
    }


def test_a_recursive_type_keeps_its_definition():
    def visit(place: Place): ...

    parameters = defined(visit)["parameters"]
    place = parameters["properties"]["place"]["properties"]
    assert (place["title"], place["near"]["items"]) == ({"type": "string"}, {"$ref": "#/$defs/Place"})
    assert "Place" in parameters["$defs"]


class Market:
    """A market."""

    async def quote(self, good: str):
        """A quote."""

    def __call__(self, good: str): ...


class Search(pydantic.BaseModel):
    """Look it up."""

    good: str


@pytest.mark.parametrize(
    ("tool", "name", "description"),
    [
        (Market().quote, "quote", "A quote."),
        (Market(), "Market", "A market."),
        (functools.cache(Market().quote), "quote", "A quote."),
        (functools.partial(price, unit=Unit.KG, day=None), "price", "The price of a good.\n\nIn florins."),
        (Search, "Search", "Look it up."),
        (dataclasses.make_dataclass("Ask", [("good", str)]), "Ask", ""),
    ],
)
def test_any_callable_will_do(tool, name, description):
    parameters = {"type": "object", "properties": {"good": {"type": "string"}}, "required": ["good"]}
    found = defined(tool)
    found["parameters"]["properties"]["good"].pop("description", None)
    assert found == {"name": name, "description": description, "parameters": parameters}


BARE = {"name": "f", "description": "F.", "parameters": {"properties": {"x": {}}, "type": "object"}}


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": BARE},
        {"type": "function", "strict": None} | BARE,
        BARE,
        {"name": "f", "description": "F.", "input_schema": BARE["parameters"]},
        pydantic.create_model("Sdk", type=(str, "function"), function=(dict, BARE))(),
    ],
)
def test_a_dict_is_kept_as_it_was_written(tool):
    assert msgspec.json.encode(defined(tool)) == msgspec.json.encode(BARE)


def test_a_message_with_functions_round_trips():
    message = kv.Generate("Hi", tools=(tool for tool in [price]), tool_choice=price, logit_bias={4: 1.0})
    assert msgspec.json.decode(msgspec.json.encode(message), type=kv.Message) == message
    assert (message.tool_choice, kv.Generate(tools=[]).tools) == ("price", None)


@pytest.mark.parametrize("choice", [{"function": {"name": "f"}}, {"name": "f"}])
def test_tool_choice_takes_openais_dicts(choice):
    assert kv.Options().merge({"tool_choice": {"type": "function"} | choice}).tool_choice == "f"


def positional(x, /): ...
def opaque(x: complex): ...
def unresolved(x: "Decimal"): ...


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": price}, "a list of functions or dicts"),
        ({"tools": BARE}, "a list of functions or dicts"),
        ({"tools": ["price"]}, "Tool 0 must be a function or a dict"),
        ({"tools": [price, lambda: 0]}, "Tool 1 needs a name.*<lambda>"),
        ({"tools": [price, price]}, "Two tools"),
        ({"tools": [BARE | {"parameters": {"type": "string"}}]}, "schema of an object"),
        ({"tools": [BARE | {"parameters": []}]}, "schema of an object"),
        ({"tools": [{"name": "f", "params": {}}]}, "belongs under 'parameters'"),
        ({"tools": [positional]}, "'positional'.*positional only"),
        ({"tools": [opaque]}, "'opaque' have no JSON schema.*complex"),
        ({"tools": [unresolved]}, "'unresolved'.*Decimal"),
        ({"tools": ({"name": f"t{n}"} for n in range(10**9))}, "1,024 tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice takes"),
        ({"tool_choice": {"type": "function", "name": "none"}}, "cannot be chosen"),
    ],
)
def test_a_bad_tool_is_refused_with_its_cause(options, words):
    with pytest.raises(kv.InvalidRequest, match=words):
        kv.Options().merge(options)
