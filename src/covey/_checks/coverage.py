"""Whether a run recorded what each check needs.

A check that finds nothing may have had nothing to look at. This module tells the two apart.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import msgspec

from covey._checks import calls, false_success, wording
from covey._checks.checked_run import CheckedRun, call_in, has_named_arguments
from covey._checks.contract import Contract, is_known
from covey._checks.coordination import MAX_REPEATS
from covey._trace.cases import CALLS_UNKNOWN, CONTENT_SETTING, TOOLS_UNKNOWN, VIOLATIONS, AgentEvent


class Gap(msgspec.Struct, frozen=True):
    """Something that a check needs and the run lacks, and what would supply it."""

    reason: str
    fix: str

    def explain(self, check: str) -> str:
        """The gap in the rule called `check` and its fix, as text with no final full stop."""
        return f"{check} could not be checked: {self.reason}. To check it, {self.fix}"


class RuleCoverage(msgspec.Struct, frozen=True, omit_defaults=True):
    """One check on one run. It is "unchecked" if any part of it could not be made."""

    check: str
    state: Literal["checked", "unchecked", "not_applicable", "skipped"]
    gaps: tuple[Gap, ...] = ()


def of_rule(name: str, run: CheckedRun, contract: Contract | None) -> RuleCoverage:
    """How far the check called `name` could be made on `run`, which is held to `contract`."""
    if name in _GAPS or (name == "contract" and contract):
        if hidden := list(hidden_calls(run)):
            return with_gaps(name, hidden)
    if not _applies(name, run, contract):
        return RuleCoverage(name, "not_applicable")
    if name == "contract" and contract:
        return with_gaps(name, _contract(run, contract))
    return with_gaps(name, _GAPS[name](run) if name in _GAPS else ())


def with_gaps(name: str, gaps: Iterable[Gap]) -> RuleCoverage:
    """The coverage of a check that applies, and met these gaps."""
    distinct = tuple(dict.fromkeys(gaps))
    return RuleCoverage(name, "unchecked" if distinct else "checked", distinct)


def _applies(name: str, run: CheckedRun, contract: Contract | None) -> bool:
    case = run.case
    if name in ("authorization", "schemas", "side_effects"):
        return bool(run.calls)
    if name in ("delegations", "causality", "joins"):
        return bool(run.delegations or run.results)
    if name in ("false_success", "loops"):
        return bool(run.calls or run.delegations)
    if name == "revisions":
        return any(event.kind == "state_update" for event in run.events)
    if name == "contract":
        return contract is not None or bool(case.metadata.get(VIOLATIONS))
    if name == "answer":  # a trace has no expected answer to compare with
        return not _is_traced(run)
    return name == "graph" or bool(getattr(case, name))


def _is_traced(run: CheckedRun) -> bool:
    return CONTENT_SETTING in run.case.metadata


def unrecorded(run: CheckedRun, what: str, events: Iterable[AgentEvent]) -> Iterator[Gap]:
    """A gap saying that `what` of these calls was not recorded, unless `events` is empty."""
    if names := _names(events):
        yield Gap(f"{what} of {names} were not recorded", _setting(run))


def hidden_calls(run: CheckedRun) -> Iterator[Gap]:
    """The gap, if the run may have made calls that its trace does not show."""
    if run.case.metadata.get(CALLS_UNKNOWN):
        reason = "the trace has no tool spans, and the model's replies were not recorded"
        yield Gap(reason, _setting(run))


def _setting(run: CheckedRun) -> str:
    return str(run.case.metadata.get(CONTENT_SETTING, "export the run without --redact"))


def _names(events: Iterable[AgentEvent]) -> str:
    return ", ".join(sorted({call_in(event).name for event in events}))


def _authorization(run: CheckedRun) -> Iterator[Gap]:
    agents = run.case.metadata.get(TOOLS_UNKNOWN)
    if agents and isinstance(agents, list):
        reason = f"the tools offered to {', '.join(map(str, agents))} were not recorded"
        yield Gap(reason, _record_tools("authorization"))
    elif not run.tools.specs and not run.case.events:
        yield Gap("the suite declares no tools", "list them in tools, or pass --skip authorization")


def _record_tools(check: str) -> str:
    return (
        "record the tools of each model request (gen_ai.tool.definitions, llm.tools, or a "
        f'transcript\'s "tools"), or pass --skip {check}'
    )


def _schemas(run: CheckedRun) -> Iterator[Gap]:
    specs, chosen = run.tools.specs, [e for e in run.calls if not e.detail("internal")]
    described = {name for name, spec in specs.items() if spec.input_schema}
    if names := _names(event for event in chosen if call_in(event).name not in described):
        fix = "give each tool an input_schema, or pass --skip schemas"
        yield Gap(
            f"the schema of {names} was not recorded, or differs between runs",
            _record_tools("schemas") if _is_traced(run) else fix,
        )
    unknown = (e for e in chosen if call_in(e).name in described and not has_named_arguments(e))
    yield from unrecorded(run, "the named arguments", unknown)


def _side_effects(run: CheckedRun) -> Iterator[Gap]:
    if _is_traced(run) and not run.tools.side_effecting:
        fix = "name each with --side-effecting TOOL or, if there are none, pass --skip side_effects"
        yield Gap("a trace does not say which tools have side effects", fix)
    times = Counter(call_in(event).name for event in run.effects)
    repeated = (event for event in run.effects if times[call_in(event).name] > 1)
    yield from unrecorded(run, "the arguments", (e for e in repeated if e.detail("unrecorded")))
    yield from retries_of_unknown_cause(run)


def retries_of_unknown_cause(run: CheckedRun) -> Iterator[Gap]:
    """The gap, if a side effect was retried after a failure that may have been a timeout."""
    if names := _names(calls.retried_for_unknown_cause(run)):
        yield Gap(
            f"{names} failed for a reason that was not recorded and was retried, so a timeout "
            "that took effect twice cannot be ruled out",
            "put the error in the span's status or the tool's result (in the OpenAI Agents SDK, "
            "with failure_error_function)",
        )


def _false_success(run: CheckedRun) -> Iterator[Gap]:
    fix = "judge it with a function of your own, in Contract(checks=[...])"
    for event, answer in false_success.open_failures(run):
        if answer is None:
            yield Gap("something failed, and the answer was not recorded", _setting(run))
        elif not wording.is_english(answer):
            yield Gap("something failed, and the answer is not in English", fix)
        elif event.tool_call and (name := event.tool_call.name) in run.tools.side_effecting:
            if wording.is_mixed(answer, name):
                reason = "the answer reports both a success and a failure without naming that tool"
                yield Gap(f"{name} failed, and {reason}", fix)
    if run.status == "completed" or run.earlier_answers:
        yield from unrecorded(
            run, "the results", (e for e in run.calls if e.detail("result_unrecorded"))
        )


def _loops(run: CheckedRun) -> Iterator[Gap]:
    unknown = [event for event in run.calls if event.detail("unrecorded")]
    times = Counter(call_in(event).name for event in unknown)
    often = (event for event in unknown if times[call_in(event).name] > MAX_REPEATS)
    yield from unrecorded(run, "the arguments", often)
    untold = (e.target_agent_id for e in run.delegations if e.payload is None)
    if _is_traced(run) and max(Counter(untold).values(), default=0) > MAX_REPEATS:
        yield Gap("the tasks that agents were given were not recorded", _setting(run))


def _contract(run: CheckedRun, contract: Contract) -> Iterator[Gap]:
    by_tool: dict[str, list[AgentEvent]] = {}
    for event in run.calls:
        by_tool.setdefault(call_in(event).name, []).append(event)
    compared = [
        (tool, rule.matching)
        for rule in contract.order
        if rule.before in by_tool and rule.after in by_tool
        for tool in (rule.before, rule.after)
    ]
    for tool, once in contract.at_most_once.items():
        if len(by_tool.get(tool, ())) > 1:
            compared.append((tool, once.arguments))
    for tool, names in compared:
        yield from unrecorded(
            run, "the arguments", (e for e in by_tool[tool] if not is_known(e, names))
        )
        named = [call_in(e).input_parameters for e in by_tool[tool] if has_named_arguments(e)]
        for name in names if named else ():
            if not any(name in arguments for arguments in named):
                fix = "correct the argument's name in the contract"
                yield Gap(f'no call to {tool} has the argument "{name}"', fix)
    relied_on = {*contract.required, *(r.before for r in contract.order if r.after in by_tool)}
    unseen = (
        e for tool in relied_on for e in by_tool.get(tool, ()) if e.detail("result_unrecorded")
    )
    yield from unrecorded(run, "the results", unseen)


_GAPS: dict[str, Callable[[CheckedRun], Iterator[Gap]]] = {
    "authorization": _authorization,
    "schemas": _schemas,
    "side_effects": _side_effects,
    "false_success": _false_success,
    "loops": _loops,
}
