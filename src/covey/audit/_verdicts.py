"""Collecting verdicts: over repeats, by vote, and kept on disk until the audit is complete."""

import contextlib
import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from covey._errors import UsageError
from covey._trace.graph import canonical
from covey.audit._judges import Judge, Verdict
from covey.audit._plan import Trial
from covey.audit._suite import Suite

_log = logging.getLogger("covey")

# Raise this when a planted value changes, so that no verdict on the old one is carried over.
_CACHE_VERSION = 1
_LARGEST_SOURCE = 10_000_000

_decode_batch = msgspec.json.Decoder(list[Verdict]).decode


def collect(
    judge: Judge,
    trials: Sequence[Trial],
    suite: Suite,
    repeats: int,
    cache: Path | None,
    progress: Callable[[int, int], None] | None,
) -> list[list[Verdict]]:
    """For each repeat, a verdict for each trial."""
    total, file = len(trials) * repeats, None
    if cache is not None and (sources := judge.sources()):
        file = cache / f"{_digest([sources[0], [case.case_id for case in suite.cases]])[:16]}.jsonl"
    with _cached_verdicts(file, lambda: _identity(judge, trials, suite)) as (earlier, log):
        verdicts = earlier[:total]
        if verdicts:
            _log.warning("carrying on an unfinished audit: %d of %d judged", len(verdicts), total)
        try:
            while len(verdicts) < total:
                for batch in judge.verdicts(trials[len(verdicts) % len(trials) :], suite):
                    verdicts += batch
                    if log:
                        log.write(msgspec.json.encode(batch) + b"\n")
                        log.flush()
                    if progress:
                        progress(len(verdicts), total)
        except UsageError as error:
            if not (log and 0 < len(verdicts) < total):
                if file:
                    file.unlink(missing_ok=True)
                raise
            raise UsageError(
                f"{error}\n{len(verdicts):,} of {total:,} verdicts are kept in {file}. The same "
                "command carries on from there, unless the evaluator or the suite has changed."
            ) from None
    return [verdicts[start : start + len(trials)] for start in range(0, total, len(trials))]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def _identity(judge: Judge, trials: Sequence[Trial], suite: Suite) -> bytes:
    """A hash of all that is known to affect the verdicts, so that a stale cache is ignored."""
    files = []
    for source in judge.sources()[1:]:
        with contextlib.suppress(OSError, ValueError):
            if (path := Path(source)).is_file() and path.stat().st_size < _LARGEST_SOURCE:
                files.append(hashlib.sha256(path.read_bytes()).hexdigest())
    own = [canonical(trial.edit.fields) for trial in trials] if suite.operators else None
    names = [trial.name for trial in trials]
    return _digest([_CACHE_VERSION, files, suite.tools, suite.cases, names, own]).encode()


@contextlib.contextmanager
def _cached_verdicts(
    file: Path | None, identify: Callable[[], bytes]
) -> Iterator[tuple[list[Verdict], IO[bytes] | None]]:
    """Give the verdicts saved in `file`, and the open file to append more to.

    The file is deleted once the block succeeds, so that a later audit never reuses a finished one.
    """
    if file is None:
        yield [], None
        return
    identity, earlier = identify(), []
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        log = file.open("a+b")
    except OSError as error:
        raise UsageError(f"{file}: cannot be written: {error.strerror}. Try --no-cache.") from None
    with log:
        log.seek(0)
        good = 0
        if log.readline() == identity + b"\n":
            good = log.tell()
            with contextlib.suppress(ValueError):  # a line that an interruption cut short
                while (line := log.readline()).endswith(b"\n"):
                    earlier += _decode_batch(line)
                    good += len(line)
        log.truncate(good)
        if not good:
            log.write(identity + b"\n")
        yield earlier, log
    file.unlink(missing_ok=True)


def vote(rounds: list[list[Verdict]]) -> tuple[list[Verdict], list[int]]:
    """Each trial's verdict, by a majority for each metric; and the trials with a split vote."""
    if len(rounds) == 1:
        return rounds[0], []
    decided, split = [], []
    majority = len(rounds) // 2 + 1
    for index, votes in enumerate(zip(*rounds, strict=True)):
        if len(set(votes)) > 1:
            split.append(index)
        metrics = next((v.metrics for v in votes if not v.errors), votes[0].metrics)
        failing = Counter(name for v in votes for name in v.failed)
        passing = Counter(
            name for v in votes for name in v.metrics if name not in (*v.failed, *v.errors)
        )
        failed = tuple(name for name in metrics if failing[name] >= majority)
        errors = tuple(name for name in metrics if max(failing[name], passing[name]) < majority)
        decided.append(Verdict(metrics, failed, errors))
    return decided, split
