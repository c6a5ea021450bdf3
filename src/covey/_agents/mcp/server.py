"""An MCP server, as a user lists it among an agent's tools."""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from covey._agents.mcp import session
from covey._agents.mcp.tools import as_tool
from covey._errors import NotDone, UsageError, require_names, suggest
from covey._runtime import AnyTool, ToolOptions
from covey._stored_names import stored_as


@stored_as("MCPServer")
class MCPServer:
    """An MCP server, to list among an agent's tools.

    It is started at the first turn of an agent that has it, and all runs in the process share it.
    It is stopped when this object is dropped, or the process ends. Its tools are side-effecting
    unless it marks them read-only.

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

    Examples:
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
        folder = os.fspath(cwd) if cwd else None
        self._address = session.Address(self.name, self._command, url, env, folder, headers)
        weakref.finalize(self, session.stop, self._address)
        # What the server last listed, and the tools made of it.
        self._latest: tuple[list[Any] | None, list[AnyTool]] = None, []
        self._only = None if only is None else require_names("only", only)
        self._prefix = prefix
        self._options = options or {}

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[list[AnyTool]]:
        """Start or reach the server, unless that has been done. A run does this itself.

        Returns:
            A context manager that gives the tools. The server outlasts it.

        Raises:
            UsageError: It cannot be reached, or lacks a tool that was named.
        """
        try:
            listed = await session.list_tools(self._address)
        except NotDone as error:
            raise UsageError(str(error)) from None
        known, tools = self._latest
        if listed is not known:
            try:
                tools = self._as_tools({tool.name: tool for tool in listed})
            except UsageError as error:
                raise UsageError(f"{self.name}: {error}") from None
            self._latest = listed, tools
        yield list(tools)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": (None, [])}

    def _as_tools(self, listed: Mapping[str, Any]) -> list[AnyTool]:
        for name in (*(self._only or ()), *self._options):
            if name not in listed:
                raise UsageError(f'it has no tool "{name}". {suggest(name, listed)}')
        return [
            as_tool(self, self._address, listed[name], self._prefix, self._options.get(name, {}))
            for name in (listed if self._only is None else self._only)
        ]
