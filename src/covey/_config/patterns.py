"""The `pattern`, `contract` and `limits` keys. Their keys are the classes' keyword arguments."""

import inspect
from collections.abc import Sequence
from typing import Any

from covey._checks.contract import Contract
from covey._config.table import Table
from covey._detectors.monitor import Liveness
from covey._errors import suggest
from covey._importing import import_object
from covey._patterns.contract_net import ContractNet
from covey._patterns.dynamic import Dynamic
from covey._patterns.handoff import Handoff
from covey._patterns.pipeline import Pipeline
from covey._patterns.role_ports.pattern import RolePorts
from covey._patterns.round_robin import RoundRobin
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._patterns.supervisor import Supervisor
from covey._patterns.voting import Voting
from covey._runtime import Limits, Member

PATTERNS: dict[str, Any] = {
    "supervisor": Supervisor,
    "round_robin": RoundRobin,
    "pipeline": Pipeline,
    "voting": Voting,
    "dynamic": Dynamic,
    "handoff": Handoff,
    "sleeptime": Sleeptime,
    "contract_net": ContractNet,
    "role_ports": RolePorts,
}
_RULE_TABLES = ("delegation_rules", "voting_rules")


def make_pattern(group: Table, members: Sequence[Member]) -> Any:
    if "pattern" not in group:
        raise group.error('pattern is missing. Add, say, pattern = { type = "round_robin" }.')
    given = group.data["pattern"]
    table = (
        group.inside({"type": given}, "pattern")
        if isinstance(given, str)
        else group.table("pattern")
    )
    name = table.text("type")
    by_letters = {known.replace("_", ""): kind for known, kind in PATTERNS.items()}
    kind = by_letters.get("".join(filter(str.isalpha, name.casefold())))
    if ":" in name:
        kind = _import(table, name)
    elif kind is None:
        raise table.error(f'no type "{name}". {suggest(name, PATTERNS)}')

    options = {key: value for key, value in table.data.items() if key != "type"}
    for rules in _RULE_TABLES:
        if rules in options and rules in inspect.signature(kind).parameters:
            options = {**options, **table.table(rules).data}
            del options[rules]
    if kind is Supervisor and "leader" not in options:
        if leaders := [member.name for member in members if member.role == "supervisor"]:
            options["leader"] = leaders[0]
    if kind is Dynamic and ":" in table.get("selector", str, ""):
        options["selector"] = _import(table, options["selector"])
    if kind is Sleeptime:
        _import_for_sleeptime(table, options)
    if not isinstance(kind, type):  # a pattern that the user's module has already made
        Table(options, table.file, table.place).allow([])
        return kind
    return construct(kind, Table(options, table.file, table.place))


def _import_for_sleeptime(table: Table, options: dict[str, Any]) -> None:
    notify = table.get("notify", str, "")
    if ":" in notify and "://" not in notify:
        options["notify"] = _import(table, notify)
    evaluators = table.table("evaluators")
    named = {
        "pattern_name": dict(table.table("patterns").data),
        "evaluator": {name: _import(table, evaluators.text(name)) for name in evaluators.data},
    }
    for trigger in table.tables("triggers", "trigger"):
        for key, known in named.items():
            if ":" in (name := trigger.table("condition").get(key, str, "")):
                known[name] = _import(trigger, name)
    options.update(patterns=named["pattern_name"] or None, evaluators=named["evaluator"] or None)


def make_contract(group: Table) -> Contract | None:
    if "contract" not in group:
        return None
    table = group.table("contract")
    checks = [_import(table, reference) for reference in table.texts("checks")]
    contract: Contract = construct(
        Contract, Table({**table.data, "checks": checks}, table.file, table.place)
    )
    return contract


def make_liveness(group: Table) -> Liveness | bool | None:
    if not isinstance(group.data.get("liveness"), dict):
        return group.get("liveness", bool, False) if "liveness" in group else None
    table = group.table("liveness")
    data = dict(table.data)
    if ":" in table.get("detector", str, ""):
        data["detector"] = _import(table, data["detector"])
    liveness: Liveness = construct(Liveness, Table(data, table.file, table.place))
    return liveness


def make_limits(*owners: Table) -> Limits | None:
    """Later tables' limits win."""
    limits = None
    given: dict[str, Any] = {}
    for table in (owner.table("limits") for owner in owners if "limits" in owner):
        given.update(table.data)
        limits = construct(Limits, Table(given, table.file, table.place))
    return limits


def construct(kind: type, table: Table) -> Any:
    parameters = inspect.signature(kind).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        table.allow(parameters)
    for name, parameter in parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.default is parameter.empty and name not in table:
            raise table.error(f"{name} is missing.")
        if parameter.annotation in (bool, str):
            table.get(name, parameter.annotation, None)
    with table.locating_errors():
        try:
            return kind(**table.data)
        except (TypeError, AttributeError) as error:
            raise table.error(f"a value is of the wrong kind: {error}") from error


def _import(table: Table, reference: str) -> Any:
    with table.locating_errors():
        return import_object(reference, table.file.parent)
