"""Restates a schema that was derived from a type in the keywords that llguidance can enforce.

A schema that a caller wrote goes through `simplify` instead.
"""

import re
from collections.abc import Container, Iterator

from kvactors.schemas.queries import Schema

FORMATS = frozenset(("date-time", "date", "time", "uuid", "email", "hostname", "ipv4", "ipv6", "uri"))
"""The formats that llguidance knows."""
_LEAP_YEAR = "(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[1-9][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME, _ZONE = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?", f"(?:Z|[+-]{_MINUTE})"
_HEX, _COUNT = "[0-9a-f]", "[0-9]{1,6}"
_CLOCK = f"T(?:{_COUNT}H(?:{_COUNT}M)?(?:{_COUNT}S)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_PATTERNS = {
    # The standard formats admit a leap second, the year 0 and a duration in months. Python's types do not.
    "date": _DATE,
    "time": _TIME + _ZONE,
    "time-local": _TIME,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "date-time-local": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_COUNT}D(?:{_CLOCK})?|{_CLOCK})",
    "decimal": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?",
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
} | {
    f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"
    for version in range(1, 9)
}


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Yields `schema` and every schema in it, each before its parts."""
    yield schema
    inside = [schema.get("items"), schema.get("additionalProperties")]
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inside += schema.get(keyword, ())
    for keyword in ("properties", "patternProperties", "$defs"):
        inside += schema.get(keyword, {}).values()
    for each in inside:
        if isinstance(each, dict):
            yield from subschemas(each)


def restate(schema: Schema, *, readable: Container[str] = ()) -> None:
    """Changes `schema` in place. The formats in `readable` keep their names, for a model to read."""
    for part in subschemas(schema):
        part.pop("uniqueItems", None)  # A set drops repeats by itself.
        if "oneOf" in part:
            part["anyOf"] = part.pop("oneOf")
        if tag := part.get("discriminator", {}).get("propertyName"):
            for member in part.get("anyOf", ()):
                required = _followed(member, schema).setdefault("required", [])
                required += [tag] * (tag not in required)
        if names := key_pattern(_followed(part.pop("propertyNames", {}), schema)):
            part["patternProperties"] = {names: part.get("additionalProperties", True)}
        if "patternProperties" in part:
            part["additionalProperties"] = False
        name = part.get("format") or part.get("contentEncoding")
        if name in _PATTERNS and name not in readable:
            part.pop("format", None)
            part.setdefault("pattern", f"^{_PATTERNS[name]}$")
        elif name not in FORMATS:
            part.pop("format", None)


def _followed(part: Schema, root: Schema) -> Schema:
    definition: Schema = root.get("$defs", {}).get(part.get("$ref", "").rpartition("/")[2], part)
    return definition


def key_pattern(keys: Schema) -> str | None:
    """Returns the pattern of the keys that a `propertyNames` admits, if there is one."""
    if isinstance(keys.get("enum"), list) or "const" in keys:
        names = [keys["const"]] if "const" in keys else keys["enum"]
        escaped = (re.sub(r"[\\^$.|?*+()[\]{}]", r"\\\g<0>", str(name)) for name in names)
        return f"^(?:{'|'.join(escaped)})$"
    if keys.get("type") == "integer":
        return "^(?:0|-?[1-9][0-9]{0,17})$"
    if str(keys.get("format")) in _PATTERNS:
        return f"^{_PATTERNS[keys['format']]}$"
    if "pattern" not in keys and ("minLength" in keys or "maxLength" in keys):
        return f"^.{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return pattern if isinstance(pattern := keys.get("pattern"), str) else None
