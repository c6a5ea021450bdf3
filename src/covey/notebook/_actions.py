"""The roles' actions. The first line of each docstring is what the model reads.

An action checks its arguments before it changes anything, and turns bad ones down with
`state.refuse`, which has the role asked again. An action's name and that first line are part of
the group's definition, so changing either makes stored runs count as changed.
"""

import re
from typing import Annotated

from covey._patterns.role_ports.pattern import State
from covey._runtime import Context
from covey.notebook._cells import MAX_CELL_CHARACTERS, Cell, headline
from covey.notebook._plan import Behaviour, Kind, Stage, Step, default_plan, suggested_kind
from covey.notebook._state import Analysis, Bug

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
    """Add a stage to a plan of your own. A simple question needs only one.

    Args:
        state: The run's state.
        title: Its heading.
        goal: What it is for.
        outputs: What must exist at its end.

    Returns:
        The next state.
    """
    analysis: Analysis = state.data
    if len(analysis.stages) >= MAX_STAGES:
        state.refuse(f"a plan has at most {MAX_STAGES} stages. Call complete_planning.")
    analysis.stages.append(Stage(_title(state, title), goal, _outputs(state, outputs)))
    return "IDLE"


def plan_step(state: State, title: str, goal: str, outputs: _Outputs) -> str:
    """Add a step to the current stage.

    Args:
        state: The run's state.
        title: Its heading.
        goal: What it is for.
        outputs: What must exist at its end.

    Returns:
        The next state.
    """
    steps = state.data.stage.steps
    if sum(not step.done for step in steps) >= MAX_STEPS_IN_A_STAGE:
        state.refuse(f"a stage has at most {MAX_STEPS_IN_A_STAGE} steps. Call complete_planning.")
    steps.append(Step(_title(state, title), goal, _outputs(state, outputs)))
    return "STAGE_RUNNING"


def complete_planning(
    state: State,
    kind: Annotated[Kind | None, "Which ready-made plan to take, if you planned no stage."] = None,
) -> str:
    """Finish planning the stages, or the current stage's steps, and start on them.

    Args:
        state: The run's state.
        kind: The ready-made plan to take, if no stage is planned.

    Returns:
        The next state.
    """
    analysis: Analysis = state.data
    if state.name == "IDLE":
        job = analysis.session.job
        kind = kind or suggested_kind(state.message, job)
        analysis.stages = analysis.stages or default_plan(kind, job.deliverables)
        # Whatever the plan, the files that the goal names are due at its end.
        final = analysis.stages[-1]
        final.outputs = list(dict.fromkeys([*final.outputs, *job.deliverables.files]))
        return "STAGE_RUNNING"
    stage = analysis.stage
    if all(step.done for step in stage.steps):
        stage.steps.append(Step(stage.title, stage.goal, []))
    # However the stage is divided, its own outputs are due at its end.
    last = stage.steps[-1]
    last.outputs = list(dict.fromkeys([*last.outputs, *stage.outputs]))
    return "STEP_RUNNING"


def delegate_task(ctx: Context, state: State, task: str) -> str:
    """Tell the Worker what to do for the current step.

    Args:
        ctx: The pattern's context.
        state: The run's state.
        task: The Worker's first task in this step.

    Returns:
        The next state.
    """
    analysis: Analysis = state.data
    stage, step, cells = analysis.stage, analysis.step, analysis.session.cells
    step.first_cell = len(cells)
    step.behaviours.append(Behaviour(task))
    if step is stage.steps[0]:
        cells.append(Cell(f"## {stage.title}"))
    if step.title != stage.title:
        cells.append(Cell(f"### {step.title}"))
    number = sum(each.done for each in analysis.stages) + 1
    analysis.session.place = (
        f"Stage {number} of {len(analysis.stages)} ({stage.title}), "
        f"step {sum(each.done for each in stage.steps) + 1} of {len(stage.steps)} ({step.title})"
    )
    ctx.progress(analysis.session.place)
    return "BEHAVIOR_RUNNING"


def add_text(state: State, text: str) -> str:
    """Add Markdown that says what comes next and why.

    Args:
        state: The run's state.
        text: The Markdown.

    Returns:
        The next state.
    """
    state.data.session.cells.append(Cell(_content(state, text)))
    return _worker_goes_on(state)


async def exec_code(ctx: Context, state: State, code: str) -> str:
    """Run a Python cell. It joins the notebook if it succeeds.

    Args:
        ctx: The pattern's context.
        state: The run's state.
        code: The cell, in a Markdown fence or not.

    Returns:
        The next state.

    Raises:
        Failure: No kernel with the accepted cells' state can be had.
    """
    analysis: Analysis = state.data
    if await _run(ctx, analysis, _code(state, code)):
        return _worker_goes_on(state)
    analysis.postponed, state.queued = state.queued, []
    return _after_failure(ctx, state)


def comment_result(state: State, text: str) -> str:
    """Say in Markdown what the outputs show, and hand your work in.

    Args:
        state: The run's state.
        text: The Markdown. In the last step, it is the run's answer.

    Returns:
        The next state.
    """
    analysis: Analysis = state.data
    if not any(cell.result for cell in analysis.step_cells):
        state.refuse("this step has no result yet. Call exec_code first.")
    analysis.session.cells.append(Cell(_content(state, text)))
    return "BEHAVIOR_RUNNING" if _worker_has_more(state) else "BEHAVIOR_COMPLETED"


def bug_analysis(state: State, cause: str) -> str:
    """Say why the cell failed, before you change it.

    Args:
        state: The run's state.
        cause: The reason, which is shown with the error from now on.

    Returns:
        The next state.
    """
    bug = _bug(state)
    if bug.analysis:
        state.refuse("this error is analysed already. Call update_code.")
    bug.analysis = _content(state, cause)
    return "BEHAVIOR_COMPLETED"


def update_code(state: State, code: str) -> str:
    """Write the whole of the failed cell again, corrected.

    Args:
        state: The run's state.
        code: The new version. It does not run yet.

    Returns:
        The next state.
    """
    bug = _bug(state)
    if bug.new_version:
        state.refuse("a new version is waiting. Call exec_new_version.")
    bug.new_version = _code(state, code)
    return "BEHAVIOR_COMPLETED"


async def exec_new_version(ctx: Context, state: State) -> str:
    """Run the corrected cell in place of the failed one.

    Args:
        ctx: The pattern's context.
        state: The run's state.

    Returns:
        The next state.

    Raises:
        Failure: No kernel with the accepted cells' state can be had.
    """
    analysis: Analysis = state.data
    code = _bug(state).new_version or state.refuse("there is no new version. Call update_code.")
    analysis.step.repairs += 1
    if not await _run(ctx, analysis, code):
        return _after_failure(ctx, state)
    analysis.repairs += 1
    return "BEHAVIOR_COMPLETED"


async def replace_cell(
    ctx: Context, state: State, number: Annotated[int, "Which code cell."], code: str
) -> str:
    """Write the whole of an earlier cell again, if it ran but is wrong. Later cells run again.

    Args:
        ctx: The pattern's context.
        state: The run's state.
        number: The code cell, counted from 1.
        code: Its new code.

    Returns:
        The next state.

    Raises:
        Failure: No kernel with the accepted cells' state can be had.
    """
    analysis: Analysis = state.data
    session, step = analysis.session, analysis.step
    cells = session.code_cells
    if not 1 <= number <= len(cells):
        state.refuse(f"the code cells are numbered from 1 to {len(cells)}.")
    if cells[number - 1].original:
        state.refuse("that cell is the user's. Have the Worker add a cell that corrects it.")
    if step.repairs >= session.job.max_repairs:
        state.refuse("this step has no repairs left.")
    code = _code(state, code)
    prose = [cell for cell in session.cells if not (cell.result or cell.original)]
    unsupported = [session.unsupported_in(cell.source) for cell in prose]
    step.repairs += 1
    analysis.failed_replacement = await session.replace(ctx, number, code, step.outputs) or ""
    if analysis.failed_replacement:
        return "BEHAVIOR_COMPLETED"
    analysis.repairs += 1
    for cell, before in zip(prose, unsupported, strict=True):
        if outdated := [n for n in session.unsupported_in(cell.source) if n not in before]:
            cell.source += (
                f"\n\n*A cell was corrected after this. Outdated: {'; '.join(outdated)}.*"
            )
    _drop_closing_comment(analysis)
    return "BEHAVIOR_COMPLETED"


def complete_reflection(
    ctx: Context,
    state: State,
    still_to_do: Annotated[str, "What the Worker must yet do. Empty if the step is done."] = "",
) -> str:
    """Give your verdict. The step completes only if its declared outputs exist.

    Args:
        ctx: The pattern's context.
        state: The run's state.
        still_to_do: The Worker's next task, to which covey's own checks may add.

    Returns:
        The next state.
    """
    analysis: Analysis = state.data
    if analysis.bug is not None:
        state.refuse("the cell still fails. Call update_code, then exec_new_version.")
    step, analysis.failed_replacement = analysis.step, ""
    if analysis.postponed and not still_to_do.strip():
        _resume_postponed(state)
        return "BEHAVIOR_RUNNING"
    task = " ".join(filter(None, [still_to_do.strip(), _still_due(analysis)]))
    if not task and (task := _answer_repair(analysis)):
        step.behaviours.append(Behaviour(task))  # beyond the bound: it never costs the step
        return "BEHAVIOR_RUNNING"
    if not task:
        return "STEP_COMPLETED"
    if len(step.behaviours) >= MAX_BEHAVIOURS_IN_A_STEP:
        return _plan_again(ctx, state, f"was not done after {len(step.behaviours)} tasks. {task}")
    step.behaviours.append(Behaviour(task))
    _resume_postponed(state)
    return "BEHAVIOR_RUNNING"


def _still_due(analysis: Analysis) -> str:
    """What covey's own checks say that the step lacks."""
    if missing := analysis.missing():
        return f"These outputs do not exist yet: {', '.join(missing)}."
    faults = analysis.latest.faults
    due = [
        f
        for name, f in faults.items()
        if analysis.in_the_last_step or name in analysis.step.outputs
    ]
    if due:
        return f"{' '.join(due)} Write it again."
    if analysis.session.cells[-1].result:
        return "Say what the last result shows, with comment_result."
    return ""


def _answer_repair(analysis: Analysis) -> str:
    """Withdraw an answer with numbers that no cell showed, once. Gives the Worker's task."""
    session = analysis.session
    if analysis.answer_sent_back or not analysis.in_the_last_step:
        return ""
    answer = session.cells[-1].source
    if not (numbers := session.unsupported_in(answer)):
        return ""
    analysis.answer_sent_back = True
    _drop_closing_comment(analysis)
    return (
        f"No cell has shown these numbers of your answer: {'; '.join(numbers):.500}. Print them in "
        f"a cell or leave them out, and answer again with comment_result. You said: {answer:.1500}"
    )


def _drop_closing_comment(analysis: Analysis) -> None:
    """Remove the prose after the step's last result, so that the Worker has to comment again."""
    if any(cell.result for cell in analysis.step_cells):
        while analysis.session.cells[-1].result is None:
            analysis.session.cells.pop()


def _resume_postponed(state: State) -> None:
    analysis: Analysis = state.data
    state.queued, analysis.postponed = [*analysis.postponed, *state.queued], []


async def _run(ctx: Context, analysis: Analysis, code: str) -> bool:
    error = (await analysis.session.run(ctx, code, analysis.step.outputs)).error
    analysis.bug = None if error is None else Bug(code, error)
    return analysis.bug is None


def _worker_has_more(state: State) -> bool:
    own = (exec_code.__name__, add_text.__name__, comment_result.__name__)
    return any(call.action in own for call in state.queued)


def _worker_goes_on(state: State) -> str:
    behaviour = state.data.step.behaviours[-1]
    behaviour.actions += 1
    spent = behaviour.actions >= MAX_ACTIONS_IN_A_BEHAVIOUR and not _worker_has_more(state)
    return "BEHAVIOR_COMPLETED" if spent else "BEHAVIOR_RUNNING"


def _after_failure(ctx: Context, state: State) -> str:
    analysis: Analysis = state.data
    repairs = analysis.step.repairs
    if repairs < analysis.session.job.max_repairs:
        return "BEHAVIOR_COMPLETED"
    error = headline(_bug(state).error)
    return _plan_again(ctx, state, f"still failed after {repairs} repairs: {error}")


def _plan_again(ctx: Context, state: State, why: str) -> str:
    """Drop the step with its cells, and the steps that were to follow it in its stage."""
    analysis: Analysis = state.data
    stage, step = analysis.stage, analysis.step
    analysis.given_up = f'the step "{step.title}" {why}'
    analysis.bug, analysis.failed_replacement = None, ""
    if analysis.replans >= analysis.session.job.max_replans:
        state.reason = (
            f"{analysis.given_up} (no new plans are left: max_replans is {analysis.replans})"
        )
        return "STOPPED"  # with the step's cells, for the unfinished notebook
    del analysis.session.cells[step.first_cell :]
    stage.steps = [each for each in stage.steps if each.done]
    # It is the Planner's turn next, so the Worker will be told that these calls did not run.
    _resume_postponed(state)
    analysis.replans += 1
    ctx.progress(f"Planning again, as {analysis.given_up}")
    return "STAGE_RUNNING"


def _bug(state: State) -> Bug:
    analysis: Analysis = state.data
    return analysis.bug or state.refuse("no cell has failed. Call complete_reflection.")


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
