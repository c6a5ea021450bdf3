"""A JSON Schema in a form that every provider accepts, and reads as its author meant.

pydantic-ai turns this into each provider's dialect. It expects draft 2020-12 as pydantic writes it,
and msgspec and MCP servers write other legal forms. A tool's own `schema` is left as it is, since
stored runs hold its digest.
"""

import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

# The keywords whose value is a schema, a list of schemas, or schemas by name.
_ONE = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "patternProperties", "$defs")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def portable(schema: Schema) -> Schema:
    """A copy in draft 2020-12, with what is implied spelled out."""
    node = {key: value for key, value in schema.items() if key not in ("$schema", "$id")}
    _upgrade(node)
    for key in _ONE:
        if isinstance(node.get(key), dict):
            node[key] = portable(node[key])
    for key in _LIST:
        if isinstance(node.get(key), list):
            node[key] = [_portable_or_any(each) for each in node[key] if each is not False]
    for key in _NAMED:
        if isinstance(node.get(key), dict):
            allowed = {name: each for name, each in node[key].items() if each is not False}
            node[key] = {name: _portable_or_any(each) for name, each in allowed.items()}
    _spell_out(node)
    return node


def _portable_or_any(schema: Any) -> Schema:
    return portable(schema) if isinstance(schema, dict) else {}


def _upgrade(node: Schema) -> None:
    """Rewrite the keywords of drafts 4 to 2019-09."""
    if "definitions" in node:
        node["$defs"] = {**node.pop("definitions"), **node.get("$defs", {})}
    if isinstance(reference := node.get("$ref"), str):
        node["$ref"] = reference.replace("#/definitions/", "#/$defs/", 1)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _spell_out(node: Schema) -> None:
    values = [node["const"]] if "const" in node else node.get("enum")
    if values and "type" not in node:
        kinds = list(dict.fromkeys(_TYPES[type(value)] for value in values))
        node["type"] = kinds[0] if len(kinds) == 1 else kinds
    if "properties" in node:
        node.setdefault("type", "object")
    if _has_type(node, "array") and not isinstance(node.get("items"), dict):
        leading = node.get("prefixItems", [])
        if node.get("items") is False:
            node.setdefault("maxItems", len(leading))
        is_tuple = leading and node.get("maxItems") == len(leading)
        node["items"] = {"anyOf": leading} if is_tuple else {}
    if _has_type(node, "object") and not node.get("properties"):
        # Left unsaid, a provider's dialect closes the object, and then only {} fits it.
        node.setdefault("additionalProperties", True)
    if isinstance(pattern := node.get("pattern"), str) and not is_common_pattern(pattern):
        note = f"It must match {node.pop('pattern')}"
        node["description"] = f"{node.get('description', '')} {note}".lstrip()


def is_common_pattern(pattern: str) -> bool:
    """Whether it does without ECMAScript's extras, such as `\\p{L}`, which OpenAI refuses too."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True


def _has_type(node: Schema, kind: str) -> bool:
    declared = node.get("type")
    return declared == kind or (isinstance(declared, list) and kind in declared)


def as_parameters(schema: Schema) -> Schema:
    """A tool's arguments as one plain object, since providers take no union at the top."""
    top = portable(schema)
    definitions = top.get("$defs", {})

    def resolved(node: Schema) -> Schema:
        target: Schema = definitions.get(str(node.get("$ref")).removeprefix("#/$defs/"), {})
        return {**target, **{key: value for key, value in node.items() if key != "$ref"}}

    top = resolved(top)
    properties, required = dict(top.get("properties", {})), list(top.get("required", ()))
    for keyword in ("allOf", "anyOf", "oneOf"):
        parts = [resolved(part) for part in top.pop(keyword, ())]
        for part in parts:
            for name, own in part.get("properties", {}).items():
                if properties.setdefault(name, own) != own:
                    both = "allOf" if keyword == "allOf" else "anyOf"
                    properties[name] = {both: [properties[name], own]}
        needs = [part.get("required", ()) for part in parts]
        for name in (name for each in needs for name in each if name not in required):
            if keyword == "allOf" or all(name in each for each in needs):
                required.append(name)
    plain = {key: value for key, value in top.items() if key not in ("not", "enum")}
    return {**plain, "type": "object", "properties": properties, "required": required}


def is_closed(schema: Schema) -> bool:
    """Whether a provider can enforce it and lose nothing: no mapping, and no value of any type."""
    for node in _nodes(schema):
        if not any(key in node for key in ("type", "$ref", "anyOf", "oneOf", "allOf")):
            return False
        if node.get("additionalProperties", False) is not False:
            return False
        if "patternProperties" in node or "prefixItems" in node:
            return False
    return True


def _nodes(schema: Schema) -> Iterator[Schema]:
    pending = [schema]
    while pending:
        yield (node := pending.pop())
        pending += [node[key] for key in _ONE if isinstance(node.get(key), dict)]
        pending += [each for key in _LIST for each in node.get(key, ())]
        pending += [each for key in _NAMED for each in node.get(key, {}).values()]
