"""`simulate` and `replay`: their arguments, checked and turned into a search."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from covey._errors import UsageError, require_names, require_number
from covey._parallel import spread
from covey._runtime import Group, RunRequest, group_spec, service_of
from covey._threads import blocking
from covey.sim._fakes import Fakes, Recording
from covey.sim._faults import select
from covey.sim._replay_file import ReplayFile
from covey.sim._report import Report
from covey.sim._search import Search
from covey.sim._trial import Setup, requests_for

DEFAULT_SEEDS, DEFAULT_BUDGET = 1000, 100_000
_MOST_RUNS = 100


def simulate(
    group: Group,
    message: str | Sequence[str] | None = None,
    *,
    seeds: int | None = None,
    first_seed: int = 0,
    together: bool = False,
    exhaustive: int | None = None,
    budget: int | None = None,
    min_completed: float | None = None,
    may_repeat: Sequence[str] = (),
    unprotected: bool = False,
    fakes: Mapping[Any, Any] | None = None,
    from_run: str | None = None,
    faults: Sequence[str] | None = None,
    facts: Mapping[str, Any] | None = None,
    deps: Any = None,
    conversation: str | Sequence[str | None] | None = None,
    answer: str = "yes",
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Callable[[int], object] | None = None,
) -> Report:
    """Run a group once for each seed, under that seed's faults. Its store is never written.

    Args:
        group: What to run.
        message: What each run is asked. A list is several runs on one store, in that order.
        seeds: How many runs, under faults drawn at random: 1,000, or none with `exhaustive`.
        first_seed: The first run's seed.
        together: Start all of the messages at once, so that their runs interleave.
        exhaustive: Try every set of up to this many faults.
        budget: The most sets that `exhaustive` may try. Left out, 100,000.
        min_completed: Fail if a smaller share of the runs complete, from 0 to 1. Runs that the
            person denied or cancelled do not count. It also tries every single fault.
        may_repeat: The names of tools, state and memory blocks that a retry is allowed to use
            again, such as a booking that is undone between the tries, or a count of attempts.
        unprotected: Run it as it would run without covey. The only faults are crashes, and after
            each the run starts again from the top, with nothing stored.
        fakes: Maps a tool to a function of its arguments or to a result; an agent to a script, as
            for `ScriptedModel`; and any other member to a function of `message`. A name may
            stand for its tool or member.
        from_run: The id of a recorded run. It supplies the message, and any answer that has no
            fake.
        faults: The names in `FAULTS`, or kinds such as "tool", to draw from. Left out, all.
        facts: As for `Group.run`.
        deps: As for `Group.run`.
        conversation: As for `Group.run`. A list has one for each message.
        answer: What the person says to `ask_person`.
        jobs: Processes on this machine. The results are the same with any number.
        scheduler: A Dask scheduler's address, for many machines.
        progress: Called with the number of runs made.

    Returns:
        The failures, each shrunk to the fewest faults, and what was never reached.

    Raises:
        UsageError: An argument is wrong, or nothing in the group can suffer `faults`.

    Examples:
        >>> report = simulate(group, "Refund ch_104", seeds=200)  # doctest: +SKIP
        >>> assert report.passed  # doctest: +SKIP
    """
    if seeds is None:
        seeds = 0 if exhaustive else DEFAULT_SEEDS
    if exhaustive is not None:
        require_number("exhaustive", exhaustive, least=1, whole=True)
    require_number("seeds", seeds, least=0 if exhaustive else 1, whole=True)
    require_number("first_seed", first_seed, whole=True)
    require_number("jobs", jobs, least=1, whole=True)
    if budget is not None:
        require_number("budget", budget, least=1, whole=True)
        if exhaustive is None:
            raise UsageError("budget bounds an exhaustive search. Give exhaustive too, or seeds.")
    if min_completed is not None:
        require_number("min_completed", min_completed)
        if min_completed > 1:
            raise UsageError(f"min_completed is a share, such as 0.5, not {min_completed}.")
    names, allowed = select(faults), frozenset(require_names("may_repeat", may_repeat))
    if unprotected:
        if faults and not set(names) <= set(select(["process"])):
            raise UsageError("unprotected tries only crashes. Leave faults out, or give process.")
        names = select(faults or ["process"])
    _require_group(group)
    recording = None
    if from_run is not None:
        record, journal = blocking(service_of(group).get(from_run))
        if record.group != group.name:
            raise UsageError(f'Run "{from_run}" belongs to "{record.group}", not this group.')
        message = record.opening.message if message is None else message
        facts = record.opening.facts if facts is None else facts
        recording = Recording.of(journal)
    asked = _pair_up(message, conversation, together)
    spec = group_spec(group)
    stand_ins = Fakes(spec, fakes or {}, recording or Recording())
    setup = Setup(
        spec,
        requests_for(asked),
        together,
        stand_ins,
        facts or {},
        deps,
        answer,
        allowed,
        unprotected,
    )
    workers = functools.partial(spread, jobs=jobs, scheduler=scheduler)
    search = Search(setup, recording)
    if not search.calibrate(first_seed):
        return search.report(())
    search.try_seeds(range(first_seed, first_seed + seeds), names, workers, progress)
    if exhaustive or min_completed is not None:
        search.try_all_sets(exhaustive or 1, budget or DEFAULT_BUDGET, names, workers, progress)
    search.shrink_failures()
    if min_completed is not None:
        search.require_completed(min_completed)
    if faults and not search.has_place_for(names):
        raise UsageError(
            f"Nothing in this group is affected by the faults {', '.join(faults)}, so the seeds "
            "test nothing. Choose others."
        )
    return search.report(names)


def _pair_up(
    message: str | Sequence[str] | None,
    conversation: str | Sequence[str | None] | None,
    together: bool,
) -> list[tuple[str, str | None]]:
    """Each run's message and conversation."""
    messages: list[Any] = list(message) if isinstance(message, list | tuple) else [message]
    if not messages or None in messages:
        raise UsageError("Give a message, or a recorded run to take it from.")
    if len(messages) > _MOST_RUNS:
        raise UsageError(f"At most {_MOST_RUNS} messages share a store, not {len(messages):,}.")
    if together and len(messages) < 2:
        raise UsageError("together takes two or more messages. They may be the same one twice.")
    is_listed = isinstance(conversation, list | tuple)
    names: list[Any] = list(conversation or ()) if is_listed else [conversation] * len(messages)
    if len(names) != len(messages):
        raise UsageError(
            f"There are {len(messages)} messages and {len(names)} conversations. Give one "
            "conversation for all, or one for each message."
        )
    for text, name in zip(messages, names, strict=True):
        request = RunRequest(message=text, conversation=name)
        request.check()
        request.check_size()
    return list(zip(messages, names, strict=True))


def replay(
    group: Group,
    path: str | os.PathLike[str],
    *,
    fakes: Mapping[Any, Any] | None = None,
    deps: Any = None,
) -> Report:
    """Run one saved failure again, with exactly its faults.

    Args:
        group: The group that failed, or a fixed version of it.
        path: The file that `Finding.save` wrote.
        fakes: The same as when it was found.
        deps: As for `Group.run`.

    Returns:
        A report of that one run.

    Raises:
        UsageError: The file is not a replay, belongs to another group, or needs fakes that are
            missing.
    """
    file = ReplayFile.read(Path(path))
    _require_group(group)
    if file.group != group.name:
        raise UsageError(f'{path}: was made for the group "{file.group}", not "{group.name}".')
    spec, asked = group_spec(group), [(file.message, file.conversation), *file.later_runs]
    stand_ins = Fakes(spec, fakes or {}, file.recording or Recording())
    setup = Setup(
        spec,
        requests_for(asked),
        file.together,
        stand_ins,
        file.facts,
        deps,
        file.answer,
        frozenset(file.may_repeat),
        file.unprotected,
    )
    stand_ins.chooses_by_attempt = not file.twin
    search = Search(setup, file.recording)
    lacking = {*stand_ins.tools, *spec.everyone}.intersection(file.fakes).difference(
        stand_ins.faked
    )
    if lacking:
        raise UsageError(
            f"{path}: was made with fakes for {', '.join(sorted(lacking))}. Give them again, or "
            "it would not be the same run."
        )
    if file.definition != spec.digest:
        search.notes.append("This replay was made for another definition of the group.")
    if file.version != version("covey"):
        search.notes.append(f"This replay was made by another version of covey ({file.version}).")
    search.replay(file)
    return search.report(())


def _require_group(group: object) -> None:
    if not isinstance(group, Group):
        raise UsageError(
            f"A simulation takes a covey.Group, not {group!r:.80}. To simulate one agent, "
            'use covey.Group("name", covey.RoundRobin(), [agent]).'
        )
