"""What can be a member of a group, and the place that it has there."""

import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Literal, TypeVar, get_args

from covey._checks.contract import Contract
from covey._errors import UsageError, require_choice, require_flags, require_names
from covey._runtime.definitions.codec import ANY, Codec
from covey._runtime.definitions.digests import describe_code
from covey._runtime.definitions.memory import Memory, as_memory
from covey._runtime.definitions.messages import LanguageModel
from covey._runtime.definitions.tool import NotATool, as_tools, describe_tool
from covey._stored_names import stored_as

T = TypeVar("T")

Role = Literal["regular", "supervisor", "specialist", "observer"]

# Python calls these unprintable, but Persian words and some emoji are spelt with them.
_JOINERS = dict.fromkeys([0x200C, 0x200D])


# Takes the turn's `Context` and its message, and gives the answer.
Respond = Callable[[Any, str], Coroutine[Any, Any, Any]]


@dataclasses.dataclass(frozen=True)
class RemoteLink:
    """How to reach a member in another process. It is always watched, and never simulated."""

    # Checks its settings before a run begins, and cleans up after it.
    connect: Callable[[], AbstractAsyncContextManager[object]]
    # Whether it answers now.
    probe: Callable[[], Awaitable[bool]]


class MemberSpec:
    """All that the runtime knows of an agent of any kind. It is fixed before the first run.

    Args:
        respond: Plays one turn. A group has none: the engine runs its pattern.
        other_models: Those that it uses for something else than its replies.
        settings: Gives whatever else a recorded run relies on, as plain data for the digest.
    """

    def __init__(
        self,
        name: str,
        respond: Respond | None,
        *,
        description: str = "",
        capabilities: Sequence[str] = (),
        tools: Sequence[Any] = (),
        memory: Sequence[Memory] = (),
        output: Codec = ANY,
        models: Sequence[LanguageModel] = (),
        other_models: Sequence[LanguageModel] = (),
        max_messages: int | None = None,
        remote: RemoteLink | None = None,
        settings: Callable[[], list[Any]] = list,
    ) -> None:
        letters = name.translate(_JOINERS) if isinstance(name, str) else ""
        if not letters.strip() or not letters.isprintable():
            raise UsageError(f"A name must be one line of text, but this one is {name!r}.")
        self.name = name
        self.respond = respond
        self.description = description
        self.capabilities = require_names(f"{name}: capabilities", capabilities)
        self.tools, self.toolsets = as_tools(name, tools)
        self.memory = as_memory(name, memory)
        self.output = output
        self.models = models
        self.other_models = other_models
        self.max_messages = max_messages
        self.remote = remote
        self.is_remote = remote is not None
        # Whether its answer is always its model's last reply, which listeners have already heard.
        self.answers_with_reply = bool(models)
        # The rules for its own calls, beside those of the groups that it is in.
        self.contract: Contract | None = None
        # Why a group with this member cannot run on Temporal, if it cannot.
        self.not_on_temporal: str | None = None
        self._settings = settings
        if respond is not None and any(block.access for block in self.memory):
            raise UsageError(f"{name}: access is for a group's block. Give this one to the group.")

    @property
    def all_models(self) -> list[LanguageModel]:
        return [*self.models, *self.other_models]

    def describe(self) -> list[Any]:
        """Plain data that changes whenever a recorded run might no longer fit this member."""
        return [
            self.name,
            self.capabilities,
            [describe_tool(tool) for tool in self.tools.values()],
            [toolset.name for toolset in self.toolsets],
            self.output.schema,
            *map(describe_code, self.memory),
            *self._settings(),
        ]

    def parts(self, described: list[Any]) -> dict[str, Any]:
        """What `describe` gave, under the names by which a person is told what has changed."""
        _, capabilities, tools, toolsets, output, *rest = described
        return {
            "capabilities": capabilities,
            "tools": [*tools, *toolsets],
            "output type": output,
            "memory blocks": rest[: len(self.memory)],
            "instructions, model or code": rest[len(self.memory) :],
        }


class FromSpec(Generic[T]):
    """An attribute of a `Participant` that stands for the one of the same name in its spec."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, participant: "Participant | None", owner: type) -> T:
        value: T = self if participant is None else getattr(spec_of(participant), self._name)  # type: ignore[assignment]
        return value

    def __set__(self, participant: "Participant", value: T) -> None:
        setattr(spec_of(participant), self._name, value)


class Participant(NotATool):
    """Anything that can be asked: an `Agent`, a function agent, a `Remote` or a `Group`.

    Attributes:
        name: What patterns and other members call it.
        description: Shown to a leader or a selector that chooses among members.
        capabilities: What it is good at.
    """

    name = FromSpec[str]()
    description = FromSpec[str]()
    capabilities = FromSpec[tuple[str, ...]]()

    def __init__(self, spec: MemberSpec) -> None:
        self._spec = spec

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def spec_of(participant: Participant) -> MemberSpec:
    """The runtime's view of an agent or a group. It is no attribute, so that it is not public."""
    return participant._spec  # noqa: SLF001


@stored_as("Member")
class Member:
    """An agent's place in one group. The same agent may have another place in another.

    Args:
        agent: An agent or a group.
        role: A "specialist" has a `domain`. An "observer" is shown each message and its replies,
            and never answers. A "supervisor" can choose who answers in a `Dynamic` group.
        domain: A specialist's field.
        capabilities: What it is good at here, beside the agent's own.
        active: If false, it is never asked.

    Raises:
        UsageError: `agent` is not an agent, or `role` and `domain` do not fit together.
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
        return frozenset(spec_of(self.agent).tools)

    @property
    def uses_model(self) -> bool:
        """Whether a language model drives it, so that it can follow instructions."""
        return bool(spec_of(self.agent).models)

    @property
    def is_remote(self) -> bool:
        """Whether it works in another process, where the tools lent to it cannot reach."""
        return spec_of(self.agent).is_remote

    def __repr__(self) -> str:
        return f"<Member {self.name} {self.role}{'' if self.active else ' inactive'}>"
