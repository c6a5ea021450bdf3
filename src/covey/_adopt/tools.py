"""A framework's tools as covey's. The body of each is lent by the framework, call by call."""

import contextlib
import contextvars
import functools
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from covey._agents.mcp.tools import described_by
from covey._runtime import AnyTool, ToolOptions, read_json

# Runs the framework's own tool on these arguments, and gives its result as plain data.
Body = Callable[[dict[str, Any]], Awaitable[Any]]

# That of the call which is being made. A side effect's task inherits it from its caller.
BODY: contextvars.ContextVar[Body | None] = contextvars.ContextVar("body", default=None)

# A key of what `native_result` gives. A stored name.
NATIVE_RESULT = "native_result"

_SCALARS = {"integer": int, "number": float, "boolean": bool}


async def _run_body(**arguments: Any) -> Any:
    body = BODY.get()
    if body is None:
        raise RuntimeError("it can be run only from its agent's own loop")
    return await body(arguments)


def as_tool(name: str, schema: dict[str, Any], options: ToolOptions) -> AnyTool:
    return described_by(schema, _run_body, {**options, "name": name})


def way_out(name: str, description: str | None, schema: Mapping[str, Any]) -> AnyTool:
    """Describes a hand-off or an output tool to the record and to stand-ins. It is never run."""
    return _way_out(name, description or "", json.dumps(schema))


@functools.lru_cache(maxsize=1024)
def _way_out(name: str, description: str, schema: str) -> AnyTool:
    legal = re.sub(r"[^A-Za-z0-9_-]|^(?=[\d-])", "_", name)[:64]
    return as_tool(legal, json.loads(schema), {"description": description, "ends_turn": True})


def native_result(text: str, native: Any) -> dict[str, Any]:
    """A result that is more than data, such as one with an image: its words, and its own form."""
    return {"text": text, NATIVE_RESULT: native}


def json_object(text: str) -> dict[str, Any] | None:
    """`None` if the text is something else. A call with no arguments may have no text."""
    try:
        value = read_json(text or "{}")
    except (msgspec.DecodeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_the_tool_gets_them(arguments: Mapping[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """With defaults filled in, and "5" read as 5 where a number is due, as each framework does.

    Keys, approvals and contracts must see the values that take effect. The framework's validated
    arguments will not do, since a validator or a default factory may give others on resume.
    """
    values = dict(arguments)
    for name, rule in schema.get("properties", {}).items():
        if not isinstance(rule, dict):
            continue
        kinds = [each.get("type") for each in rule.get("anyOf", [rule])]
        if name not in values:
            if "default" in rule or ("null" in kinds and name in schema.get("required", ())):
                values[name] = rule.get("default")
        elif "string" not in kinds:
            for kind in (_SCALARS[k] for k in kinds if isinstance(k, str) and k in _SCALARS):
                with contextlib.suppress(msgspec.ValidationError):
                    values[name] = msgspec.convert(values[name], kind, strict=False)
                    break
    return values
