"""What a notebook run is asked to do. It is kept as the run's facts, so any process can resume."""

import msgspec

from covey._errors import require_number, require_seconds


class Source(msgspec.Struct, frozen=True):
    """A data file: where it is, how the notebook names it, and the code for each table in it."""

    path: str
    relative: str
    sha256: str
    tables: dict[str, str]


class Job(msgspec.Struct, frozen=True, kw_only=True):
    sources: tuple[Source, ...]
    out: str
    sandbox: bool
    cell_timeout: float
    memory_mb: int
    max_repairs: int
    max_replans: int

    def __post_init__(self) -> None:
        require_seconds("cell_timeout", self.cell_timeout)
        require_number("memory_mb", self.memory_mb, least=1024, whole=True)
        require_number("max_repairs", self.max_repairs, whole=True)
        require_number("max_replans", self.max_replans, whole=True)
