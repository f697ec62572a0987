"""The requests in the input of `kvactors batch`."""

import difflib
import functools
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvactors._base.records import read_records
from kvactors._base.validation import checked
from kvactors.actors.seeds import derive_seed
from kvactors.api.map import question
from kvactors.api.openai_options import CompletionKeywords, from_openai
from kvactors.cli.flags import option_value
from kvactors.errors import InvalidRequest
from kvactors.options import Options

_OPTIONS = (*CompletionKeywords.__annotations__, "stream")
_IDS = ("id", "custom_id")
_FIELDS = ("prompt", "messages", "system", *_OPTIONS)
_LABELS = ("model", "user", "metadata")


class Request(NamedTuple):
    line: int
    labels: dict[str, Any]
    """What its result repeats: its id, and under "extra" the fields that mean nothing here."""
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    digest: str
    """Of all that its result depends on."""
    problem: str | None = None


class Requests:
    """Each iteration reads the file again, so that none holds it in memory."""

    def __init__(
        self, path: Path, name: object, system: str | None, options: dict[str, Any], model: list[str]
    ) -> None:
        """A record's own system prompt and options go before these. `model` only enters the digests."""
        self._path, self.name, self._system, self._options, self._model = path, name, system, options, model

    def __iter__(self) -> Iterator[Request]:
        for index, record in enumerate(read_records(self._path, _is_record, name=self.name)):
            labels: dict[str, Any] = {}
            try:
                if record.problem:
                    raise InvalidRequest(f"{record.problem[0].upper()}{record.problem[1:]}.")
                messages, options = self._parse(_fields(record.value, labels), index)
                described = json.dumps([self._model, labels, messages, sorted(options.items())])
            except InvalidRequest as error:
                yield Request(record.line, labels, [], {}, "", str(error))
            else:
                yield Request(record.line, labels, messages, options, _digest(described))

    def _parse(self, fields: dict[str, Any], index: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        prompt, listed, system = (fields.pop(name, None) for name in ("prompt", "messages", "system"))
        if (prompt is None) == (listed is None):
            raise InvalidRequest('A record needs either "prompt" or "messages".')
        if prompt is not None and not checked(prompt, str, "prompt").strip():
            raise InvalidRequest("The prompt is empty.")
        messages = question([{"role": "user", "content": prompt}] if listed is None else listed)
        if messages[0]["role"] in ("system", "developer"):
            if system:
                raise InvalidRequest('Give "system" or a system message, not both.')
        elif system := system or self._system:
            messages = [{"role": "system", "content": checked(system, str, "system")}, *messages]
        fields.pop("stream", None)
        own = from_openai({name: _cell(name, value) for name, value in fields.items()})
        options = dict(self._options)
        if "seed" in options:  # Or records with the same prompt would all get the same reply.
            options["seed"] = derive_seed(options["seed"], "map", index)
        if "regex" in own or "json_schema" in own:
            options |= {"regex": None, "json_schema": None}
        Options().merge(options := options | own)
        return messages, options


def _is_record(value: Any) -> bool:
    """As opposed to a list of records, or an object around one."""
    if isinstance(value, list):
        return not value or (isinstance(value[0], dict) and value[0].keys() >= {"role", "content"})
    return isinstance(value, dict) and any(_key(key) in ("prompt", "messages", "body") for key in value)


def _fields(value: Any, labels: dict[str, Any]) -> dict[str, Any]:
    """Those that make the request. The others go into `labels`, also when the record is then refused."""
    if isinstance(value, list):
        return {"messages": value}
    if not isinstance(value, dict):
        raise InvalidRequest(
            f'A record is an object such as {{"prompt": "Hi"}}, not {json.dumps(value):.40}.'
        )
    labels |= {_key(key): item for key, item in value.items() if _key(key) in _IDS}
    if "url" in value and isinstance(body := value.get("body"), dict):  # OpenAI's batch files
        if not str(value["url"]).endswith("/chat/completions"):
            raise InvalidRequest(f"Only /v1/chat/completions is supported, not {value['url']!r:.80}.")
        return dict(body)
    fields, extra = {}, {}
    for key, item in value.items():
        if (name := _key(key)) in _FIELDS and name not in _LABELS:
            if name in fields:
                raise InvalidRequest(f"The record has {name!r} twice.")
            fields[name] = item
        elif name not in _IDS:
            extra[key] = item
    labels |= {"extra": extra} if extra else {}
    for key in extra:
        if meant := _meant(_key(key)[:80]):
            raise InvalidRequest(
                f'Unknown option {key!r:.80}. Did you mean {meant!r}? If it is data, move it into "metadata".'
            )
    return fields


@functools.lru_cache(1024)
def _meant(key: str) -> str | None:
    """The option that `key` misspells. A short word is often one letter from another by chance."""
    known = (name for name in _OPTIONS if name not in _LABELS)
    close = difflib.get_close_matches(key, [name for name in known if len(name) > 5 or "_" in name], 1, 0.82)
    return close[0] if close else None


def _key(key: str) -> str:
    return key.strip().lower()


def _cell(name: str, value: Any) -> Any:
    """A file made from a table has numbers as text, integers as floats, and "" or NaN for an empty cell."""
    if isinstance(value, str) and isinstance(parsed := option_value(name, value), int | float):
        value = parsed
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return None if value == "" or (isinstance(value, float) and math.isnan(value)) else value


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
