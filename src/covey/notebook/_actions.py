"""The eleven actions. Each returns the next state, and its docstring is what the model reads."""

import re
from typing import Annotated

from covey._patterns.role_ports.pattern import State
from covey._runtime.context import Context
from covey.notebook._bench import MAX_CELL_CHARACTERS, Cell, headline
from covey.notebook._plan import Behaviour, Kind, Stage, Step, default_plan, kind_of
from covey.notebook._work import Bug, Work

MAX_STAGES = 8
MAX_STEPS_IN_A_STAGE = 6
MAX_BEHAVIOURS_IN_A_STEP = 5
MAX_ACTIONS_IN_A_BEHAVIOUR = 8
_MAX_OUTPUTS = 10

_Outputs = Annotated[
    list[str],
    'What must exist afterwards: Python variable names, file names, or "plot" for a shown figure.',
]
_OUTPUT = re.compile(r"[^\W\d]\w{0,60}|\w[\w/-]{0,100}\.\w{1,10}")
_FENCE = re.compile(r"\A```\w*\n(.*?)\n?```\Z", re.DOTALL)


def plan_stage(state: State, title: str, goal: str, outputs: _Outputs) -> str:
    """Add a stage to a plan of your own. A simple question needs only one."""
    work: Work = state.data
    if len(work.stages) >= MAX_STAGES:
        state.refuse(f"a plan has at most {MAX_STAGES} stages. Call complete_planning.")
    work.stages.append(Stage(_title(state, title), goal, _outputs(state, outputs)))
    return "IDLE"


def plan_step(state: State, title: str, goal: str, outputs: _Outputs) -> str:
    """Add a step to the current stage."""
    steps = state.data.stage.steps
    if sum(not step.done for step in steps) >= MAX_STEPS_IN_A_STAGE:
        state.refuse(f"a stage has at most {MAX_STEPS_IN_A_STAGE} steps. Call complete_planning.")
    steps.append(Step(_title(state, title), goal, _outputs(state, outputs)))
    return "STAGE_RUNNING"


def complete_planning(
    state: State,
    kind: Annotated[Kind | None, "Which ready-made plan to take, if you planned no stage."] = None,
) -> str:
    """Finish planning the stages, or the current stage's steps, and start on them."""
    work: Work = state.data
    if state.name == "IDLE":
        work.stages = work.stages or default_plan(kind or kind_of(state.message))
        return "STAGE_RUNNING"
    stage = work.stage
    if all(step.done for step in stage.steps):
        stage.steps.append(Step(stage.title, stage.goal, []))
    # However the stage is divided, its own outputs are due at its end.
    last = stage.steps[-1]
    last.outputs = list(dict.fromkeys([*last.outputs, *stage.outputs]))
    return "STEP_RUNNING"


def delegate_task(ctx: Context, state: State, task: str) -> str:
    """Tell the Worker what to do for the current step."""
    work: Work = state.data
    stage, step, cells = work.stage, work.step, work.bench.cells
    step.first_cell = len(cells)
    step.behaviours.append(Behaviour(task))
    if step is stage.steps[0]:
        cells.append(Cell(f"## {stage.title}"))
    if step.title != stage.title:
        cells.append(Cell(f"### {step.title}"))
    number = sum(each.done for each in work.stages) + 1
    ctx.progress(f"Stage {number} of {len(work.stages)}: {step.title}")
    return "BEHAVIOR_RUNNING"


def add_text(state: State, text: str) -> str:
    """Add Markdown that says what comes next and why."""
    state.data.bench.cells.append(Cell(_content(state, text)))
    return _worker_goes_on(state.data)


async def exec_code(ctx: Context, state: State, code: str) -> str:
    """Run a Python cell. It joins the notebook if it succeeds."""
    work: Work = state.data
    if await _run(ctx, work, _code(state, code)):
        return _worker_goes_on(work)
    return _after_failure(ctx, state)


def comment_result(state: State, text: str) -> str:
    """Say in Markdown what the outputs show, and hand your work in."""
    work: Work = state.data
    if not any(cell.effect for cell in work.step_cells):
        state.refuse("this step has no result yet. Call exec_code first.")
    work.bench.cells.append(Cell(_content(state, text)))
    return "BEHAVIOR_COMPLETED"


def bug_analysis(state: State, cause: str) -> str:
    """Say why the cell failed, before you change it."""
    bug = _bug(state)
    if bug.analysis:
        state.refuse("this error is analysed already. Call update_code.")
    bug.analysis = _content(state, cause)
    return "BEHAVIOR_COMPLETED"


def update_code(state: State, code: str) -> str:
    """Write the whole of the failed cell again, corrected."""
    bug = _bug(state)
    if bug.new_version:
        state.refuse("a new version is waiting. Call exec_new_version.")
    bug.new_version = _code(state, code)
    return "BEHAVIOR_COMPLETED"


async def exec_new_version(ctx: Context, state: State) -> str:
    """Run the corrected cell in place of the failed one."""
    work: Work = state.data
    code = _bug(state).new_version or state.refuse("there is no new version. Call update_code.")
    work.step.repairs += 1
    if not await _run(ctx, work, code):
        return _after_failure(ctx, state)
    work.repairs += 1
    return "BEHAVIOR_COMPLETED"


def complete_reflection(
    ctx: Context,
    state: State,
    still_to_do: Annotated[str, "What the Worker must yet do. Empty if the step is done."] = "",
) -> str:
    """Give your verdict. The step completes only if its declared outputs exist."""
    work: Work = state.data
    if work.bug is not None:
        state.refuse("the cell still fails. Call update_code, then exec_new_version.")
    step, missing = work.step, work.missing()
    tasks = [still_to_do.strip()]
    if missing:
        tasks.append(f"These outputs do not exist yet: {', '.join(missing)}.")
    elif work.bench.cells[-1].effect:
        tasks.append("Say what the last result shows, with comment_result.")
    if not any(tasks):
        return "STEP_COMPLETED"
    task = " ".join(filter(None, tasks))
    if len(step.behaviours) >= MAX_BEHAVIOURS_IN_A_STEP:
        return _plan_again(ctx, state, f"was not done after {len(step.behaviours)} tasks. {task}")
    step.behaviours.append(Behaviour(task))
    return "BEHAVIOR_RUNNING"


async def _run(ctx: Context, work: Work, code: str) -> bool:
    effect = await work.bench.run(ctx, code, work.step.outputs)
    work.bug = None if effect.error is None else Bug(code, effect.error)
    return work.bug is None


def _worker_goes_on(work: Work) -> str:
    behaviour = work.step.behaviours[-1]
    behaviour.actions += 1
    spent = behaviour.actions >= MAX_ACTIONS_IN_A_BEHAVIOUR
    return "BEHAVIOR_COMPLETED" if spent else "BEHAVIOR_RUNNING"


def _after_failure(ctx: Context, state: State) -> str:
    work: Work = state.data
    repairs = work.step.repairs
    if repairs < work.bench.job.max_repairs:
        return "BEHAVIOR_COMPLETED"
    error = headline(_bug(state).error)
    return _plan_again(ctx, state, f"still failed after {repairs} repairs: {error}")


def _plan_again(ctx: Context, state: State, why: str) -> str:
    """Drop the step with its cells, and the steps that were to follow it in its stage."""
    work: Work = state.data
    stage, step = work.stage, work.step
    work.setback = f'the step "{step.title}" {why}'
    del work.bench.cells[step.first_cell :]
    stage.steps = [each for each in stage.steps if each.done]
    work.bug = None
    if work.replans >= work.bench.job.max_replans:
        state.reason = f"{work.setback} (no new plans are left: max_replans is {work.replans})"
        return "STOPPED"
    work.replans += 1
    ctx.progress(f"Planning again, as {work.setback}")
    return "STAGE_RUNNING"


def _bug(state: State) -> Bug:
    work: Work = state.data
    return work.bug or state.refuse("no cell has failed. Call complete_reflection.")


def _content(state: State, text: str) -> str:
    if not 0 < len(text.strip()) <= MAX_CELL_CHARACTERS:
        state.refuse(f"give from 1 to {MAX_CELL_CHARACTERS:,} characters.")
    return text.strip()


def _code(state: State, code: str) -> str:
    return _FENCE.sub(r"\1", _content(state, code))


def _title(state: State, title: str) -> str:
    return " ".join(_content(state, title).split())[:100]


def _outputs(state: State, outputs: list[str]) -> list[str]:
    if not 0 < len(outputs) <= _MAX_OUTPUTS or not all(map(_OUTPUT.fullmatch, outputs)):
        state.refuse(
            f'declare from 1 to {_MAX_OUTPUTS} outputs, each like "scores", "scores.csv" or "plot".'
        )
    return outputs
