"""Contracts: the user's rules for a correct run.

The same rules are enforced on live runs, and judge simulated and recorded ones.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from covey._errors import UsageError, describe, require_choice, require_names, suggest
from covey._trace.graph import Event, Trace, ancestors, canonical

Check = Callable[[Trace], bool | str | Iterable[str] | None]
Scope = Literal["run", "conversation", "store"]


class Violation(msgspec.Struct, frozen=True):
    """A broken rule.

    `check` is the rule's name, and `message` says what happened. `event_id` is the event that broke
    it, or `None` if no single event did.
    """

    check: str
    message: str
    event_id: str | None = None

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"


class Order(NamedTuple):
    """A rule: `after` needs an earlier successful `before` with equal `matching` arguments."""

    before: str
    after: str
    matching: tuple[str, ...] = ()


class Once(NamedTuple):
    """A rule: within `scope`, a tool is called at most once for each value of `arguments`."""

    arguments: tuple[str, ...]
    scope: Scope = "run"


class Contract:
    """Your rules for a correct run, such as "check the risk before you refund".

    Args:
        required: Tools that a completed run must have called successfully.
        order: Each is `(before, after)` or `(before, after, [arguments that must match])`.
        at_most_once: Maps a tool to the arguments that identify one use, or to
            `{"arguments": [...], "scope": ...}` with the scope "run", "conversation" or "store".
        checks: Functions of the `Trace` that return `False` or messages for what is wrong.
        enforce: Refuse a call that would break a rule, before it runs.

    Raises:
        UsageError: A rule is malformed.

    Examples:
        >>> rules = Contract(order=[("assess", "refund")], at_most_once={"refund": ["charge_id"]})
    """

    def __init__(
        self,
        *,
        required: Sequence[str] = (),
        order: Sequence[Sequence[str | Sequence[str]]] = (),
        at_most_once: Mapping[str, Sequence[str] | Mapping[str, Any]] | None = None,
        checks: Sequence[Check] = (),
        enforce: bool = False,
    ) -> None:
        if not isinstance(at_most_once, Mapping | None):
            raise UsageError('at_most_once maps tools to arguments: {"refund": ["charge_id"]}.')
        if callable(checks) or not all(map(callable, checks)):
            raise UsageError("checks must be a list of functions that take the trace.")
        self.required = require_names("required", required)
        self.order = tuple(map(_order, order))
        self.at_most_once = {tool: _once(tool, rule) for tool, rule in (at_most_once or {}).items()}
        self.checks = tuple(checks)
        self.enforce = enforce

    def check(self, trace: Trace, *, completed: bool = True) -> list[Violation]:
        """Check a run against the rules.

        Args:
            trace: The run's record.
            completed: Whether the run completed. `required` applies only then.

        Returns:
            Every rule that it breaks.
        """
        return violations(self, trace, completed=completed)


def _order(rule: Any) -> Order:
    if isinstance(rule, Sequence) and not isinstance(rule, str) and len(rule) in (2, 3):
        before, after = require_names("order", rule[:2])
        if before == after:
            raise UsageError(f'order: "{before}" cannot come before itself.')
        matching = require_names("order: the arguments to match", rule[2]) if rule[2:] else ()
        return Order(before, after, matching)
    raise UsageError(
        f'order holds pairs, such as [["assess_risk", "refund"]], but one entry is {rule!r}.'
    )


def _once(tool: str, rule: Any) -> Once:
    place = f"at_most_once.{tool}"
    if isinstance(rule, Once):
        return rule
    if not isinstance(rule, Mapping):
        return Once(require_names(place, rule))
    for key in rule:
        if key not in Once._fields:
            raise UsageError(f'{place}: no key "{key}". {suggest(key, Once._fields)}')
    scope = rule.get("scope", "run")
    require_choice(f"{place}.scope", scope, ("run", "conversation", "store"))
    return Once(require_names(f"{place}.arguments", rule.get("arguments", ())), scope)


def violations(
    contract: Contract, trace: Trace, *, completed: bool, actors: Collection[str] | None = None
) -> list[Violation]:
    """The rules of `contract` that `trace` breaks.

    For a group inside another, `actors` names its members, and only their calls count.
    """
    events = {event.event_id: event for event in trace.events}
    calls = [
        event
        for event in trace.events
        if event.tool_call and event.status != "failed" and (not actors or event.actor_id in actors)
    ]
    found: list[Violation] = []
    uses: dict[tuple[str, bytes], str] = {}
    for call in calls:
        if not call.detail("reused"):
            found += _out_of_order(contract, call, events)
            found += _repeated(contract, call, uses)
    if completed:
        succeeded = {_name(call) for call in calls if call.status == "ok"}
        found += [
            Violation("required", f"the run completed without a successful call to {tool}")
            for tool in contract.required
            if tool not in succeeded
        ]
    for check in contract.checks:
        try:
            found += _run_check(check, trace)
        except (Exception, SystemExit) as error:  # a broken check must not pass the run
            found.append(Violation(_check_name(check), f"the check raised {describe(error)}"))
    return found


class Enforcer:
    """Checks each call of one run before it is made. It must see every new call.

    Args:
        contract: The rules.
        actors: As for `violations`.
        recorded: The run's events so far.
    """

    def __init__(
        self, contract: Contract, actors: Collection[str] | None, recorded: Iterable[Event]
    ) -> None:
        self._contract = contract
        self._actors = actors
        # For each tool and values of its `at_most_once` arguments, the ids of all calls so far,
        # failed ones included.
        self._calls_by_use: dict[tuple[str, bytes], list[str]] = {}
        for event in recorded:
            if self._covers(event) and not event.detail("reused"):
                self._same_use(event).append(event.event_id)

    def _covers(self, call: Event) -> bool:
        return self._actors is None or call.actor_id in self._actors

    def _same_use(self, call: Event) -> list[str]:
        rule = self._contract.at_most_once.get(_name(call))
        return self._calls_by_use.setdefault((_name(call), use_of(call, rule)), []) if rule else []

    def objection(self, call: Event, events: Mapping[str, Event]) -> Violation | None:
        """The rule that `call` would break, if any. `events` must include calls under way."""
        if not self._covers(call):
            return None
        contract, same_use = self._contract, self._same_use(call)
        uses: dict[tuple[str, bytes], str] = {}
        for earlier in map(events.get, same_use):
            if earlier is not None and earlier.status != "failed":
                _repeated(contract, earlier, uses)
        for violation in (*_out_of_order(contract, call, events), *_repeated(contract, call, uses)):
            return violation
        same_use.append(call.event_id)
        return _newly_failed_check(contract, call, events)


def _newly_failed_check(
    contract: Contract, call: Event, events: Mapping[str, Event]
) -> Violation | None:
    if not contract.checks:
        return None
    so_far = Trace(tuple(events.values()))
    with_call = Trace((*so_far.events, msgspec.structs.replace(call, payload={"status": "ok"})))
    for check in contract.checks:
        try:
            # Blame the call only for violations that the trace did not have before it.
            known = _run_check(check, so_far)
            new = [found for found in _run_check(check, with_call) if found not in known]
        except (Exception, SystemExit):  # it may need the call's output; it runs again at the end
            continue
        if new:
            return new[0]
    return None


def _out_of_order(
    contract: Contract, call: Event, events: Mapping[str, Event]
) -> Iterator[Violation]:
    for rule in contract.order:
        if rule.after != _name(call):
            continue
        if not any(
            _name(earlier) == rule.before
            and earlier.status == "ok"
            and _may_match(earlier, call, rule.matching)
            for earlier in ancestors(call.depends_on, events)
        ):
            same = f" for {_format_arguments(call, rule.matching)}" if rule.matching else ""
            same = same if is_known(call, rule.matching) else ""
            message = f"{rule.after} was called with no successful {rule.before}{same} before it"
            yield Violation("order", message, call.event_id)


def _repeated(
    contract: Contract, call: Event, uses: dict[tuple[str, bytes], str]
) -> list[Violation]:
    tool = _name(call)
    rule = contract.at_most_once.get(tool)
    if rule is None or not is_known(call, rule.arguments):
        return []
    key = str(call.detail("key", call.event_id))
    earlier_run = call.detail("earlier_run")
    if uses.setdefault((tool, use_of(call, rule)), key) == key and earlier_run is None:
        return []
    return [repeat_of(call, rule, earlier_run)]


def repeat_of(call: Event, rule: Once, earlier_run: str | None) -> Violation:
    """The violation to report when `call` is a second use under `rule`."""
    same = f" for {_format_arguments(call, rule.arguments)}" if rule.arguments else ""
    first = f' (first in run "{earlier_run}")' if earlier_run else ""
    # An id with "@" belongs to a server's caller, and must not be shown to another caller.
    if earlier_run and earlier_run.startswith("@"):
        first = " (first in another run)"
    message = f"{_name(call)} was called more than once{same}{first}"
    return Violation("at_most_once", message, call.event_id)


def use_of(call: Event, rule: Once) -> bytes:
    """A key that is equal for two calls if `rule` allows only one of them."""
    return canonical(_values(call, rule.arguments))


def _run_check(check: Check, trace: Trace) -> list[Violation]:
    verdict = check(trace)
    if verdict is None or verdict is True:
        return []
    if verdict is False:
        verdict = "the check returned False"
    messages = [verdict] if isinstance(verdict, str) else verdict
    return [Violation(_check_name(check), str(message)) for message in messages if message]


def _check_name(check: Check) -> str:
    return str(getattr(check, "__name__", type(check).__name__))


def _name(event: Event) -> str:
    return event.tool_call.name if event.tool_call else ""


def is_known(call: Event, names: Sequence[str]) -> bool:
    """Whether the trace recorded these arguments of a call.

    Some frameworks record a single argument without its name. That counts if one name is asked for.
    """
    if call.detail("unnamed"):
        return len(names) <= 1 and not isinstance(_values(call, ["input"])[0], list)
    return not (names and call.detail("unrecorded"))


def _may_match(one: Event, other: Event, names: Sequence[str]) -> bool:
    """Whether two calls may have the same values for `names`.

    An unrecorded argument is given the benefit of the doubt, and `coverage` reports the gap.
    """
    if not (is_known(one, names) and is_known(other, names)):
        return True
    values, others = _values(one, names), _values(other, names)
    if one.detail("unnamed") or other.detail("unnamed"):  # a lone number is recorded as text
        return list(map(str, values)) == list(map(str, others))
    return values == others


def _values(event: Event, names: Sequence[str]) -> list[Any]:
    arguments = event.tool_call.input_parameters if event.tool_call else {}
    if event.detail("unnamed"):
        return [arguments.get("input") for _ in names]
    return [arguments.get(name) for name in names]


def _format_arguments(event: Event, names: Sequence[str]) -> str:
    values = _values(event, names)
    return ", ".join(f"{name}={value!r}" for name, value in zip(names, values, strict=True))
