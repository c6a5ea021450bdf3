"""The state of an analysis, and what the roles are shown of it."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

from covey._errors import UsageError
from covey._patterns.role_ports.pattern import State
from covey.notebook._bench import MAX_CELL_CHARACTERS, Bench, Cell, Effect, clip
from covey.notebook._plan import PLOT, Stage, Step, default_plan, kind_of

Part = TypeVar("Part", Stage, Step)


@dataclasses.dataclass
class Bug:
    """A cell that failed, and how far its repair has come."""

    code: str
    error: str
    analysis: str = ""
    new_version: str = ""


@dataclasses.dataclass
class Work:
    bench: Bench
    tables: dict[str, str] = dataclasses.field(default_factory=dict)
    stages: list[Stage] = dataclasses.field(default_factory=list)
    bug: Bug | None = None
    # Why the last attempt at this stage was given up.
    setback: str = ""
    replans: int = 0
    repairs: int = 0
    report: str = ""

    @property
    def stage(self) -> Stage:
        return _current(self.stages, "stage")

    @property
    def step(self) -> Step:
        return _current(self.stage.steps, "step")

    @property
    def step_cells(self) -> list[Cell]:
        return self.bench.cells[self.step.first_cell :]

    @property
    def latest(self) -> Effect:
        return next(cell.effect for cell in reversed(self.bench.cells) if cell.effect)

    @property
    def in_a_step(self) -> bool:
        steps = (step for stage in self.stages for step in stage.steps)
        return any(step.behaviours and not step.done for step in steps)

    def missing(self) -> list[str]:
        """The step's declared outputs that the kernel and its folder do not have."""
        effects = [cell.effect for cell in self.step_cells if cell.effect]
        if not effects:  # a name left by an earlier step is not this step's work
            return self.step.outputs
        present = {*effects[-1].variables, *effects[-1].files} - {PLOT}
        present |= {PLOT} if any(effect.plots for effect in effects) else set()
        return [name for name in self.step.outputs if name not in present]


def _current(parts: list[Part], kind: str) -> Part:
    if found := next((part for part in parts if not part.done), None):
        return found
    raise UsageError(f"an added role led to a state that needs an open {kind}, and none is open.")


def features(state: State) -> list[str]:
    """The part of the observation that the Bayesian network conditions on."""
    work: Work = state.data
    if work.bug is not None:
        return ["error", *["new version"] * bool(work.bug.new_version)]
    return ["outputs missing"] if work.in_a_step and work.missing() else []


def observe(state: State) -> str:
    """Every part has a bound of its own, so a large one cannot crowd out the others."""
    work: Work = state.data
    latest = work.latest
    fresh = {
        n: about for n, about in latest.variables.items() if about not in work.tables.get(n, "")
    }
    parts = [
        ("Goal", state.message, 2000),
        ("Data, already loaded (pd, np and plt are imported)", _listed(work.tables.items()), 5000),
        ("Progress", "\n".join(_progress(state, work)), 4000),
        ("Variables", _listed((n, clip(about, 400)) for n, about in fresh.items()), 3000),
        ("Files written", _listed((n, f"{size} bytes") for n, size in latest.files.items()), 600),
        ("The notebook ends", "\n\n".join(map(_shown, work.bench.cells[2:][-6:])), 6000),
        ("The last attempt was given up", work.setback, 600),
    ]
    if bug := work.bug:
        parts += [
            ("This cell failed, and its effects were undone", bug.code, MAX_CELL_CHARACTERS),
            ("Error", bug.error, 2100),
            ("Analysis", bug.analysis, 600),
            ("New version, not yet run", bug.new_version, 2000),
        ]
    own = ("planner", "worker")
    if said := next((m for m in state.moves[-4:][::-1] if m.text and m.role not in own), None):
        parts.append((f"The {said.role} said", said.text, 800))
    return "\n\n".join(f"## {title}\n{clip(text, size)}" for title, text, size in parts if text)


def _listed(items: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{name}: {about}" for name, about in items)


def _shown(cell: Cell) -> str:
    if cell.effect is None:
        return clip(cell.source, 400)
    return f"```python\n{clip(cell.source, 1200)}\n```\nOutput: {clip(cell.effect.text, 1200)}"


def _progress(state: State, work: Work) -> Iterator[str]:
    yield f"State: {state.name}"
    if not work.stages:
        kind = kind_of(state.message)
        yield f'Call complete_planning to take this "{kind}" plan, or plan stages of your own:'
        yield from (f"- {stage.title}: {stage.goal}" for stage in default_plan(kind))
        return
    yield "Stages: " + "; ".join(f"{s.title}{' (done)' * s.done}" for s in work.stages)
    if state.name == "IDLE" or all(stage.done for stage in work.stages):
        return
    stage = work.stage
    yield f"Stage: {stage.title}. {stage.goal} Outputs: {', '.join(stage.outputs)}"
    if stage.steps:
        yield "Its steps: " + "; ".join(f"{s.title}{' (done)' * s.done}" for s in stage.steps)
    if state.name == "STAGE_RUNNING":
        yield "Call complete_planning when its steps are planned. With none, it is done as one."
    elif not all(step.done for step in stage.steps):
        step = work.step
        yield f"Step: {step.title}. {step.goal} Outputs: {', '.join(step.outputs)}"
        if step.behaviours:
            yield f"Task {len(step.behaviours)}: {step.behaviours[-1].task}"
            yield f"Outputs still missing: {', '.join(work.missing()) or 'none'}"
            yield f"Repairs left: {work.bench.job.max_repairs - step.repairs}"
