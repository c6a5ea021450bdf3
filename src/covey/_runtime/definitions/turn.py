"""What is known of a run and of a turn when each begins. None of it changes afterwards.

Executors and tools get these values, and never the live turn, so they can be sent elsewhere.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from covey._detectors.monitor import Liveness
from covey._runtime.definitions.codec import Codec
from covey._runtime.definitions.files import File
from covey._runtime.definitions.group import GroupSpec
from covey._runtime.definitions.limits import Limits
from covey._runtime.definitions.member import MemberSpec
from covey._runtime.definitions.memory import Grant
from covey._runtime.definitions.messages import Passage
from covey._runtime.definitions.result import Response
from covey._runtime.definitions.tool import AnyTool

# For each turn from the outermost inwards: its task, and its key, which names this attempt at it.
Lineage = tuple[tuple[str, str], ...]
# By agent and then by name. An agent that has toolsets is added at its first turn in a drive.
ConnectedTools = dict[str, Mapping[str, AnyTool]]


class Overrides(msgspec.Struct, frozen=True):
    """What operators have set outside a group's definition. A stored format.

    A run reads it once, as it starts, so that a replay meets what the run met.
    """

    # Members by group, and blocks by the agent that they are shared with.
    paused: dict[str, list[str]] = {}
    shares: dict[str, list[Grant]] = {}


class RunInfo(msgspec.Struct, frozen=True, eq=False):
    id: str
    group: GroupSpec
    message: str
    conversation: str | None
    facts: dict[str, Any]
    deps: Any
    connected_tools: ConnectedTools
    overrides: Overrides
    # The latest part of the conversation. `None` where it was too large to send to a tool.
    history: Sequence[Passage] | None
    files: tuple[File, ...] = ()

    def tools_of(self, agent: MemberSpec) -> Mapping[str, AnyTool]:
        """The agent's own tools, with those of its toolsets."""
        return self.connected_tools.get(agent.name) or agent.tools


class TurnOptions(msgspec.Struct, frozen=True, eq=False):
    """What the asker chose for one turn. `Context.ask` describes each."""

    timeout: float | None = None
    instructions: str = ""
    lent: Mapping[str, AnyTool] = {}
    seen: Sequence[Response] = ()
    output: Codec | None = None
    own_tools: bool = True
    watch: bool = False
    private: bool = False
    files: tuple[File, ...] = ()


class TurnInfo(msgspec.Struct, frozen=True, eq=False):
    run: RunInfo
    agent: MemberSpec
    # The agent's name in the trace. It differs only for a group that has a member's name.
    actor: str
    message: str
    options: TurnOptions
    # The journal key of the ask that began this turn, and the id of its event.
    key: str
    event_id: str
    task: str
    lineage: Lineage
    asker: str | None
    asked_by_member: bool
    # The innermost group at work, the message that it was given, and the limits that hold there.
    group: GroupSpec
    group_message: str
    limits: Limits
    timeout: float
    liveness: Liveness | None = None
    # Whether it was asked privately, or is under a turn that was.
    private: bool = False

    @property
    def is_pattern(self) -> bool:
        """Whether this is a group's own turn, in which its pattern runs."""
        return self.agent is self.group

    @property
    def files(self) -> tuple[File, ...]:
        """The run's files, unless the turn is to see only what its asker gave it."""
        return () if self.private else self.run.files

    @property
    def output(self) -> Codec:
        """The type that the answer must have."""
        return self.options.output or self.agent.output

    @property
    def tools(self) -> Mapping[str, AnyTool]:
        """What the member may call in this turn."""
        own, lent = self.run.tools_of(self.agent), self.options.lent
        if self.options.own_tools and not lent:
            return own
        # A remote member cannot even answer without its tool, so only one that acts is held back.
        only_talks = self.agent.is_remote and not any(t.side_effecting for t in own.values())
        if not (self.options.own_tools or only_talks):
            return lent
        return {**own, **lent} if lent else own
