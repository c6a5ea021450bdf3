"""DeepEval metrics as an evaluator."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from covey._errors import UsageError, describe, missing_extra
from covey._trace.cases import AgentCase, ToolCallRecord, calls_of
from covey.audit._validation import require_distinct
from covey.audit._wire import plain

# Where metrics written for Mendmark look for the case's id and its graph. It gives no outcome.
_CASE_KEY = "mendmark_case_id"
_GRAPH_KEY = "mendmark_multi_agent"
_OUTCOME_KEY = "covey_outcome"


class DeepEval:
    """An evaluator made of DeepEval's metrics.

    Args:
        metrics: A function that returns new metric objects. It is called for each case, because a
            metric keeps its last score.

    Raises:
        UsageError: DeepEval is not installed, the function raises, or two metrics have one name.
    """

    def __init__(self, metrics: Callable[[], Iterable[Any]]) -> None:
        try:
            from deepeval import test_case
        except ImportError:
            raise missing_extra("deepeval", "A DeepEval suite") from None
        try:
            names = [_name(metric) for metric in metrics()]
        except (Exception, SystemExit) as error:
            raise UsageError(f"The metrics could not be made: {describe(error)}") from error
        require_distinct("metrics", names)
        self._types = test_case
        self.metrics = metrics
        self._given: dict[str, Any] = {}

    def __call__(self, case: AgentCase) -> dict[str, bool | Exception]:
        """Measure a case with every metric.

        Args:
            case: An original or a mutant.

        Returns:
            By each metric's name, whether the case passes, or the error that the metric gave.
        """
        results: dict[str, bool | Exception] = {}
        for metric in self.metrics():
            try:
                metric.measure(self._test_case(case))
                error = getattr(metric, "error", None)
                results[_name(metric)] = (
                    RuntimeError(error) if error else bool(metric.is_successful())
                )
            except Exception as error:
                results[_name(metric)] = error
        return results

    def _test_case(self, case: AgentCase) -> Any:
        def copy(value: Any) -> Any:
            return msgspec.json.decode(msgspec.json.encode(value))

        def calls(records: tuple[ToolCallRecord, ...]) -> list[Any]:
            return [self._types.ToolCall(**copy(record)) for record in records]

        whole = copy(plain(case))
        metadata = {**whole["metadata"], _CASE_KEY: case.case_id}
        if case.is_multi_agent:
            keys = ("root_agent_id", "agents", "events", "expected_events")
            metadata[_GRAPH_KEY] = {key: whole[key] for key in keys}
        if case.outcome:
            metadata[_OUTCOME_KEY] = whole["outcome"]
        fields = {
            "name": case.case_id,
            "input": case.input,
            "actual_output": case.actual_output,
            "expected_output": case.expected_output,
            "tools_called": calls(calls_of(case.events, case.tools_called)),
            "expected_tools": calls(calls_of(case.expected_events, case.expected_tools)),
            "metadata": metadata,
            "tags": list(case.tags),
        }
        if given := self._given.get(case.case_id):
            return given.model_copy(update=fields)
        return self._types.LLMTestCase(**fields)


class DeepEvalSuite(DeepEval):
    """The evaluator of a Python suite, whose cases may be DeepEval's own."""

    def adopt(self, given: Any, number: int) -> Any:
        """Convert an `LLMTestCase` to a case. Its other fields are restored for the metrics."""
        if not isinstance(given, self._types.LLMTestCase):
            return given

        def records(calls: Any) -> tuple[ToolCallRecord, ...]:
            return tuple(
                ToolCallRecord(
                    call.name, call.input_parameters or {}, call.output, call.description
                )
                for call in calls or ()
            )

        case_id = given.name or f"case-{number}"
        self._given[case_id] = given
        return AgentCase(
            case_id,
            given.input,
            given.actual_output or "",
            given.expected_output,
            records(given.tools_called),
            records(given.expected_tools),
            given.metadata or {},
            tuple(given.tags or ()),
        )


def _name(metric: Any) -> str:
    return str(getattr(metric, "__name__", type(metric).__name__))
