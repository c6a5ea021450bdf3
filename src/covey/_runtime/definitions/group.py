"""A group's definition: its members, pattern, contract and limits."""

import functools
import hashlib
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from covey._checks.contract import Contract
from covey._detectors.monitor import Liveness
from covey._errors import UsageError, nearest, suggest
from covey._runtime.definitions.codec import ANY, codec_for
from covey._runtime.definitions.digests import describe_code
from covey._runtime.definitions.limits import Limits
from covey._runtime.definitions.member import Member, MemberSpec, Participant, spec_of
from covey._runtime.definitions.memory import Grant, Memory, grant_for
from covey._runtime.definitions.outline import outline_of
from covey._runtime.definitions.result import Response
from covey._runtime.definitions.signature import hints_of, is_async, name_of
from covey._stored_names import stored_name
from covey._trace.graph import canonical

_log = logging.getLogger("covey")


class GroupSpec(MemberSpec):
    """What a group is, checked. `Group` adds the means to run it.

    Attributes:
        by_name: Its own members.
        everyone: Every agent and group inside it, at any depth. Their names are unique.
    """

    def __init__(
        self,
        name: str,
        pattern: Any,
        members: Sequence[Participant | Member],
        *,
        description: str = "",
        capabilities: Sequence[str] = (),
        contract: Contract | None = None,
        limits: Limits | None = None,
        liveness: Liveness | bool | None = None,
        memory: Sequence[Memory] = (),
        input_guardrails: Sequence[Callable[..., Any]] = (),
        output_guardrails: Sequence[Callable[..., Any]] = (),
    ) -> None:
        super().__init__(
            name, None, description=description, capabilities=capabilities, memory=memory
        )
        self.pattern = pattern
        self.contract = contract
        self.limits = limits or Limits()
        self.has_own_limits = limits is not None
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
                raise UsageError(
                    "members must be a list with at least one agent, as in "
                    "Group(name, pattern, [agent])."
                )
            self.input_guardrails = _as_guardrails("input_guardrails", input_guardrails)
            self.output_guardrails = _as_guardrails("output_guardrails", output_guardrails)
            self.members = tuple(m if isinstance(m, Member) else Member(m) for m in members)
            self.by_name = self._index_members()
            self.everyone = self._index_everyone()
            self._check_pattern()
            self._check_contract()
            self._check_access()
        except UsageError as error:
            raise UsageError(f'group "{name}": {error}') from None
        self.observers = [m for m in self.members if m.role == "observer"]
        self.has_memory = any(each.memory for each in (self, *self.everyone.values()))
        # Whether anything that is said in a run may be a draft that an output guardrail withholds.
        self.has_drafts = any(inner.output_guardrails for inner in self.groups())

    @functools.cached_property
    def pattern_name(self) -> str:
        """As it is shown to people, such as "round_robin"."""
        name = stored_name(type(self.pattern)) or type(self.pattern).__name__
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()

    @functools.cached_property
    def _described(self) -> list[Any]:
        return self.describe()

    @functools.cached_property
    def digest(self) -> str:
        """Of the whole definition. A run resumes under another only if that is allowed."""
        return hashlib.sha256(canonical(self._described)).hexdigest()[:32]

    @functools.cached_property
    def history_window(self) -> int:
        """How many of a conversation's latest public passages a run reads.

        It is more than `max_messages`, so that an agent sees what it is about to leave out.
        """
        windows = [agent.max_messages or 0 for agent in self.everyone.values()]
        window = max(*windows, *(inner.limits.max_messages for inner in self.groups()))
        return window + 4 + len(self.members)

    @functools.cached_property
    def contracts(self) -> list[tuple[Contract, frozenset[str] | None]]:
        """Each with the agents that it binds, if it is an inner group's or one agent's own."""
        return [
            (spec.contract, None if spec is self else frozenset([spec.name, *inside]))
            for spec in (self, *self.everyone.values())
            for inside in [spec.everyone if isinstance(spec, GroupSpec) else ()]
            if spec.contract
        ]

    def describe(self) -> list[Any]:
        members = [
            [spec_of(m.agent).describe(), m.role, m.domain, m.capabilities, m.active]
            for m in self.members
        ]
        rules = self.contract and [
            describe_code(getattr(self.contract, part))
            for part in ("required", "order", "at_most_once", "checks", "enforce")
        ]
        settings = [describe_code(self.limits), describe_code(self.liveness)]
        settings += map(describe_code, self.memory)
        if self.input_guardrails or self.output_guardrails:
            settings.append(describe_code([self.input_guardrails, self.output_guardrails]))
        return [self.name, describe_code(self.pattern), members, rules, *settings]

    def parts(self, described: list[Any]) -> dict[str, Any]:
        _, pattern, members, rules, limits, liveness, *_ = described
        return {
            "pattern": pattern,
            "members or their roles": [[own[0], *place] for own, *place in members],
            "contract": rules,
            "limits": limits,
            "liveness": liveness,
            "memory blocks": describe_code(self.memory),
            "guardrails": describe_code([self.input_guardrails, self.output_guardrails]),
        }

    @functools.cached_property
    def outline(self) -> str:
        """Of the parts that `digest` covers, to tell a person which of them has changed."""
        known = {own[0]: own for own, *_ in self._described[2]}
        inside = {
            f'"{name}"': spec.parts(known.get(name) or spec.describe())
            for name, spec in self.everyone.items()
        }
        return outline_of({"the group": self.parts(self._described), **inside})

    def groups(self) -> Iterator["GroupSpec"]:
        """This group and every group inside it."""
        yield self
        yield from (inner for inner in self.everyone.values() if isinstance(inner, GroupSpec))

    def _index_members(self) -> dict[str, Member]:
        folded: set[str] = set()
        for member in self.members:
            if member.name.casefold() in folded:
                raise UsageError(f'two members are named "{member.name}". Rename one.')
            folded.add(member.name.casefold())
        return {member.name: member for member in self.members}

    def _index_everyone(self) -> dict[str, MemberSpec]:
        everyone: dict[str, MemberSpec] = {}
        for member in self.members:
            spec = spec_of(member.agent)
            inner = spec.everyone.values() if isinstance(spec, GroupSpec) else ()
            for agent in (spec, *inner):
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
        self.output = ANY if mixed else codec_for(returns)

    def _check_access(self) -> None:
        for block in self.memory:
            for name in block.access or ():
                if name not in self.everyone:
                    hint = suggest(name, self.everyone)
                    raise UsageError(f'{block.label}: access: no member "{name}". {hint}')

    def _check_contract(self) -> None:
        """A misspelt name would make a rule that nothing can ever break."""
        if self.contract is None:
            return
        agents = self.everyone.values()
        tools = {n: t for agent in agents for n, t in agent.tools.items()}
        all_known = not any(agent.toolsets for agent in agents)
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


def _as_guardrails(option: str, given: Any) -> tuple[Callable[..., Any], ...]:
    if not isinstance(given, list | tuple) or not all(map(callable, given)):
        raise UsageError(f"{option} must be a list of functions.")
    for guardrail in given:
        try:
            inspect.signature(guardrail).bind("ctx", "text")
        except (TypeError, ValueError):
            name = name_of(guardrail)
            raise UsageError(f"{option}: write `def {name}(ctx, text)`.") from None
    return tuple(given)


def declared_blocks(owner: MemberSpec, everyone: Sequence[MemberSpec]) -> list[Grant]:
    """The blocks in an agent's or a group's own definition.

    A shared label is defined by the first agent that gives it content, or else by the first.
    """
    grants = []
    for block in owner.memory:
        if isinstance(owner, GroupSpec):
            grants.append(grant_for(block, f"group:{owner.name}", owner.name))
        elif block.shared:
            alike = [
                (other, agent.name)
                for agent in (*everyone, owner)
                for other in agent.memory
                if other.shared and other.label == block.label and not isinstance(agent, GroupSpec)
            ]
            first, name = min(alike, key=lambda found: not found[0].content)
            grants.append(replace(grant_for(first, "shared", name), permission=block.permission))
        else:
            grants.append(grant_for(block, f"agent:{owner.name}", owner.name))
    return grants
