"""The flags that several commands share, in groups that each reach a command as one argument."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from kvactors.api.setting_keywords import SettingKeywords
from kvactors.errors import InvalidRequest
from kvactors.options import Options, converted
from kvactors.settings import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_HELP = "A Hugging Face id, a folder of safetensors or OpenVINO IR, or an ONNX file."
ModelArgument = Annotated[str, typer.Argument(help=_MODEL_HELP)]
Model = Annotated[str, typer.Option("--model", "-m", help=_MODEL_HELP)]
System = Annotated[str | None, typer.Option(help="The system prompt.")]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", "-d", help="CPU, GPU or NPU. Repeat it for several. Default: all."),
]
Kernels = Annotated[str, typer.Option(help="On a CPU: auto, native (kvactors' own) or stock (OpenVINO's).")]
Weights = Annotated[str, typer.Option(help="int8, int4, int4-sym (for NPUs), f16 or f32.")]
Context = Annotated[int | None, typer.Option(help="The longest conversation, in tokens.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads in all. Default: OpenVINO's choice.")]
_TEXTS = ("regex", "prefill", "cache_salt", "tool_choice", "stop")
"""For these, `true` and `42` are text."""

Command = Callable[..., None]


def grouped(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command the parameters of each function as flags, and passes it the result under that name."""
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{flag: given.pop(flag) for flag in members[name]})
            command(**given)

        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        added = [
            each.replace(kind=each.KEYWORD_ONLY) for group in members.values() for each in group.values()
        ]
        vars(call)["__signature__"] = inspect.Signature([*own, *added])
        call.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return call

    return decorate


def runtime(
    device: Devices = None,
    engine: Annotated[str, typer.Option(help="auto, paged or stateful.")] = "auto",
    kernels: Kernels = "auto",
    weights: Weights = "int8",
    kv_budget: Annotated[str | None, typer.Option(help="KV memory for each device, such as 2GiB.")] = None,
    max_context: Context = None,
    threads: Threads = None,
) -> SettingKeywords:
    given = {"devices": device or None, "engine": engine, "kernels": kernels, "weights": weights}
    settings = given | {"kv_budget": kv_budget, "max_context": max_context, "threads": threads}
    Settings.parse(settings)
    return cast(SettingKeywords, settings)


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
    """Checked here, so that a mistyped option does not cost loading a model."""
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
    """JSON where it is that, and otherwise plain text."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
    is_text = isinstance(value, str | None) or (name == "stop" and isinstance(value, list))
    return text if name in _TEXTS and not is_text else value
