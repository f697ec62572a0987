"""The tasks in the input of `kvactors batch`."""

import difflib
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvactors._base.chat_messages import clean_prompt
from kvactors._base.records import Record, read_records
from kvactors._base.validation import checked
from kvactors.api.bodies import Request, read_body
from kvactors.api.bodies.request import ReplyCount
from kvactors.api.map import derive_seed
from kvactors.api.openai_options import CompletionKeywords, from_openai_chat
from kvactors.cli.flags import option_value
from kvactors.errors import InvalidRequest
from kvactors.options import Options

Row = dict[str, Any]
"""A line of the output."""
_LABELS = ("model", "user", "metadata", "stream", "stream_options")
_OPTIONS = [name for name in CompletionKeywords.__annotations__ if name not in _LABELS]
_IDS = ("id", "custom_id")
_FIELDS = ("prompt", "messages", "system", *_OPTIONS)
_COUNTS = ("max_tokens", "max_completion_tokens", "seed", "top_k")
_SPELLINGS = {
    "system_prompt": "system",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "chat_template_kwargs": "template_args",
    "stop_sequences": "stop",
}


class Task(NamedTuple):
    """One record of the input. It has a `request` and a `digest`, or else a `problem`."""

    line: int
    labels: dict[str, Any]
    """What the record's row repeats: its id, and under "extra" the fields that mean nothing here."""
    request: Request | None = None
    digest: str = ""
    """A hash of all that the result depends on."""
    problem: str | None = None
    earlier_row: Row | None = None
    """The reply that an earlier run has left for it."""


@dataclass
class Tasks:
    """Each iteration reads the file again, so that none holds it in memory."""

    path: Path
    name: object
    system: str | None
    options: dict[str, Any]
    """A record's own system prompt and options go before these."""
    encoding: str | None = None
    model: str = ""
    """What identifies the model. It only enters the digests."""

    def __iter__(self) -> Iterator[Task]:
        records = read_records(self.path, _is_record, name=self.name, encoding=self.encoding)
        for index, record in enumerate(records):
            labels: dict[str, Any] = {}
            try:
                request = self._with_flags(_read(record, labels), index)
                described = json.dumps([self.model, labels, msgspec.structs.astuple(request)], default=repr)
            except InvalidRequest as error:
                yield Task(record.line, labels, problem=str(error))
            else:
                digest = hashlib.blake2b(described.encode(), digest_size=8).hexdigest()
                yield Task(record.line, labels, request, digest)

    def _with_flags(self, request: Request, index: int) -> Request:
        if self.system and request.prompts:
            request.ignored.append("--system (for a bare prompt)")
        elif self.system and request.messages[0]["role"] != "system":
            request.messages.insert(0, {"role": "system", "content": self.system})
        options = dict(self.options)
        if "seed" in options:  # Otherwise records with the same prompt would all get the same reply.
            options["seed"] = derive_seed(options["seed"], "map", index)
        if "regex" in request.options or "json_schema" in request.options:
            options |= {"regex": None, "json_schema": None}
        request.options = dict(sorted((options | request.options).items()))
        Options().merge(request.options)
        return request


def _is_record(value: Any) -> bool:
    """Whether `value` is one record, and not a list of them or an object around such a list."""
    if isinstance(value, list):
        return not value or (isinstance(value[0], dict) and value[0].keys() >= {"role", "content"})
    return isinstance(value, dict) and not {"prompt", "messages", "body", "params"}.isdisjoint(
        map(_key, value)
    )


def _read(record: Record, labels: dict[str, Any]) -> Request:
    """Fills in `labels` first, so that a record which is refused still has its id."""
    if record.problem:
        raise InvalidRequest(f"{record.problem[0].upper()}{record.problem[1:]}.")
    value = {"messages": record.value} if isinstance(record.value, list) else record.value
    if not isinstance(value, dict):
        raise InvalidRequest(
            f'A record is an object such as {{"prompt": "Hi"}}, not {json.dumps(value):.40}.'
        )
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if (name := _key(key)) in _IDS:
            labels[name] = item
        elif name in _FIELDS and name in fields:
            raise InvalidRequest(f"The record has {name!r} twice.")
        elif name in _FIELDS:
            fields[name] = item
    if not fields.keys() & {"prompt", "messages"}:
        named = {_key(key): _cell(_key(key), item, record.tabular) for key, item in value.items()}
        # OpenAI's batch files have a body in each line, and Anthropic's batches have params.
        for key, url in (("body", named.get("url", "/chat/completions")), ("params", "/messages")):
            if isinstance(named.get(key), dict):
                request = read_body(str(url), named[key])
                unused = [name for name in named if name not in (*_IDS, "method", "url", key)]
                request.ignored += unused + ["model"] * ("model" in named[key])
                return request
    if extra := {key: item for key, item in value.items() if _key(key) not in (*_IDS, *_FIELDS)}:
        labels["extra"] = extra
    for key in extra:
        if meant := _meant(_key(key)[:80]):
            raise InvalidRequest(
                f'Unknown option {key!r:.80}. Did you mean {meant!r}? If it is data, move it into "metadata".'
            )
    return _plain({name: _cell(name, item, record.tabular) for name, item in fields.items()}, list(extra))


def _plain(fields: dict[str, Any], ignored: list[str]) -> Request:
    prompt, listed, system, n = (fields.pop(name, None) for name in ("prompt", "messages", "system", "n"))
    if (prompt is None) == (listed is None):
        raise InvalidRequest('A record needs either "prompt" or "messages", and not an empty one.')
    if prompt is not None and not checked(prompt, str, "prompt", prose=True).strip():
        raise InvalidRequest("The prompt is empty.")
    messages = clean_prompt(prompt if listed is None else listed)
    if system and messages[0]["role"] == "system":
        raise InvalidRequest('Give "system" or a system message, not both.')
    if system:
        messages.insert(0, {"role": "system", "content": checked(system, str, "system", prose=True)})
    n = checked(1 if n is None else n, ReplyCount, "n")
    messages, options = from_openai_chat(messages, fields)
    return Request(messages=messages, n=n, options=options, ignored=ignored)


@functools.lru_cache(1024)
def _meant(key: str) -> str | None:
    """Returns the option that `key` misspells. A short word is often one letter from another by chance."""
    close = difflib.get_close_matches(
        key, [name for name in _OPTIONS if len(name) > 5 or "_" in name], 1, 0.82
    )
    return close[0] if close else None


@functools.lru_cache(1024)
def _key(key: str) -> str:
    name = re.sub(r"[\s-]+", "_", key.strip(" \t\n\xa0\ufeff").lower())
    return _SPELLINGS.get(name, name)


def _cell(name: str, value: Any, tabular: bool) -> Any:
    """A file made from a table has numbers as text, integers as floats, and "" or NaN for an empty cell."""
    if isinstance(value, str) and name not in ("prompt", "system"):
        if tabular and re.fullmatch(r"\s*-?(0,\d+|\d+,\d\d?)\s*", value) and name != "stop":
            value = value.replace(",", ".")  # A decimal comma
        if name in _COUNTS and re.fullmatch(r"\s*[1-9]\d{0,2}[.,]\d{3}\s*", value):
            raise InvalidRequest(
                f"{name} is {value!r}, which could be thousands. Write it with digits alone."
            )
        if isinstance(parsed := option_value(name, value), int | float) or tabular:
            value = parsed
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return None if value == "" or (isinstance(value, float) and math.isnan(value)) else value
