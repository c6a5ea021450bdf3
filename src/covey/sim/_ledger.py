"""What really happened in the simulated world. It never takes the journal's word for that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from covey._checks.contract import Violation
from covey._runtime import AnyTool, Journal, Lineage, TurnInfo, entries, spell
from covey._trace.graph import ToolCall, canonical


class Applied(NamedTuple):
    call: ToolCall
    output: Any
    lineage: Lineage


class Ledger:
    def __init__(self) -> None:
        self.by_key: dict[str, Applied] = {}
        self.violations: list[Violation] = []
        self._alike: dict[tuple[str, bytes], list[Applied]] = {}

    def apply(
        self, turn: TurnInfo, tool: AnyTool, arguments: Mapping[str, Any], key: str, output: Any
    ) -> None:
        applied = Applied(ToolCall(tool.name, dict(arguments)), output, turn.lineage)
        values = arguments if tool.key is None else [arguments.get(name) for name in tool.key]
        alike = self._alike.setdefault((turn.run.id, canonical([tool.name, values])), [])
        if key in self.by_key or (alike and tool.key is not None):
            self._doubled(applied, "under one key")
        self.by_key[key] = applied
        alike.append(applied)

    def check_retries(self, run_id: str, journal: Journal) -> None:
        """Attempts at a task may together apply an effect as often as one of them asked for it."""
        for (run, _), alike in self._alike.items():
            for first in alike if run == run_id and len(alike) > 1 else ():
                attempts = [a for a in alike if _is_retry(first.lineage, a.lineage, journal)]
                if attempts:
                    asks = Counter(_askers(first.call, journal))
                    most = max(asks[each.lineage] for each in (first, *attempts))
                    if 1 + len(attempts) > max(most, 1):
                        self._doubled(first, "by two attempts at one task")

    def _doubled(self, applied: Applied, how: str) -> None:
        message = f"{spell(applied.call)} was applied twice, {how}"
        self.violations.append(Violation("double_effect", message))


def _askers(call: ToolCall, journal: Journal) -> Iterator[Lineage]:
    for entry in {**journal.ended, **journal.begun}.values():
        if isinstance(entry, entries.Began | entries.Called) and (made := entry.event.tool_call):
            if (made.name, made.input_parameters) == (call.name, call.input_parameters):
                yield entry.lineage


def _is_retry(first: Lineage, second: Lineage, journal: Journal) -> bool:
    for (task, attempt), (other_task, other_attempt) in zip(first, second, strict=False):
        if attempt != other_attempt:
            return task == other_task or _renamed_retry(attempt, other_attempt, journal)
    return False


def _renamed_retry(attempt: str, other: str, journal: Journal) -> bool:
    """Whatever the task is called, asking a member the same again after it failed is a retry."""
    ended = journal.ended.get(attempt)
    asks = {
        key: entry.event for key, entry in journal.begun.items() if type(entry) is entries.Asked
    }
    if not isinstance(ended, entries.Answered) or ended.event.status == "ok" or other not in asks:
        return False
    first, second = asks[attempt], asks[other]
    retried_properly = [ask.detail("task_id") for ask in asks.values()].count(
        first.detail("task_id")
    ) > 1
    return (
        not retried_properly
        and (first.target_agent_id, first.detail("message"))
        == (second.target_agent_id, second.detail("message"))
        and (second.started or 0) >= (ended.event.ended or 0)
    )
