"""A tool that is described by a JSON Schema, as an MCP server's are."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from covey._agents.mcp import session
from covey._agents.mcp.content import read_result
from covey._runtime import (
    ANY,
    AnyTool,
    DescribedFunction,
    ErrorResult,
    Tool,
    ToolOptions,
    ToolSignature,
    TypeMismatch,
    as_text,
)

# JSON-RPC's codes for an unknown method and for invalid parameters.
_REFUSALS = (-32601, -32602)


def described_by(
    schema: dict[str, Any], function: Callable[..., Any], options: ToolOptions
) -> AnyTool:
    """A tool whose arguments are checked against `schema`. `function` is async."""
    signature = ToolSignature(_SchemaParameters(schema), ANY, None, True, "")
    return Tool(DescribedFunction(function, signature), **options)


class _RemoteFunction:
    def __init__(self, owner: Any, address: session.Address, name: str) -> None:
        # The session is closed once nothing refers to its `MCPServer`.
        self._owner = owner
        self._address = address
        self._name = name
        self.is_repeatable = False

    async def __call__(self, /, **arguments: Any) -> Any:
        from mcp.shared.exceptions import MCPError

        try:
            result = await session.call_tool(
                self._address, self._name, arguments, is_repeatable=self.is_repeatable
            )
        except MCPError as error:
            if error.code in _REFUSALS:
                raise ErrorResult(error.message) from error
            raise
        if result.is_error:
            raise ErrorResult(as_text(read_result(result)) or "the server gave no reason")
        return read_result(result)


def as_tool(
    owner: Any, address: session.Address, listed: Any, prefix: str, options: ToolOptions
) -> AnyTool:
    """One of the tools that a server lists."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + listed.name)
    defaults: ToolOptions = {
        "name": (name if re.match(r"[A-Za-z_]", name) else f"_{name}")[:64],
        "description": listed.description or listed.title,
        "side_effecting": not (listed.annotations and listed.annotations.read_only_hint),
    }
    function = _RemoteFunction(owner, address, listed.name)
    tool = described_by(listed.input_schema, function, defaults | options)
    function.is_repeatable = not tool.side_effecting
    return tool


class _SchemaParameters:
    """Catches a model's mistakes before a call begins. The server has the last word."""

    def __init__(self, schema: dict[str, Any]) -> None:
        import jsonschema
        import referencing

        self.schema = {"properties": {}, **schema}
        latest = jsonschema.Draft202012Validator
        dialect = jsonschema.validators.validator_for(schema, default=latest)
        dialect = jsonschema.validators.extend(dialect, {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
        # With the key, jsonschema goes back to the plain dialect at each reference to the top.
        rules = {key: value for key, value in schema.items() if key != "$schema"}
        # An empty registry, so that a `$ref` can never make the validator fetch a URL.
        self._validator = dialect(rules, registry=referencing.Registry())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schema,)

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        data: dict[str, Any] = ANY.dump(dict(arguments), in_order=True)
        try:
            error = next(self._validator.iter_errors(data), None)
        except Exception:  # a schema that cannot be applied here, such as one that refers elsewhere
            return data
        if error is not None:
            place = ".".join(map(str, error.absolute_path))
            raise TypeMismatch(
                f'the argument "{place}": {error.message}.' if place else error.message
            )
        return data

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return dict(data)


def _check_pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Exception]:
    """Patterns are ECMAScript's. One that Python cannot read is left to the server."""
    import jsonschema

    try:
        fits = not isinstance(value, str) or any(
            re.search(pattern, value, flags) for flags in (re.ASCII, re.UNICODE)
        )
    except re.error:
        return
    if not fits:
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
