"""The names that the released manual shows are still offered. `released_api.json` describes each.

Names, optional parameters, flags and fields with defaults may be added. Nothing may go or change.
"""

import importlib
import inspect
import json
import operator
import typing
from pathlib import Path

import msgspec
import pytest
import typer

import kvactors as kv
from kvactors.cli import app
from kvactors.settings import Settings

HANDLES = {
    *("Runtime", "Cluster", "Conversation", "Turn", "Pending", "KVCacheEventManager"),
    *("BlockingRuntime", "BlockingConversation", "BlockingTurn"),
}
"""Users are handed these and never construct them."""
RELEASED = Path(__file__).with_name("released_api.json")


def find(name):
    module, path = name.split(":")
    return operator.attrgetter(path)(importlib.import_module(module))


def parameters(function):
    """Each as `kind name` or `kind name=default`. A default that is no plain value shows as `...`."""

    def show(p):
        plain = isinstance(p.default, int | float | str | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        return f"{p.kind.name.lower()} {p.name}{default}"

    return [show(p) for p in inspect.signature(function).parameters.values() if p.name != "self"]


def describe_function(function):
    return {"parameters": parameters(function), "async": inspect.iscoroutinefunction(function)}


def describe_class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvactors")]
    protocols = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__await__", "__len__")
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in protocols}
    found = {"members": {name: describe_value(getattr(kind, name)) for name in sorted(names)}}
    if issubclass(kind, BaseException):
        return found | {"bases": [base.__name__ for base in kind.__mro__]}
    if typing.is_typeddict(kind):
        return found | {"keys": list(kind.__annotations__)}
    if issubclass(kind, msgspec.Struct):
        found["tag"] = [kind.__struct_config__.tag_field, kind.__struct_config__.tag]
        found["encoded"] = list(kind.__struct_encode_fields__)
    return found if kind.__name__ in HANDLES else found | {"parameters": parameters(kind)}


def describe_value(value):
    if inspect.isclass(value):
        return describe_class(value) if value.__module__.startswith("kvactors") else {}
    return describe_function(value) if inspect.isfunction(value) or inspect.ismethod(value) else {}


def describe():
    """The commands, message tags and settings."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"command {name}"] = {
            "flags": [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)],
            "required": [p.name for p in command.params if p.required],
        }
    found["message tags"] = {"tags": [each.tag for each in msgspec.inspect.type_info(kv.Message).types]}
    found["settings"] = {"fields": list(Settings.__struct_fields__)}
    return found


def parameter_breaks(old, new):
    """A parameter may gain a default, and a keyword may become positional too."""
    now = {entry.split()[1].split("=")[0]: (place, entry) for place, entry in enumerate(new)}
    for place, entry in enumerate(old):
        kind, spelled = entry.split(" ", 1)
        at, current = now.pop(spelled.split("=")[0], (None, " "))
        kind_now, spelled_now = current.split(" ", 1)
        if (
            spelled not in (spelled_now, spelled_now.split("=")[0])
            or kind_now not in (kind, "positional_or_keyword")
            or (kind.startswith("positional") and at != place)
        ):
            yield f"{entry} is now {current.strip() or 'gone'}"
    yield from (f"{new} is new and required" for _, new in now.values() if not ("=" in new or "var_" in new))


def breaks(old, new):
    for key, was in old.items():
        if key not in new:
            yield f"{key} is gone"
        elif isinstance(was, dict):
            yield from (f"{key}: {problem}" for problem in breaks(was, new[key]))
        elif key == "parameters":
            yield from parameter_breaks(was, new[key])
        elif key == "required":
            yield from (f"{name} is now required" for name in new[key] if name not in was)
        elif key in ("async", "tag"):
            yield from [f"{key} was {was} and is {new[key]}"] * (was != new[key])
        else:
            yield from (f"{item} is gone from {key}" for item in was if item not in new[key])


@pytest.mark.parametrize("server", [False, pytest.param(True, marks=pytest.mark.server)])
def test_nothing_that_was_released_is_gone_or_changed(server):
    released = json.loads(RELEASED.read_text("utf-8"))
    released = {name: was for name, was in released.items() if name.startswith("kvactors.server") == server}
    names = {name: describe_value(find(name)) for name in released if ":" in name}
    assert released
    assert list(breaks(released, describe() | names)) == []


@pytest.mark.parametrize(
    ("changed", "allowed"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, True),
        (lambda a=0, b=1, d=3, **more: None, True),
        (lambda a, *, d=3: None, False),
        (lambda a, b=2, *, d=3: None, False),
        (lambda a, c=2, b=1, *, d=3: None, False),
        (lambda a, *, b=1, d=3: None, False),
        (lambda a, b=1, *, d=3, e: None, False),
    ],
)
def test_the_comparison_allows_additions_only(changed, allowed):
    released = describe_function(lambda a, b=1, *, d=3: None)
    assert (not list(breaks(released, describe_function(changed)))) == allowed
