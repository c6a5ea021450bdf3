"""A call's arguments against its tool's JSON Schema. Messages name arguments, never values."""

from collections.abc import Mapping
from typing import Any

from covey._errors import UsageError


class ArgumentSchema:
    """The schema of one tool."""

    def __init__(self, tool: str, schema: Mapping[str, Any]) -> None:
        import jsonschema
        import referencing

        self._tool = tool
        self._schema = schema
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        # With a registry of its own, a reference to an address is never fetched.
        self._validator = kind(schema, registry=referencing.Registry())

    def problems(self, arguments: Mapping[str, Any]) -> list[str]:
        """What is wrong with `arguments`, each as words that can follow "the call".

        Raises:
            UsageError: The schema is not usable as a JSON Schema.
        """
        try:
            errors = list(self._validator.iter_errors(arguments))
        except Exception as error:  # the library raises whatever a malformed schema leads to
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f'tool "{self._tool}": input_schema is not usable as a JSON Schema: {reason:.200}'
            ) from None
        found = []
        for each in errors:
            if each.validator == "required" and not each.path:
                found.append(f"lacks a required argument: {each.message.partition(' is a ')[0]}")
            elif each.validator == "additionalProperties" and not each.path:
                found.append(f"has an undeclared argument: {self._undeclared(arguments)}")
            else:
                which = f"argument '{each.path[0]}'" if each.path else "arguments"
                found.append(f'breaks "{each.validator}" in its {which}')
        return found

    def _undeclared(self, arguments: Mapping[str, Any]) -> str:
        declared = self._schema.get("properties", ())
        return ", ".join(f"'{name}'" for name in arguments if name not in declared)


def closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema with unlisted arguments forbidden, unless it has its own rule for them."""
    extensible = {"additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf"}
    if "properties" not in schema or schema.keys() & {*extensible, "$ref", "if"}:
        return schema
    return {**schema, "additionalProperties": False}
