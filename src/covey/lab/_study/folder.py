"""A study's files: study.json describes the study, and episodes.jsonl has a line per episode."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from covey._errors import UsageError
from covey._files import read_text
from covey.lab._study.spec import BUDGET_MS

MANIFEST, JOURNAL = "study.json", "episodes.jsonl"
NOMINAL = "none"  # the injection_id of an episode with no injection
MAX_BYTES = 500_000_000
_MAX_LINE_BYTES = 10_000_000

Shape = TypeVar("Shape")


class Record(msgspec.Struct, frozen=True):
    """One episode, with its metrics under dotted names. `key` is a hash of all its inputs."""

    key: str
    method_id: str
    scale_id: str
    injection_id: str
    intensity: float
    seed: int
    figures: dict[str, float | None]
    model: str = ""
    cpu_ms_per_step: float | None = None
    access: str = ""  # as in coordination.comm


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    study_id: str
    version: str = ""
    defences: bool | None = None
    baseline: str | None = None
    budget_ms: float = BUDGET_MS
    risk_of: dict[str, str]
    risks: list[str] = []
    claims: dict[str, dict[str, str]]
    skipped: dict[str, str] = {}
    keys: list[str] = []
    conditions: list[str] = []  # what all methods had in common, in sentences
    caveats: list[str] = []


def decode(data: str | bytes, shape: type[Shape], place: Any) -> Shape:
    """Decode JSON as the type `shape`. Raises UsageError, starting with `place`, on failure."""
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"{place}: is damaged, or was not written by covey lab: {error}."
        ) from None


def read_manifest(folder: Path) -> Manifest:
    """Read study.json. Raises UsageError if the folder does not hold a study."""
    if not (path := folder / MANIFEST).exists():
        raise UsageError(f"{folder}: has no {MANIFEST}. Give the --out folder of a study.")
    return decode(read_text(path, max_bytes=MAX_BYTES), Manifest, path)


def read_journal(folder: Path) -> Iterator[tuple[Record, int]]:
    """Yield each record and the offset of its end. An unfinished last line is skipped."""
    if not (path := folder / JOURNAL).is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
            if line.strip() and (line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                yield decode(line, Record, f"{path}: line {number}"), file.tell()
