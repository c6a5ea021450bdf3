"""State, observation, role, action, next state: one step, repeated until the state is an end."""

import contextlib
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from covey._errors import Failure, UsageError, require_choice, require_names, require_number
from covey._patterns.common import active, require_member
from covey._patterns.role_ports.network import AUTOMATIC, VISIT_KEY, Network, Visit, walk_of
from covey._patterns.role_ports.roles import Action, Choice, Role, as_table, odds_of, read_role
from covey._runtime import Context, File, Member, Result
from covey._stored_names import stored_as

_MOVES_SHOWN = 8
_TEXT_SHOWN = 8000


class Move(NamedTuple):
    """An action that was taken. `text` is its argument of that name, if it has one."""

    role: str
    action: str
    text: str


class QueuedCall(NamedTuple):
    """A call that came after the first in a reply. `arguments` is JSON, as the model wrote it."""

    role: str
    action: str
    arguments: str


class _Refused(Exception):
    pass


@dataclasses.dataclass
class State:
    """Where a run is.

    Attributes:
        name: The current state.
        message: What the group was asked.
        data: What `setup` gave.
        moves: The actions so far.
        reason: Why the run ends in failure. Set it before leading to a `fail` state.
        queued: The calls of the latest reply that have yet to run, in order.
        text_only: The members whose models have turned out to take no files.
    """

    name: str
    message: str
    data: Any = None
    moves: list[Move] = dataclasses.field(default_factory=list)
    reason: str = ""
    queued: list[QueuedCall] = dataclasses.field(default_factory=list)
    text_only: set[str] = dataclasses.field(default_factory=set)

    def refuse(self, why: str) -> NoReturn:
        """In an action, before it changes anything: turn it down.

        Args:
            why: What the member is told.

        Raises:
            Exception: Always. Let it pass: the state stays as it is, and the role acts again.
        """
        raise _Refused(why)


@stored_as("RolePorts")
@dataclasses.dataclass
class RolePorts:
    """A state machine. Each state names a role, and a member in that role takes an action.

    A choice is a name, names with probabilities, or a function of the state that returns either.
    docs/role-ports.md has examples.

    Args:
        start: The first state.
        states: For each state, a choice of role.
        roles: For each role, its `actions`, each with a choice of next state. It may also have
            `instructions`, `members`, `before` and `on_prose`.
        end: The states in which the run completes.
        fail: The states in which it fails, with the code "STOPPED".
        automatic: For each state in which no role acts, a choice of next state.
        answer: The role whose last `text` is the output, or a function of the state.
        setup: Returns `state.data`. An async context manager stays open for the run.
        observe: Takes the state, and returns the member's message.
        attach: Takes the state, and returns files to attach. Once a member's model has refused
            files, it is sent no more.
        features: Takes the state, and returns a few labels, for `fit`.
        max_steps: The bound on steps.

    Raises:
        UsageError: The declaration names a state or a role that it does not have, or is malformed.
    """

    start: str
    _: dataclasses.KW_ONLY
    states: Mapping[str, Choice]
    roles: Mapping[str, Mapping[str, Any]]
    end: Sequence[str]
    fail: Sequence[str] = ()
    automatic: Mapping[str, Choice] | None = None
    answer: str | Callable[[State], Any] | None = None
    setup: Callable[..., Any] | None = None
    observe: Callable[[State], str] | None = None
    # No step depends on files, so this is no part of the definition's digest.
    attach: Callable[[State], Sequence[File]] | None = dataclasses.field(
        default=None, compare=False
    )
    features: Callable[[State], Iterable[str]] | None = None
    max_steps: int = 200

    def __post_init__(self) -> None:
        self.end, self.fail = require_names("end", self.end), require_names("fail", self.fail)
        require_number("max_steps", self.max_steps, least=1, whole=True)
        for name in ("setup", "observe", "attach", "features"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise UsageError(f"{name} must be a function, so declare this pattern in Python.")
        self._roles = {n: read_role(n, each) for n, each in as_table("roles", self.roles).items()}
        self._automatic = as_table("automatic", self.automatic or {})
        # A role that comes before a state has a state of its own, under its own name.
        gates = [role.name for role in self._roles.values() if role.before]
        self._acting = {**as_table("states", self.states), **{name: name for name in gates}}
        self._known = [*self.states, *gates, *self._automatic, *self.end, *self.fail]
        self._check_tables()

    def _check_tables(self) -> None:
        if not self.end:
            raise UsageError('end names no state, so no run could complete. Add end = ["done"].')
        for name in self._known:
            if self._known.count(name) > 1:
                raise UsageError(f'the state "{name}" is declared twice. Rename or remove one.')
        require_choice("start", self.start, self._known)
        if not (self.answer is None or callable(self.answer)):
            require_choice("answer", self.answer, self._roles)
        leads = {f'automatic state "{name}"': to for name, to in self._automatic.items()}
        for role in self._roles.values():
            if role.before:
                require_choice(f'role "{role.name}": before', role.before, self._known)
            for name, action in role.actions.items():
                leads[place := f'role "{role.name}": action "{name}"'] = action.to
                for state in action.states:
                    require_choice(f"{place}: states", state, self._acting)
        for place, to in leads.items():
            if not callable(to):
                odds_of(place, to, "state", self._known)
        for state, choice in self._acting.items():
            place = f'state "{state}"'
            for name in () if callable(choice) else odds_of(place, choice, "role", self._roles):
                if not self._roles[name].actions_in(state):
                    raise UsageError(f'{place}: the role "{name}" has no action there.')

    def validate(self, members: Sequence[Member]) -> None:
        """Check that every role can be filled.

        Args:
            members: The group's members.

        Raises:
            UsageError: No member can fill some role, or a role lists one that is not there.
        """
        speaking = [member for member in members if member.role != "observer"]
        for role in self._roles.values():
            for name in role.members:
                require_member(name, members)
            if not role.able(speaking, self._roles):
                raise UsageError(
                    f'no member can fill the role "{role.name}". '
                    f'Give one capabilities = ["{role.name}"].'
                )

    @staticmethod
    def fit(results: Iterable[Result]) -> Network:
        """Fit the Bayesian network to recorded runs.

        Args:
            results: Runs of this pattern.

        Returns:
            The role, action and transition tables that make these runs most likely.

        Raises:
            UsageError: None of the runs took a step of this pattern.
        """
        return Network(map(walk_of, results))

    async def run(self, ctx: Context, message: str) -> Any:
        """Take steps from `start` until the state is an end.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The output that `answer` selects.

        Raises:
            Failure: "STOPPED" in a `fail` state, "MAX_STEPS", "BAD_REPLY" if a role keeps taking
                no action, "NO_MEMBER", or the failure of the last member that was tried.
        """
        state = State(self.start, message)
        async with contextlib.AsyncExitStack() as resources:
            if self.setup is not None:
                state.data = await _call(self.setup, ctx, state)
                if isinstance(state.data, contextlib.AbstractAsyncContextManager):
                    state.data = await resources.enter_async_context(state.data)
            await self._step_to_the_end(ctx, state)
            if callable(self.answer):
                return await _call(self.answer, ctx, state)
        return _last_text(state, self.answer)

    async def _step_to_the_end(self, ctx: Context, state: State) -> None:
        came_by, refusals = "", list[str]()
        # For each role, what became of its queued calls. It is told when it is next asked.
        notices: defaultdict[str, list[str]] = defaultdict(list)
        for _ in range(self.max_steps + 1):
            role = await self._role_for(ctx, state)
            await ctx.set_state(VISIT_KEY, self._visit(state, came_by, role), scope="conversation")
            if state.name in self.end:
                return
            if state.name in self.fail:
                why = state.reason or _last_text(state, None) or "no reason was given"
                raise Failure(f"it ended in {state.name}: {why}", "STOPPED")
            if len(refusals) > ctx.limits.retries:
                reason = f"the {state.moves[-1].role} was refused {len(refusals)} times in a row"
                raise Failure(f"{reason}, at last with: {refusals[-1]}", "BAD_REPLY")
            if len(state.moves) == self.max_steps:
                break
            arguments: dict[str, Any]
            queued = None
            if role is None:
                came_by, to, arguments = AUTOMATIC, self._automatic[state.name], {}
            else:
                queued = _next_queued(ctx, state, role, notices)
                action, arguments = queued or await self._act(
                    ctx, state, role, refusals[-1:], notices.pop(role.name, [])
                )
                came_by, to = action.tool.name, action.to
            move = Move(role.name if role else AUTOMATIC, came_by, str(arguments.get("text", "")))
            try:
                reached = await _draw(ctx, state, came_by, to, "state", self._known, arguments)
                state.name, refusals = self._through_gates(reached, move.role), []
            except _Refused as refusal:
                # One reply counts once against `retries`, however many calls it has.
                told = notices[move.role] if queued else refusals
                told.append(f"{came_by} was refused: {refusal}")
                if state.queued and not queued:  # a later call that succeeds clears `refusals`
                    notices[move.role].append(told[-1])
                ctx.progress(told[-1])
                move = move._replace(text="")
            state.moves.append(move)
        reason = f"it was still in {state.name} after {self.max_steps} steps (max_steps)"
        raise Failure(reason, "MAX_STEPS")

    async def _role_for(self, ctx: Context, state: State) -> Role | None:
        if state.name not in self._acting:
            return None
        place, choice = f'state "{state.name}"', self._acting[state.name]
        return self._roles[await _draw(ctx, state, place, choice, "role", self._roles, {})]

    def _visit(self, state: State, came_by: str, role: Role | None) -> Visit:
        if state.name in self.end or state.name in self.fail:
            return Visit(state.name, came_by, finished=state.name in self.end)
        seen = ", ".join(sorted(self.features(state))) if self.features else ""
        label = f"{state.name} [{seen}]" if seen else state.name
        return Visit(label, came_by, role.name if role else AUTOMATIC)

    async def _act(
        self, ctx: Context, state: State, role: Role, told: list[str], notices: list[str]
    ) -> tuple[Action, dict[str, Any]]:
        """Bind a member to the role and get its action. One that fails gives way to the next."""
        able = role.able(active(ctx.members), self._roles)
        if not able:
            raise Failure(f'no active member can fill the role "{role.name}"', "NO_MEMBER")
        offered = role.actions_in(state.name)
        rule = f"Reply by calling one of these tools: {', '.join(offered)}."
        observation = (self.observe or _recent_moves)(state)
        attempt, attempts = -1, max(len(able), ctx.limits.retries + 1)
        while (attempt := attempt + 1) < attempts:
            member = able[attempt % len(able)]
            takes_files = member.name not in state.text_only
            try:
                answer = await ctx.ask(
                    member,
                    "\n\n".join([observation, *(n for n in notices if n not in told), *told]),
                    task=f"step {len(state.moves)}",
                    instructions=f"You are the {role.name}. {role.instructions}\n{rule}",
                    tools=[action.tool for action in offered.values()],
                    files=self.attach(state) if self.attach and takes_files else (),
                )
            except Failure as error:
                failure = error
                if error.code == "UNSUPPORTED_FILE" and takes_files:
                    state.text_only.add(member.name)
                    attempt -= 1
                continue
            if answer.action is not None and (action := offered.get(answer.action.name)):
                arguments, later = action.tool.read(answer.action.arguments)
                state.queued = [QueuedCall(role.name, *call) for call in later]
                return action, arguments
            if answer.action is None and role.on_prose is not None:
                last = attempt == attempts - 1
                if meant := await _call(role.on_prose, ctx, state, text=answer.text, last=last):
                    require_choice(f'role "{role.name}": on_prose', meant[0], offered)
                    return offered[meant[0]], dict(meant[1])
            # Journals find a step by its message, so stored runs depend on this wording.
            told = [
                f"Your last reply was refused: it is no action of the {role.name}. "
                f"Reply by calling exactly one of these tools: {', '.join(offered)}."
            ]
            reason = f"as the {role.name} it took none of its actions, and said: {answer.text:.80}"
            failure = Failure(reason, "BAD_REPLY", member.name)
        raise failure

    def _through_gates(self, target: str, acting: str) -> str:
        gates = [role.name for role in self._roles.values() if role.before == target]
        ahead = gates[gates.index(acting) + 1 :] if acting in gates else gates
        return ahead[0] if ahead else target

    # For annotations in users' code. It is last so that those above mean the class itself.
    State = State


def _next_queued(
    ctx: Context, state: State, role: Role, notices: defaultdict[str, list[str]]
) -> tuple[Action, dict[str, Any]] | None:
    """The first queued call that can run now. Whoever made one that cannot is told.

    None waits for its role's next turn: an `approve` must not pass work that was done after it.
    """
    while state.queued:
        call = state.queued.pop(0)
        if call.role != role.name:
            why = f"it was the {role.name}'s turn by then."
        elif (action := role.actions_in(state.name).get(call.action)) is None:
            why = f"it is no action of the {role.name} in {state.name}."
        else:
            try:
                return action, action.tool.parse(call.arguments)
            except ValueError as error:
                why = str(error)
        notices[call.role].append(f"Your call to {call.action:.64} was not run: {why:.300}")
        ctx.progress(notices[call.role][-1])
    return None


async def _call(function: Callable[..., Any], ctx: Context, state: State, /, **given: Any) -> Any:
    # A class such as dict takes neither, and may have no signature.
    wanted = () if isinstance(function, type) else inspect.signature(function).parameters
    supplied = {name: value for name, value in (("ctx", ctx), ("state", state)) if name in wanted}
    value = function(**supplied, **given)
    return await value if inspect.isawaitable(value) else value


async def _draw(
    ctx: Context,
    state: State,
    place: str,
    choice: Choice,
    kind: str,
    known: Sequence[str] | Mapping[str, Any],
    arguments: Mapping[str, Any],
) -> str:
    given = await _call(choice, ctx, state, **arguments) if callable(choice) else choice
    odds = odds_of(place, given, kind, known)
    left = ctx.random() if len(odds) > 1 else 0
    for name, chance in odds.items():
        if (left := left - chance) < 0:
            return name
    return name


def _last_text(state: State, role: str | None) -> str:
    return next((m.text for m in reversed(state.moves) if m.text and role in (None, m.role)), "")


def _recent_moves(state: State) -> str:
    moves = [move for move in state.moves if move.role != AUTOMATIC][-_MOVES_SHOWN:]
    lines = [f"{move.role} took {move.action}: {move.text[:_TEXT_SHOWN]}" for move in moves]
    return "\n\n".join([state.message, *lines, f"State: {state.name}"])
