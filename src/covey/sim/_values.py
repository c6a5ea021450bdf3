"""Seeded values that fit a JSON Schema."""

import math
import uuid
from collections.abc import Mapping
from typing import Any

from covey._runtime import ANY, AnyTool, File, as_text
from covey.sim._faults import unit

_MAX_DEPTH = 6
_FORMATS = {
    "date-time": "2030-01-01T00:00:00Z",
    "date": "2030-01-01",
    "time": "12:00:00",
    "duration": "PT1S",
    "decimal": "10.00",
    "uuid": str(uuid.UUID(int=1, version=4)),
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "ipv4": "192.0.2.1",
}
# A file is known by its hash, which cannot be made up. This one stays in memory.
_FILE = File(b"A stand-in for a file.", name="stand-in.txt")


class Values:
    """A value depends only on the seed, `salt` and its name, so an account id is one everywhere.

    A `known` value, such as a fact of the run, is used wherever its name and type fit.
    """

    def __init__(self, seed: int, known: Mapping[str, Any], salt: str = "") -> None:
        self._seed = seed
        self._known = known
        self._salt = salt
        self._arguments: dict[AnyTool, str] = {}

    def arguments_for(self, tool: AnyTool) -> str:
        """As JSON. A stand-in plans anew for each reply, so they are kept."""
        if tool not in self._arguments:
            self._arguments[tool] = as_text(self.fitting(tool.schema, tool.name))
        return self._arguments[tool]

    def fitting(self, schema: Mapping[str, Any], name: str) -> Any:
        return self._make(schema, name, schema.get("$defs", {}), 0)

    def _make(self, schema: Any, name: str, definitions: Mapping[str, Any], depth: int) -> Any:
        if depth > 4 * _MAX_DEPTH:
            return None
        if not isinstance(schema, Mapping):
            schema = {}
        if "$ref" in schema:
            inner = definitions.get(schema["$ref"].rpartition("/")[2], {})
            return self._make(inner, name, definitions, depth + 1)
        if schema.get("title") == "File" and "sha256" in schema.get("properties", ()):
            return ANY.dump(_FILE)
        if "const" in schema:
            return schema["const"]
        draw = unit(self._seed, self._salt, name)
        if options := schema.get("enum"):
            given = self._known.get(name, options)
            return given if given in options else options[int(draw * len(options))]
        if forms := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            some = [form for form in forms if form != {"type": "null"}]
            if not some or (depth > _MAX_DEPTH and len(some) < len(forms)):
                return None
            return self._make(some[int(draw * len(some))], name, definitions, depth + 1)
        kind = schema.get("type", "object" if "properties" in schema else "string")
        kind = kind if isinstance(kind, str) else next((k for k in kind if k != "null"), "null")
        if _kind_fits(self._known.get(name), kind):
            return self._known[name]
        if kind == "object":
            properties = schema.get("properties", {})
            return {
                key: self._make(properties.get(key), key, definitions, depth + 1)
                for key in schema.get("required", ())
            }
        if kind == "array":
            count = max(schema.get("minItems", 0), 1 + int(2 * draw) if depth < _MAX_DEPTH else 0)
            count = min(count, schema.get("maxItems", count))
            items = schema.get("prefixItems") or [schema.get("items")] * count
            return [
                self._make(item, f"{name}-{n}", definitions, depth + 1)
                for n, item in enumerate(items)
            ]
        return _scalar(schema, kind, name, draw)


def _kind_fits(value: Any, kind: str) -> bool:
    kinds = {str: ["string"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}
    return kind in kinds.get(type(value), ())


def _scalar(schema: Mapping[str, Any], kind: str, name: str, draw: float) -> Any:
    if kind == "null":
        return None
    if kind == "boolean":
        return draw < 0.5
    if kind == "string":
        text = _FORMATS.get(schema.get("format", "")) or f"{name}-{int(draw * 900) + 100}"
        return text.ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
    step = schema.get("multipleOf", 1 if kind == "integer" else 0.01)
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + step)
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - step)
    if low == -math.inf:
        low = 1 if high >= 1 else high - 100
    first, last = math.ceil(low / step), math.floor(min(high, low + 100) / step)
    value = (first + int(draw * (last - first + 1))) * step
    return int(value) if kind == "integer" else round(value, 10)
