"""Tools from a Model Context Protocol server."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import IO, Any, TextIO, cast

from covey._errors import CoveyError, UsageError, describe, require_names, suggest
from covey._runtime import (
    ANY,
    AnyTool,
    DescribedFunction,
    Tool,
    ToolOptions,
    ToolSignature,
    TypeMismatch,
)
from covey._stored_names import stored_as

_START_SECONDS = 60
_MAX_PAGES = 100


@stored_as("MCPServer")
class MCPServer:
    """An MCP server, to list among an agent's tools. It is connected for each run.

    Its tools are side-effecting unless it marks them read-only.

    Args:
        command: The program that starts it, and its arguments. Give this or `url`.
        url: Where it is served.
        env: With `command`: its environment. `$NAME` in a value is read from this process's.
        cwd: With `command`: its working folder.
        headers: With `url`: sent with each request. `$NAME` is read as in `env`.
        only: The tools that the agent gets. Left out, all.
        prefix: Goes before each tool's name.
        options: For a tool's own name, options of `@covey.tool`.

    Raises:
        UsageError: The arguments do not fit together, or an option is unknown.

    Example:
        >>> files = MCPServer(["mcp-files", "."], options={"write": {"approval": True}})
    """

    def __init__(
        self,
        command: Sequence[str] = (),
        *,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Sequence[str] | None = None,
        prefix: str = "",
        options: Mapping[str, ToolOptions] | None = None,
    ) -> None:
        self._command = require_names("An MCP server's command", command)
        if bool(self._command) == bool(url) or (url and (env or cwd)) or (headers and not url):
            raise UsageError(
                "Give an MCP server a command (with env, cwd) or a url (with headers)."
            )
        for tool, given in (options or {}).items():
            if not isinstance(given, Mapping):
                raise UsageError(f'The options of "{tool}" must be a table, not {given!r:.80}.')
            for option in given:
                if option not in ToolOptions.__annotations__:
                    hint = suggest(option, ToolOptions.__annotations__)
                    raise UsageError(f'{tool}: no option "{option}". {hint}')
        self.name = f'the MCP server "{url or " ".join(self._command)}"'
        self._url, self._env, self._cwd, self._headers = url, env, cwd, headers
        self._only = None if only is None else require_names("only", only)
        self._prefix = prefix
        self._options = options or {}

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[list[AnyTool]]:
        """Start or reach the server. A run does this itself.

        Returns:
            A context manager that gives the tools. They work until it is left.

        Raises:
            UsageError: It cannot be reached, or lacks a tool that was named.
        """
        ready: asyncio.Future[list[AnyTool]] = asyncio.get_running_loop().create_future()
        leave = asyncio.Event()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            # The client cancels the task that it lives in when it fails, so it gets its own.
            holder = asyncio.create_task(self._hold(ready, leave, log))
            try:
                await asyncio.wait([ready], timeout=_START_SECONDS)
                if not ready.done():
                    raise UsageError(f"{self.name} did not answer in {_START_SECONDS} s.")
                yield ready.result()
            finally:
                leave.set()
                if not ready.done():
                    holder.cancel()
                await asyncio.wait([holder])

    async def _hold(
        self, ready: asyncio.Future[list[AnyTool]], leave: asyncio.Event, log: IO[str]
    ) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                client = await self._open(stack, log)
                try:
                    ready.set_result(await self._list_tools(client))
                except UsageError as error:
                    ready.set_exception(UsageError(f"{self.name}: {error}"))
                await leave.wait()
        except Exception as error:
            if not ready.done():
                log.seek(0)
                said = "".join(f"\n  {line}" for line in log.read().splitlines()[-10:])
                reason = f"{self.name} could not be reached: {describe(error)}{said}"
                ready.set_exception(UsageError(reason))

    async def _open(self, stack: contextlib.AsyncExitStack, log: IO[str]) -> Any:
        import httpx2
        import mcp
        from mcp.client.streamable_http import streamable_http_client

        if self._url is None:
            program, *arguments = self._command
            process = mcp.StdioServerParameters(
                command=program,
                args=arguments,
                env=expanded(self._env),
                cwd=os.fspath(self._cwd) if self._cwd else None,
            )
            transport = mcp.stdio_client(process, cast(TextIO, log))
        else:
            http = httpx2.AsyncClient(headers=expanded(self._headers), timeout=None)
            transport = streamable_http_client(
                self._url, http_client=await stack.enter_async_context(http)
            )
        return await stack.enter_async_context(mcp.Client(transport))

    async def _list_tools(self, client: Any) -> list[AnyTool]:
        listed, cursor = {}, None
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            listed.update({tool.name: tool for tool in page.tools})
            if not (cursor := page.next_cursor):
                break
        for name in (*(self._only or ()), *self._options):
            if name not in listed:
                raise UsageError(f'it has no tool "{name}". {suggest(name, listed)}')
        return [
            _as_tool(client, listed[name], self._prefix, self._options.get(name, {}))
            for name in (listed if self._only is None else self._only)
        ]


def expanded(values: Mapping[str, str] | None) -> dict[str, str]:
    import string

    try:
        return {k: string.Template(v).substitute(os.environ) for k, v in (values or {}).items()}
    except KeyError as error:
        raise UsageError(f"the environment variable {error.args[0]} is not set") from None


def _as_tool(client: Any, listed: Any, prefix: str, options: ToolOptions) -> AnyTool:
    async def call(**arguments: Any) -> Any:
        result = await client.call_tool(listed.name, arguments)
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise CoveyError(text or "the server reported an error")
        return text or result.structured_content

    safe_name = "".join(
        c if (c.isascii() and c.isalnum()) or c == "-" else "_" for c in listed.name
    )
    defaults: ToolOptions = {
        "name": (prefix + safe_name)[:64],
        "side_effecting": not (listed.annotations and listed.annotations.read_only_hint),
    }
    parameters = _SchemaParameters(listed.input_schema)
    signature = ToolSignature(parameters, ANY, None, True, listed.description or "")
    return Tool(DescribedFunction(call, signature), **(defaults | options))


class _SchemaParameters:
    def __init__(self, schema: dict[str, Any]) -> None:
        import jsonschema
        import referencing

        self.schema = {"properties": {}, **schema}
        # An empty registry, so that a `$ref` can never make the validator fetch a URL.
        self._validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schema,)

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        data: dict[str, Any] = ANY.dump(dict(arguments), in_order=True)
        for error in self._validator.iter_errors(data):
            place = ".".join(map(str, error.absolute_path))
            raise TypeMismatch(
                f'the argument "{place}": {error.message}.' if place else error.message
            )
        return data

    def load(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return dict(data)
