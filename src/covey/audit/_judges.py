"""Evaluators that run in this process, behind the one interface that the audit uses."""

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from covey._checks.builtin import Checker
from covey._errors import UsageError, describe
from covey._parallel import spread
from covey._trace.cases import AgentCase
from covey._trace.graph import canonical
from covey.audit._plan import Trial
from covey.audit._suite import Suite

_log = logging.getLogger("covey")

# One task for a worker process is about this many events' worth of checking.
_EVENTS_PER_TASK = 200_000

_Waiter = Callable[[Awaitable[Any]], Any]


class Verdict(NamedTuple):
    """The names of the metrics, of those that failed, and of those that could not be judged."""

    metrics: tuple[str, ...]
    failed: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()


class Judge(Protocol):
    """An evaluator, as the audit calls it. `adapter` names its kind in the report."""

    adapter: str

    def sources(self) -> list[str]:
        """For the cache: a name for the evaluator, then its files. Empty means no caching."""

    def verdicts(self, trials: Sequence[Trial], suite: Suite) -> Iterator[list[Verdict]]:
        """The verdicts in order, a batch at a time."""


class BuiltIn:
    """The built-in checks as an evaluator. Each check is a metric."""

    adapter = "built-in"

    def __init__(self, skip: Collection[str], jobs: int) -> None:
        self._skip = tuple(skip)
        self._jobs = jobs

    def sources(self) -> list[str]:
        return []

    def verdicts(self, trials: Sequence[Trial], suite: Suite) -> Iterator[list[Verdict]]:
        tools, contract, skip = suite.tools, suite.contract, self._skip

        def work(task: list[Trial]) -> list[Verdict]:
            checker = Checker(tools, contract, skip)
            already: dict[str, tuple[str, ...]] = {}
            verdicts = []
            for trial in task:
                case_id = trial.original.case_id
                if case_id not in already:
                    found = (broken.check for broken in checker.violations(trial.original))
                    already[case_id] = tuple(dict.fromkeys(found))
                # One check that newly fails settles it, so the rest are not run.
                known = already[case_id]
                new = next(
                    (v.check for v in checker.violations(trial.case) if v.check not in known), None
                )
                verdicts.append(Verdict(checker.names, (*known, new) if new else known))
            return verdicts

        return spread(work, _tasks(trials), jobs=self._jobs)


def _tasks(trials: Sequence[Trial]) -> Iterator[list[Trial]]:
    task, size = [], 0
    for trial in trials:
        task.append(Trial(trial.name, trial.original, trial.edit))
        size += 10 + len(trial.original.events)
        if size > _EVENTS_PER_TASK and len(task) > 100:
            yield task
            task, size = [], 0
    yield task


class Function:
    """A function of a case that gives a bool, or a bool for each named metric."""

    def __init__(self, function: Callable[[AgentCase], Any], adapter: str, defined_by: Any) -> None:
        self._function = function
        self.adapter = adapter
        while isinstance(defined_by, functools.partial):
            defined_by = defined_by.func
        self._code = defined_by if inspect.isroutine(defined_by) else type(defined_by)
        self._warned = False

    def sources(self) -> list[str]:
        code = self._code
        line = getattr(getattr(code, "__code__", None), "co_firstlineno", 0)
        file = getattr(inspect.getmodule(code), "__file__", None)
        return [f"{code.__module__}.{code.__qualname__}:{line}", file or ""]

    def verdicts(self, trials: Sequence[Trial], suite: Suite) -> Iterator[list[Verdict]]:
        before = canonical(suite.cases)
        with _event_loop() as wait_for:
            for trial in trials:
                yield [self._verdict(trial, wait_for)]
        if canonical(suite.cases) != before:
            raise UsageError("The evaluator changed a case in place. Copy what you change.")

    def _verdict(self, trial: Trial, wait_for: _Waiter) -> Verdict:
        try:
            answer = self._function(trial.case)
            if inspect.isawaitable(answer):
                answer = wait_for(answer)
        except Exception as error:
            answer = error
        except SystemExit as stop:  # left alone, sys.exit(0) would read as a gate that passed
            answer = RuntimeError(f"it called sys.exit({stop.code!r})")
        named = answer if isinstance(answer, Mapping) else {"evaluator": answer}
        if not named or not all(isinstance(each, bool | Exception) for each in named.values()):
            raise UsageError(
                f"An evaluator returns True, False, or a dict of them, not {answer!r:.80}."
            )
        errors = sorted(str(name) for name, each in named.items() if isinstance(each, Exception))
        if errors and not self._warned:
            self._warned = True
            first = next(each for each in named.values() if isinstance(each, Exception))
            _log.warning("on %s, the evaluator raised %s", trial.name, describe(first))
        failed = sorted(str(name) for name, each in named.items() if each is False)
        return Verdict(tuple(sorted(map(str, named))), tuple(failed), tuple(errors))


@contextlib.contextmanager
def _event_loop() -> Iterator[_Waiter]:
    """One loop for all calls of an async evaluator, whose clients may be bound to their loop."""
    runner = asyncio.Runner()
    if asyncio._get_running_loop() is None:
        with contextlib.closing(runner):
            yield lambda answer: runner.run(_awaited(answer))
        return
    # This thread already runs a loop, as in Jupyter or an async test, and cannot run a second.
    with ThreadPoolExecutor(1) as thread:
        try:
            yield lambda answer: thread.submit(runner.run, _awaited(answer)).result()
        finally:
            thread.submit(runner.close).result()


async def _awaited(answer: Awaitable[Any]) -> Any:
    return await answer
