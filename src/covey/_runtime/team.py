"""A group's definition: its members, pattern, contract and limits."""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from covey._checks.contract import Contract
from covey._detectors.monitor import Liveness
from covey._errors import Failure, UsageError, nearest, suggest
from covey._runtime.blocks import Memory
from covey._runtime.codec import ANY, codec_for, hints_of
from covey._runtime.limits import Limits
from covey._runtime.member import Member, Participant, describe_code
from covey._runtime.result import Response
from covey._runtime.tool import Tool, is_async
from covey._runtime.watchdog import interruptible
from covey._trace.graph import canonical

if TYPE_CHECKING:
    from covey._runtime.context import Context

_log = logging.getLogger("covey")


class Pattern(Protocol):
    """How a group answers a message: one async method, written against the `Context`.

    It may also have `validate(members)`, which raises `UsageError` when the group is made.
    """

    async def run(self, ctx: Context, message: str) -> Any:
        """Return a member's `Response`, or any value that can be stored as JSON."""


class Team(Participant):
    """The part of `Group` that says what the group is; `Group` adds the means to run it."""

    _has_members = True

    def __init__(
        self,
        name: str,
        pattern: Pattern,
        members: Sequence[Participant | Member],
        *,
        description: str = "",
        capabilities: Sequence[str] = (),
        contract: Contract | None = None,
        limits: Limits | None = None,
        liveness: Liveness | bool | None = None,
        memory: Sequence[Memory] = (),
    ) -> None:
        super().__init__(name, description=description, capabilities=capabilities, memory=memory)
        self.pattern = pattern
        self.contract = contract
        self.limits = limits or Limits()
        self._has_own_limits = limits is not None
        self.liveness = liveness
        try:
            if not isinstance(liveness, Liveness | bool | None):
                raise UsageError("liveness must be True, False or a covey.liveness.Liveness.")
            if not isinstance(limits, Limits | None):
                raise UsageError("limits must be a covey.Limits(...).")
            if not isinstance(contract, Contract | None):
                raise UsageError("contract must be a covey.Contract(...).")
            if contract and any(map(is_async, contract.checks)):
                raise UsageError("contract: a check only reads the trace. Write it without async.")
            if not isinstance(members, Sequence) or not members:
                raise UsageError("members must be a list with at least one agent.")
            self.members = tuple(m if isinstance(m, Member) else Member(m) for m in members)
            self._by_name = self._index_members()
            self._everyone = self._index_everyone()
            self._check_pattern()
            self._check_contract()
            self._check_access()
        except UsageError as error:
            raise UsageError(f'group "{name}": {error}') from None
        self._observers = [m for m in self.members if m.role == "observer"]
        self._has_memory = any(each._memory for each in (self, *self._everyone.values()))

    @functools.cached_property
    def _pattern_name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self.pattern).__name__).lower()

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(canonical(self._describe())).hexdigest()[:32]

    @functools.cached_property
    def _contracts(self) -> list[tuple[Contract, frozenset[str] | None]]:
        """Each with the agents that it binds, if it is an inner group's."""
        return [
            (inner.contract, None if inner is self else frozenset([inner.name, *inner._everyone]))
            for inner in self._teams()
            if inner.contract
        ]

    def _describe(self) -> list[Any]:
        members = [
            [m.agent._describe(), m.role, m.domain, m.capabilities, m.active] for m in self.members
        ]
        rules = self.contract and [
            describe_code(getattr(self.contract, part))
            for part in ("required", "order", "at_most_once", "checks", "enforce")
        ]
        settings = [describe_code(self.limits), describe_code(self.liveness)]
        settings += map(describe_code, self._memory)
        return [self.name, describe_code(self.pattern), members, rules, *settings]

    def _teams(self) -> Iterator[Team]:
        """This group and every group inside it."""
        yield self
        yield from (inner for inner in self._everyone.values() if isinstance(inner, Team))

    def _index_members(self) -> dict[str, Member]:
        folded: set[str] = set()
        for member in self.members:
            if member.name.casefold() in folded:
                raise UsageError(f'two members are named "{member.name}". Rename one.')
            folded.add(member.name.casefold())
        return {member.name: member for member in self.members}

    def _index_everyone(self) -> dict[str, Participant]:
        everyone: dict[str, Participant] = {}
        for member in self.members:
            inner = member.agent._everyone.values() if isinstance(member.agent, Team) else ()
            for agent in (member.agent, *inner):
                if everyone.setdefault(agent.name, agent) is not agent:
                    raise UsageError(
                        f'two different agents in it are named "{agent.name}". '
                        "Rename one, or use the same agent in both places."
                    )
        return everyone

    def _check_pattern(self) -> None:
        if isinstance(self.pattern, type):
            raise UsageError(f"the pattern is a class. Write {self.pattern.__name__}(...).")
        if not inspect.iscoroutinefunction(getattr(self.pattern, "run", None)):
            raise UsageError("a pattern needs the method `async def run(self, ctx, message)`.")
        if validate := getattr(self.pattern, "validate", None):
            validate(self.members)
        returns = hints_of(self.pattern.run).get("return", Any)
        mixed = returns is Response or Response in getattr(returns, "__args__", ())
        self._output = ANY if mixed else codec_for(returns)

    def _check_access(self) -> None:
        for block in self._memory:
            for name in block.access or ():
                if name not in self._everyone:
                    hint = suggest(name, self._everyone)
                    raise UsageError(f'{block.label}: access: no member "{name}". {hint}')

    def _check_contract(self) -> None:
        """A misspelt name would make a rule that nothing can ever break."""
        if self.contract is None:
            return
        agents = self._everyone.values()
        tools: dict[str, Tool[Any]] = {n: t for agent in agents for n, t in agent._tools.items()}
        all_known = not any(agent._toolsets for agent in agents)
        named = [(tool, ()) for tool in self.contract.required] + [
            *((tool, rule.matching) for rule in self.contract.order for tool in rule[:2]),
            *((tool, rule.arguments) for tool, rule in self.contract.at_most_once.items()),
        ]
        for name, arguments in named:
            if name in tools:
                known = tools[name].schema["properties"]
                for argument in arguments:
                    if argument not in known:
                        raise UsageError(
                            f'contract: {name} has no argument "{argument}". '
                            f"{suggest(argument, known)}"
                        )
            elif all_known and (close := nearest(name, tools, cutoff=0.8)):
                raise UsageError(f'contract: no tool "{name}". Did you mean "{close}"?')
            elif all_known:
                _log.warning('group "%s": contract: no member has a tool "%s".', self.name, name)
        for name, rule in self.contract.at_most_once.items():
            if rule.scope != "run" and name in tools and not tools[name].side_effecting:
                raise UsageError(
                    f"contract: at_most_once over a {rule.scope} needs {name} to be side_effecting."
                )

    @interruptible
    async def _respond(self, ctx: Context, message: str) -> Any:
        try:
            answer = await self.pattern.run(ctx, message)
        except Failure:
            await ctx._show_observers()
            raise
        if self._observers:
            await ctx._show_observers()
        return answer
