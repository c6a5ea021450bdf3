"""An evaluator in any language: a process that reads a batch of cases and writes its verdicts."""

import contextlib
import itertools
import logging
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Annotated

import msgspec

from covey._errors import UsageError, require_number, require_seconds
from covey._trace.cases import Name
from covey.audit._judges import Verdict
from covey.audit._plan import Trial
from covey.audit._suite import Suite
from covey.audit._wire import Encoder

_log = logging.getLogger("covey")

_MAX_RESPONSE_BYTES = 256_000_000
_STDERR_BYTES = 4000
_BUFFER_BYTES = 1 << 18
# An allowance for the JSON around each case, and around the batch.
_FRAME_BYTES = 64


class _Result(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: Name
    passed: bool
    score: float | None = None
    reason: str | None = None
    error: Name | None = None


class _Evaluation(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    evaluation_id: str
    results: msgspec.Raw


class _Response(msgspec.Struct, forbid_unknown_fields=True):
    schema_version: str
    evaluations: list[_Evaluation]


_decode_results = msgspec.json.Decoder(Annotated[list[_Result], msgspec.Meta(min_length=1)]).decode


class _EvaluatorError(Exception):
    """What the evaluator did wrong."""


class Command:
    """An evaluator that is a program. docs/audit-formats.md has what it reads and writes.

    Args:
        command: The command line. It is split as a shell would split it, and run without a shell,
            once for each batch.
        timeout: How many seconds the program may take for one batch.
        batch_size: The most cases in a batch.
        maximum_request_bytes: The most bytes in a batch.

    Raises:
        UsageError: The command or a limit is not usable.
    """

    def __init__(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 60,
        batch_size: int | None = None,
        maximum_request_bytes: int = 64_000_000,
    ) -> None:
        try:
            words = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise UsageError(f"The evaluator command cannot be split: {error}.") from None
        if not words:
            raise UsageError(
                'The evaluator command is empty. Give one such as "python evaluate.py".'
            )
        require_seconds("The evaluator's timeout", timeout)
        require_number("The maximum request size", maximum_request_bytes, least=1, whole=True)
        if batch_size is not None:
            require_number("The batch size", batch_size, least=1, whole=True)
        self.command = [str(word) for word in words]
        self.timeout = timeout
        self.batch_size = batch_size
        self.maximum_request_bytes = maximum_request_bytes


class CommandJudge:
    """Runs a `Command`, batch by batch."""

    adapter = "json-command"

    def __init__(self, command: Command) -> None:
        self._words = command.command
        self._timeout = min(command.timeout, threading.TIMEOUT_MAX)
        self._batch_size = command.batch_size
        self._max_bytes = command.maximum_request_bytes
        self._warned = False

    def sources(self) -> list[str]:
        return [shlex.join(self._words), *self._words]

    def verdicts(self, trials: Sequence[Trial], suite: Suite) -> Iterator[list[Verdict]]:
        batches = _Batches(trials, suite.schema_version, self._batch_size, self._max_bytes)
        # A file, used again for each batch, costs far less than a pipe, whose every write has to
        # wake the reader. It has no name, so nothing else can open it and none is left behind.
        with tempfile.TemporaryFile() as stdin:
            for number in itertools.count(1):
                if not batches.left:
                    return
                _fill(stdin, batches)
                yield self._batch(number, stdin, suite.schema_version, batches.names)

    def _batch(
        self, number: int, stdin: IO[bytes], version: str, names: list[str]
    ) -> list[Verdict]:
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                self._run(stdin, stdout, stderr)
                return self._read(stdout, version, names)
            except _EvaluatorError as broken:
                stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - _STDERR_BYTES))
                said = stderr.read().decode(errors="replace").strip()
                raise UsageError(
                    f"On batch {number}, the evaluator `{shlex.join(self._words)}` {broken}"
                    + (f"\nIts standard error:\n{said}" if said else "")
                ) from None

    def _run(self, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]) -> None:
        try:
            process = subprocess.Popen(
                self._words, stdin=stdin, stdout=stdout, stderr=stderr, process_group=0
            )
        except OSError as error:
            raise _EvaluatorError(f"could not be started: {error.strerror}.") from None
        late = threading.Event()

        def stop(overdue: bool = True) -> None:
            if overdue:
                late.set()
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(self._timeout, stop)
        timer.start()
        try:
            process.wait()
        finally:
            timer.cancel()
            if process.returncode is None:
                stop(overdue=False)
                process.wait()
        if late.is_set():
            raise _EvaluatorError(
                f"did not finish in {self._timeout:g} s. If it is only slow, raise "
                "--evaluator-timeout or set --evaluator-batch-size."
            )
        if (code := process.returncode) != 0:
            raise _EvaluatorError(
                f"exited with {code}." if code > 0 else f"was ended by signal {-code}."
            )

    def _read(self, stdout: IO[bytes], version: str, names: list[str]) -> list[Verdict]:
        if stdout.seek(0, os.SEEK_END) > _MAX_RESPONSE_BYTES:
            raise _EvaluatorError(f"wrote more than {_MAX_RESPONSE_BYTES:,} bytes.")
        stdout.seek(0)
        data = stdout.read().removeprefix(b"\xef\xbb\xbf")
        try:
            response = msgspec.json.decode(data, type=_Response)
        except (ValueError, RecursionError) as error:
            raise _EvaluatorError(
                f"did not write one response and nothing else: {error}. Send logs to standard "
                f"error. Its output began {data[:120].decode(errors='replace')!r} and ended "
                f"{data[-60:].decode(errors='replace')!r}."
            ) from None
        if response.schema_version != version:
            raise _EvaluatorError(
                f'answered with schema_version "{response.schema_version}", not "{version}".'
            )
        if len(response.evaluations) != len(names):
            raise _EvaluatorError(
                f"gave {len(response.evaluations)} evaluations for {len(names)} cases."
            )
        known: dict[bytes, Verdict] = {}
        verdicts = []
        for index, evaluation in enumerate(response.evaluations):
            if evaluation.evaluation_id != f"evaluation-{index}":
                raise _EvaluatorError(
                    f'put "{evaluation.evaluation_id}" in place of "evaluation-{index}".'
                )
            results = bytes(evaluation.results)
            if results not in known:
                known[results] = self._verdict(results, names[index])
            verdicts.append(known[results])
        return verdicts

    def _verdict(self, data: bytes, case: str) -> Verdict:
        try:
            results = sorted(_decode_results(data), key=lambda result: result.name)
        except ValueError as error:
            raise _EvaluatorError(f"gave malformed results for {case}: {error}.") from None
        metrics = tuple(result.name for result in results)
        if len(set(metrics)) < len(metrics):
            raise _EvaluatorError(f"gave two results with the same name for {case}.")
        for result in results:
            if result.error and result.passed:
                raise _EvaluatorError(f'both passed "{result.name}" and gave an error, for {case}.')
            if result.error and not self._warned:
                self._warned = True
                _log.warning("on %s, the evaluator gave the error: %.300r", case, result.error)
        failed = tuple(result.name for result in results if not (result.passed or result.error))
        return Verdict(metrics, failed, tuple(result.name for result in results if result.error))


def _fill(file: IO[bytes], batches: "_Batches") -> None:
    """Write the next batch to `file` piece by piece, so that it is never all in memory."""
    try:
        with open(file.fileno(), "wb", buffering=_BUFFER_BYTES, closefd=False) as writer:
            writer.seek(0)
            batches.write_next(writer.write)
            writer.truncate()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
    except OSError as error:
        raise UsageError(
            f"A request cannot be written in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
            "to another folder, or lower --evaluator-maximum-request-bytes."
        ) from None


class _Batches:
    """Splits trials into requests. `names` are those of the batch that was last written."""

    def __init__(
        self, trials: Sequence[Trial], version: str, most_cases: int | None, most_bytes: int
    ) -> None:
        self._trials = trials
        self._version = version
        self._most_cases = most_cases
        self._most_bytes = most_bytes
        self.left = len(trials)
        self.names: list[str] = []

    def write_next(self, write: Callable[[bytes], object]) -> None:
        self.names = names = list[str]()
        size, lead, encoder = _FRAME_BYTES, b"", None
        write(b'{"schema_version":"%b","evaluations":[' % self._version.encode())
        first = len(self._trials) - self.left
        for index in range(min(self.left, self._most_cases or self.left)):
            trial = self._trials[first + index]
            if encoder is None or encoder.case is not trial.original:
                encoder = Encoder(trial.original)
            head, events, tail = encoder.pieces(trial.edit)
            size += len(head) + len(events) + _FRAME_BYTES
            if size > self._most_bytes:
                if names:
                    break
                raise UsageError(
                    f'Case "{trial.original.case_id}" alone takes {size:,} bytes. '
                    "Raise --evaluator-maximum-request-bytes."
                )
            write(b'%b{"evaluation_id":"evaluation-%d","case":' % (lead, index))
            write(head)
            write(events)
            lead = tail + b"},"
            names.append(trial.name)
        write(lead[:-1] + b"]}")
        self.left -= len(names)
