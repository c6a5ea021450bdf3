"""What a notebook run is asked to do. It is kept as the run's facts, so any process can resume.

Stores hold these field names. A new field needs a default, which is what earlier runs then have.
"""

from typing import Any

import msgspec

from covey._errors import require_number, require_seconds

# The journal looks a model's reply up by the message that it answered. So any change to the roles'
# messages needs a new version, and runs of older versions must keep getting the old messages.
VERSION = 2
# From version 2, a run's first step writes its version to this state, so its trace shows it.
VERSION_KEY = "notebook_version"


class Source(msgspec.Struct, frozen=True):
    """A data file: where it is, how the notebook names it, and the code for each table in it.

    `loaded` means that the notebook being continued has the cells that read it. Runs of
    version 1 have a `sha256` in place of the `checksum`.
    """

    path: str
    relative: str
    tables: dict[str, str]
    checksum: str = ""
    sha256: str = ""
    loaded: bool = False


class Deliverables(msgspec.Struct, frozen=True):
    """What the goal asks for, besides an answer.

    Attributes:
        files: Those that the cells must write.
        predictions: Those of the files that hold predictions for the test table.
        test: The variable of the input table to predict for.
        sample: The variable of the input table that shows how a submission looks.
    """

    files: tuple[str, ...] = ()
    predictions: tuple[str, ...] = ()
    test: str | None = None
    sample: str | None = None


class Earlier(msgspec.Struct, frozen=True):
    """The notebook being continued, as it was when the run began, without its outputs."""

    path: str
    cells: list[dict[str, Any]]
    metadata: dict[str, Any]


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """A run's data, goal and limits. `analyse` describes the options."""

    sources: tuple[Source, ...]
    out: str
    sandbox: bool
    cell_timeout: float
    memory_mb: int
    max_repairs: int
    max_replans: int
    deliverables: Deliverables = Deliverables()
    earlier: Earlier | None = None
    version: int = 1

    def __post_init__(self) -> None:
        require_seconds("cell_timeout", self.cell_timeout)
        require_number("memory_mb", self.memory_mb, least=1024, whole=True)
        require_number("max_repairs", self.max_repairs, whole=True)
        require_number("max_replans", self.max_replans, whole=True)

    @property
    def tables(self) -> dict[str, str]:
        """The pandas call that reads each input table, by its variable."""
        return {name: call for source in self.sources for name, call in source.tables.items()}
