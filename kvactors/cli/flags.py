"""The flags that several commands share, in groups that each reach a command as one argument."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec.inspect
import typer

from kvactors.api.setting_keywords import SettingKeywords
from kvactors.errors import InvalidRequest
from kvactors.options import Options, converted
from kvactors.settings import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_HELP = "A Hugging Face id, a folder of safetensors or OpenVINO IR, or a GGUF or ONNX file."
ModelArgument = Annotated[str, typer.Argument(help=_MODEL_HELP)]
Model = Annotated[str, typer.Option("--model", "-m", help=_MODEL_HELP)]
System = Annotated[str | None, typer.Option(help="The system prompt.")]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", "-d", help="CPU, GPU or NPU. Repeat it for several. Default: all."),
]
_TEXTS = ("regex", "prefill", "cache_salt", "tool_choice", "stop")
"""The options for which `true` and `42` are text."""

_FLAG_TYPES: dict[type, Any] = {
    msgspec.inspect.BoolType: bool,
    msgspec.inspect.IntType: int,
    msgspec.inspect.FloatType: float,
}

Command = Callable[..., None]


def grouped(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command the parameters of each function as flags, and passes it the result under that name.

    A flag that the command defines itself is left to it.
    """

    def decorate(command: Command) -> Command:
        own = {
            name: each for name, each in inspect.signature(command).parameters.items() if name not in groups
        }
        members = {
            name: [each for each in inspect.signature(group).parameters.values() if each.name not in own]
            for name, group in groups.items()
        }

        @functools.wraps(command)
        def call(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{flag.name: given.pop(flag.name) for flag in members[name]})
            command(**given)

        added = [each.replace(kind=each.KEYWORD_ONLY) for group in members.values() for each in group]
        vars(call)["__signature__"] = inspect.Signature([*own.values(), *added])
        call.__annotations__ = {each.name: each.annotation for each in (*own.values(), *added)}
        return call

    return decorate


def _settings_group(*left_out: str) -> Callable[..., SettingKeywords]:
    """Makes a group with a flag for each runtime setting, so that a new setting needs no code here."""
    described = re.findall(r"^ *(\w+)=(\S+) +(.*)$", SettingKeywords.__doc__ or "", re.MULTILINE)
    helps = {
        name: text if value == "None" else f"Default: {value}. {text}" for name, value, text in described
    }
    flags = [inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Devices)]
    for field in msgspec.inspect.type_info(Settings).fields:  # type: ignore[attr-defined]
        if field.name not in ("devices", "on_event", "trace", *left_out):
            kinds = [type(each) for each in getattr(field.type, "types", [field.type])]
            kind = str if msgspec.inspect.StrType in kinds else _FLAG_TYPES.get(kinds[0], str)
            option = typer.Option(help=helps.get(field.name), rich_help_panel="Runtime", show_default=False)
            flags.append(flags[0].replace(name=field.name, annotation=Annotated[kind | None, option]))

    def group(device: list[str] | None, **given: Any) -> SettingKeywords:
        settings = {
            name: value for name, value in (given | {"devices": device or None}).items() if value is not None
        }
        Settings.parse(settings)
        return cast(SettingKeywords, settings)

    vars(group)["__signature__"] = inspect.Signature(flags)
    return group


server_runtime = _settings_group()
runtime = _settings_group("seed", "store", "store_kv_budget", "idle_timeout", "max_idle")


def reply(
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest reply. Default: the model's, else 512.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the model's, else 0.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A file with a JSON schema that replies must fit.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="OPTION=VALUE", help="Any other option, as in top_p=0.9. Repeat it."),
    ] = None,
) -> dict[str, Any]:
    """Returns a reply's options. They are checked now, so that a typo does not cost loading a model."""
    named = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    options: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    for assignment in assignments or ():
        name, sign, text = assignment.partition("=")
        if not sign:
            raise InvalidRequest(f"--set takes OPTION=VALUE, as in top_p=0.9, not {assignment!r:.80}.")
        options[name.strip()] = option_value(name.strip(), text)
    if schema is not None:
        try:
            options["json_schema"] = json.loads(schema.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{schema} is not JSON: {error}.") from None
    Options().merge(options)
    return converted(options)


def option_value(name: str, text: str) -> Any:
    """Reads an option's value as JSON where it is that, and otherwise as plain text."""
    try:
        value = json.loads(
            text.lower() if text.lower() in ("true", "false") else "null" if text == "None" else text
        )
    except (ValueError, RecursionError):
        return text
    is_text = isinstance(value, str | None) or (name == "stop" and isinstance(value, list))
    return text if name in _TEXTS and not is_text else value
