"""A chat template, in the Jinja environment that transformers gives it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvactors.errors import InvalidRequest, ModelError
from kvactors.templates.escaping import unescape
from kvactors.tokenizer.tokenizer import Tokenizer

ChatMessage = Mapping[str, Any]
COMPLETION = "{{ prefix }}{% for message in messages %}{{ message.content }}{% endfor %}"
"""Stands in for the template of a model that has none."""


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= tokenizer.named() | {
            "raise_exception": _raise,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "prefix": tokenizer.decode(tokenizer.prefix),
            "tools": None,
            "documents": None,
        }
        try:
            tree = environment.parse(_without_generation_tags(source))
            self.variables = frozenset(name.name for name in tree.find_all(nodes.Name) if name.ctx == "load")
            """The names that the template reads."""
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template does not parse: {error}") from None

    def render(self, messages: Sequence[ChatMessage], reply: bool, variables: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render({**variables, "messages": messages, "add_generation_prompt": reply})
        except Exception as error:  # A template is a program, and can raise anything.
            cause = unescape(str(error))
            raise InvalidRequest(f"The model's chat template refuses these messages: {cause}") from None


def _without_generation_tags(source: str) -> str:
    """transformers' generation tag only marks text for training, so it becomes an `if` that always holds."""
    tag = r"(\{%-?\s*)(end)?generation(\s*-?%\})"
    return re.sub(tag, lambda match: match[1] + ("endif" if match[2] else "if 1") + match[3], source)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
