"""The file that holds one failure, to run again. A stored format: add only optional fields."""

from pathlib import Path
from typing import Any

import msgspec

from covey._errors import UsageError, suggest
from covey._files import read_text, write_atomically
from covey.sim._fakes import Recording
from covey.sim._faults import FAULTS, Fault

FORMAT = 1
_MAX_BYTES = 50_000_000


class ReplayFile(msgspec.Struct, kw_only=True):
    covey_replay: int = FORMAT
    version: str
    group: str
    definition: str
    message: str
    # The runs after the first, each with its message and its conversation.
    later_runs: list[tuple[str, str | None]] = []
    together: bool = False
    facts: dict[str, Any] = {}
    conversation: str | None = None
    answer: str = "yes"
    may_repeat: list[str] = []
    unprotected: bool = False
    fakes: list[str] = []
    recording: Recording | None = None
    seed: int
    unanimous: bool = msgspec.field(default=False, name="plain")
    check: str
    # Whether the run was held against its twin. A file without this is judged as it was then.
    twin: bool = False
    faults: list[Fault]

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def read(cls, path: Path) -> "ReplayFile":
        try:
            data = msgspec.json.decode(read_text(path, max_bytes=_MAX_BYTES), type=dict[str, Any])
            if data.get("covey_replay") != FORMAT:
                kind = "is from a newer covey" if "covey_replay" in data else "is no replay file"
                raise UsageError(f"{path}: {kind}. `covey sim` writes one for each failure.")
            file = msgspec.convert(data, cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"{path}: cannot be read as a replay file: {error}") from None
        for fault in file.faults:
            if fault.name not in FAULTS:
                raise UsageError(f'{path}: no fault "{fault.name}". {suggest(fault.name, FAULTS)}')
            if fault.seconds < 0 or fault.occurrence < 1 or (fault.step or 0) < 0:
                raise UsageError(
                    f"{path}: in {fault.name}, occurrence starts at 1 and the others at 0."
                )
        return file
