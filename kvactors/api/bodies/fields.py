"""Takes the fields of a JSON object one by one, so that what nobody took can be named."""

from collections.abc import Mapping
from typing import Any

import msgspec

from kvactors.errors import InvalidRequest

Json = dict[str, Any]
REQUIRED: Any = object()


class InvalidField(InvalidRequest):
    """A refusal that names its field, with one of OpenAI's error codes."""

    def __init__(self, name: str, reason: str, code: str = "invalid_value") -> None:
        super().__init__(name, reason, code)
        self.name, self.reason, self.code = name, reason, code

    def __str__(self) -> str:
        return f"Invalid {self.name}: {self.reason:.500}"


class Fields:
    """The fields of a body that have not been taken yet. A null counts as absent."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self._left = {name: value for name, value in body.items() if value is not None}
        self.left_out: list[str] = []
        """Names the parts of fields that were taken and then not used."""

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name in self._left:
            return converted(self._left.pop(name), kind, name)
        if default is REQUIRED:
            raise InvalidField(name, "it is missing.", "missing_required_parameter")
        return default

    def take_present(self, *names: str) -> Json:
        """Takes fields without checking them, for the runtime to check as options."""
        return {name: self._left.pop(name) for name in names if name in self._left}

    def take_object(self, name: str, /, **kinds: Any) -> Json:
        """Takes an object, and returns those of its members that `kinds` has. The others are ignored."""
        members = {key: value for key, value in self.take(name, Json, {}).items() if value is not None}
        self.left_out += [f"{name}.{key}" for key in members if key not in kinds]
        return {key: converted(members[key], kinds[key], name) for key in kinds if key in members}

    def refuse(self, name: str, *harmless: object, advice: str = "") -> None:
        """Refuses a feature that kvactors lacks, unless its value is one that asks for nothing."""
        if name in self._left and self._left.pop(name) not in harmless:
            values = " or ".join(msgspec.json.encode(value).decode() for value in harmless)
            reason = f"it is not supported{f', other than {values}' if values else ''}. {advice}"
            raise InvalidField(name, reason.rstrip(), "unsupported_parameter")

    def ignored(self) -> list[str]:
        """Names all that has had no effect so far."""
        return list(dict.fromkeys([*self._left, *self.left_out]))


def converted(value: Any, kind: Any, name: str) -> Any:
    """Returns `value` as a `kind`. An error names the field `name`, which `value` is a part of."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidField(name, str(error).replace("`$", f"`{name}")) from None
