"""The flags of `run` and `batch` that steer a reply."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvactors.errors import InvalidRequest
from kvactors.options import Options, converted

Model = Annotated[
    str, typer.Option("--model", "-m", help="A Hugging Face id, or a folder of safetensors or OpenVINO IR.")
]
System = Annotated[str | None, typer.Option(help="The system prompt.")]
MaxTokens = Annotated[int | None, typer.Option(help="The longest reply. Default: the model's, else 512.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's, else 0.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Schema = Annotated[Path | None, typer.Option(help="A file with a JSON schema that replies must fit.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="OPTION=VALUE", help="Any other option, as in top_p=0.9. Repeat it."),
]
_TEXTS = ("regex", "prefill", "cache_salt", "tool_choice", "stop")
"""For these, `true` and `42` are text."""


def from_flags(assignments: list[str] | None, schema: Path | None, **flags: Any) -> dict[str, Any]:
    """Checked here, so that a mistyped option does not cost loading a model."""
    options = {name: value for name, value in flags.items() if value is not None}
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
