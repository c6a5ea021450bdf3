"""The state of an analysis: its plan, its cells, and any repair under way."""

import dataclasses
from typing import TypeVar

from covey._errors import UsageError
from covey._patterns.role_ports.pattern import QueuedCall
from covey.notebook._cells import Cell, CellResult
from covey.notebook._plan import PLOT, Stage, Step
from covey.notebook._session import Session

Part = TypeVar("Part", Stage, Step)


@dataclasses.dataclass
class Bug:
    """A cell that failed, and how far its repair has come."""

    code: str
    error: str
    analysis: str = ""
    new_version: str = ""


@dataclasses.dataclass
class Analysis:
    """The pattern's `state.data`. It follows from the journal alone, so a resume rebuilds it.

    Attributes:
        tables: Each input table as it was loaded, described.
        loaded_rows: How many rows each had before any role acted.
        doubts: Warnings of columns that may have loaded with the wrong type.
        postponed: The Worker's calls that came after a cell that failed. They wait for its repair.
        given_up: Why the last attempt at this stage was given up.
        failed_replacement: Why the last `replace_cell` was undone.
        answer_sent_back: Whether the answer has had its one repair.
        report: The run's output, once the notebook is written.
    """

    session: Session
    tables: dict[str, str] = dataclasses.field(default_factory=dict)
    loaded_rows: dict[str, int] = dataclasses.field(default_factory=dict)
    doubts: list[str] = dataclasses.field(default_factory=list)
    stages: list[Stage] = dataclasses.field(default_factory=list)
    bug: Bug | None = None
    postponed: list[QueuedCall] = dataclasses.field(default_factory=list)
    given_up: str = ""
    failed_replacement: str = ""
    answer_sent_back: bool = False
    replans: int = 0
    repairs: int = 0
    report: str = ""

    @property
    def stage(self) -> Stage:
        """The first stage that is not done."""
        return _current(self.stages, "stage")

    @property
    def step(self) -> Step:
        """That stage's first step that is not done."""
        return _current(self.stage.steps, "step")

    @property
    def step_cells(self) -> list[Cell]:
        """The cells that the current step has added."""
        return self.session.cells[self.step.first_cell :]

    @property
    def latest(self) -> CellResult:
        """The result of the last code cell, which describes the kernel as it is."""
        return next(cell.result for cell in reversed(self.session.cells) if cell.result)

    @property
    def in_a_step(self) -> bool:
        """Whether some step has been delegated, and is not done."""
        steps = (step for stage in self.stages for step in stage.steps)
        return any(step.behaviours and not step.done for step in steps)

    @property
    def in_the_last_step(self) -> bool:
        """Whether the current step's comment is the run's answer."""
        return self.stage is self.stages[-1] and self.step is self.stage.steps[-1]

    def missing(self) -> list[str]:
        """Check the step's declared outputs.

        Returns:
            Those that the kernel and its folder do not have.
        """
        results = [cell.result for cell in self.step_cells if cell.result]
        if not results:  # a name left by an earlier step is not this step's work
            return self.step.outputs
        due = self.session.job.deliverables.files
        files = (name for name, size in results[-1].files.items() if size or name not in due)
        present = {*results[-1].variables, *files} - {PLOT}
        present |= {PLOT} if any(result.plots for result in results) else set()
        return [name for name in self.step.outputs if name not in present]

    def resized_inputs(self) -> list[str]:
        """Compare the input tables with how they were loaded.

        Returns:
            A sentence for each whose variable no longer has its number of rows.
        """
        now = self.latest.rows
        return [
            f"`{name}` was loaded with {rows} rows, and cells have "
            + (f"left it with {now[name]}." if name in now else "replaced it.")
            for name, rows in self.loaded_rows.items()
            if now.get(name) != rows
        ]


def _current(parts: list[Part], kind: str) -> Part:
    if found := next((part for part in parts if not part.done), None):
        return found
    raise UsageError(f"an added role led to a state that needs an open {kind}, and none is open.")
