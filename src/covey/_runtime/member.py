"""What can be a member of a group, and the place that it has there."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from covey._errors import UsageError, require_choice, require_flags, require_names
from covey._runtime.blocks import Memory, as_memory
from covey._runtime.codec import ANY, Codec
from covey._runtime.messages import LanguageModel
from covey._runtime.tool import as_tools

if TYPE_CHECKING:
    from covey._runtime.context import Context

Role = Literal["regular", "supervisor", "specialist", "observer"]

# Python calls these unprintable, but Persian words and some emoji are spelt with them.
_JOINERS = dict.fromkeys([0x200C, 0x200D])


class Participant:
    """Anything that can be asked: an agent of any kind, or a group."""

    _output: Codec = ANY
    _models: Sequence[LanguageModel] = ()
    _max_messages: int | None = None
    # A member in another process is always watched, can be probed, and is never run in simulation.
    _is_remote = False
    _has_members = False

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        capabilities: Sequence[str] = (),
        tools: Sequence[Any] = (),
        memory: Sequence[Memory] = (),
    ) -> None:
        letters = name.translate(_JOINERS) if isinstance(name, str) else ""
        if not letters.strip() or not letters.isprintable():
            raise UsageError(f"A name must be one line of text, but this one is {name!r}.")
        self.name = name
        self.description = description
        self.capabilities = require_names(f"{name}: capabilities", capabilities)
        self._tools, self._toolsets = as_tools(name, tools)
        self._memory = as_memory(name, memory)
        if any(block.access for block in self._memory) and not self._has_members:
            raise UsageError(f"{name}: access is for a group's block. Give this one to the group.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _respond(self, ctx: Context, message: str) -> Coroutine[Any, Any, Any]:
        raise NotImplementedError

    async def _answers_probe(self, ctx: Context) -> bool:
        """Whether a remote member is still at work on this turn."""
        return False

    def _describe(self) -> list[Any]:
        """Plain data that changes whenever a recorded run might no longer fit this member."""
        tools = [tool._describe() for tool in self._tools.values()]
        toolsets = [toolset.name for toolset in self._toolsets]
        blocks = map(describe_code, self._memory)
        return [self.name, self.capabilities, tools, toolsets, self._output.schema, *blocks]


class Member:
    """An agent's place in one group. The same agent may have another place in another.

    A "specialist" has a `domain`. An "observer" is shown each message and its replies, and never
    answers. A member that is not `active` is never asked. `capabilities` add to the agent's own.
    """

    def __init__(
        self,
        agent: Participant,
        *,
        role: Role = "regular",
        domain: str | None = None,
        capabilities: Sequence[str] = (),
        active: bool = True,
    ) -> None:
        if not isinstance(agent, Participant):
            hint = "Decorate it with @covey.agent." if callable(agent) else "Pass the agent itself."
            raise UsageError(f"{agent!r} cannot be a member. {hint}")
        require_choice(f"{agent.name}: role", role, get_args(Role))
        if (role == "specialist") != bool(domain):
            raise UsageError(f'{agent.name}: the role "specialist" and a domain go together.')
        own = require_names(f"{agent.name}: capabilities", capabilities)
        self.agent = agent
        self.name = agent.name
        self.description = agent.description
        self.role = role
        self.domain = domain
        self.capabilities = tuple(dict.fromkeys(agent.capabilities + own))
        self.active = active
        require_flags(self, "active")

    @property
    def tool_names(self) -> frozenset[str]:
        """Its own tools, without those of MCP servers, which are known only during a run."""
        return frozenset(self.agent._tools)

    @property
    def uses_model(self) -> bool:
        """Whether a language model drives it, so that it can follow instructions."""
        return bool(self.agent._models)

    @property
    def is_remote(self) -> bool:
        """Whether it works in another process, where the tools lent to it cannot reach."""
        return self.agent._is_remote

    def __repr__(self) -> str:
        return f"<Member {self.name} {self.role}{'' if self.active else ' inactive'}>"


def describe_code(value: Any, depth: int = 0) -> Any:
    """A pattern, a function or a setting as plain data that is the same in every process."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if type(value) is types.FunctionType and not hasattr(value, "__wrapped__"):
        return _source(value.__code__)
    if depth > 6:
        return None
    if isinstance(value, dict):
        return [[str(key), describe_code(item, depth + 1)] for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(str(describe_code(item, depth + 1)) for item in value)
    if isinstance(value, list | tuple):
        return [item if type(item) is str else describe_code(item, depth + 1) for item in value]
    if isinstance(value, functools.partial):
        return describe_code(value.func, depth + 1)
    if inspect.isroutine(value):
        code = getattr(inspect.unwrap(value), "__code__", None)
        return _source(code) if code else getattr(value, "__qualname__", "")
    if isinstance(value, type):
        return value.__qualname__
    kind = type(value)
    # Only declared fields count. Other attributes may be counters or clients that change in use.
    fields: Iterable[dataclasses.Field[Any]] = (
        dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    )
    settings = {field.name: getattr(value, field.name) for field in fields if field.compare}
    if kind.__module__.startswith("covey."):
        # Defaults are left out, so that a release which adds an option changes no digest.
        defaults = {field.name: field.default for field in fields}
        settings = {name: item for name, item in settings.items() if item != defaults[name]}
        body = None
    else:
        body = getattr(kind, "run", None) or (kind.__call__ if callable(value) else None)
    return [kind.__name__, describe_code(settings, depth + 1), describe_code(body, depth + 1)]


@functools.lru_cache(maxsize=1024)
def _source(code: types.CodeType) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, SyntaxError):  # typed at a prompt
        return code.co_qualname
