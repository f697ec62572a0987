"""The part of `derive` that needs pydantic. It is imported only once a caller has handed in such a type."""

from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema


def schema_of(kind: Any) -> dict[str, Any]:
    try:
        return pydantic.TypeAdapter(kind).json_schema(schema_generator=_Generator)
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None


def decode(document: str, kind: Any) -> Any:
    return pydantic.TypeAdapter(kind).validate_json(document)


class _Generator(GenerateJsonSchema):
    """Narrows the places where pydantic's own schema admits text that its validation then refuses."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        number: dict[str, Any] = super().decimal_schema(schema)["anyOf"][0]
        places = schema.get("decimal_places")
        return number if places is None else {"multipleOf": 10**-places} | number

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        local = {"format": "date-time-local"} if schema.get("tz_constraint") == "naive" else {}
        return super().datetime_schema(schema) | local

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        numbered = schema.get("keys_schema", {}).get("type") == "int"
        return super().dict_schema(schema) | ({"propertyNames": {"type": "integer"}} if numbered else {})
