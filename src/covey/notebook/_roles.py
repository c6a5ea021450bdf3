"""The notebook as a `RolePorts`: its states, its three roles, and how a run opens and ends."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import Failure, UsageError
from covey._patterns.role_ports.pattern import RolePorts, State
from covey._runtime import Context
from covey._stored_names import stored_as
from covey.notebook import _actions as actions
from covey.notebook import _prose as prose
from covey.notebook._document import files_folder
from covey.notebook._job import VERSION_KEY, Job
from covey.notebook._observation import features, observe, plots
from covey.notebook._opening import open_notebook
from covey.notebook._session import Session, Spending
from covey.notebook._state import Analysis


def _offer(*functions: Callable[..., Any], states: Sequence[str] = ()) -> dict[str, Any]:
    """Declare actions, each described to the model by its docstring's first line."""
    return {
        each.__name__: {
            "to": stored_as(each.__name__)(each),  # journals hold that name anyway
            "description": (each.__doc__ or "").partition("\n")[0],
            "states": list(states),
        }
        for each in functions
    }


_ROLES: dict[str, Mapping[str, Any]] = {
    "planner": {
        "instructions": "You plan a data analysis in a Jupyter notebook: first its stages, then "
        "each stage's steps, then a task for each step. Plan no more than the goal needs.",
        "actions": {
            **_offer(actions.plan_stage, states=["IDLE"]),
            **_offer(actions.plan_step, states=["STAGE_RUNNING"]),
            **_offer(actions.complete_planning, states=["IDLE", "STAGE_RUNNING"]),
            **_offer(actions.delegate_task, states=["STEP_RUNNING"]),
        },
        "on_prose": prose.of_planner,
    },
    "worker": {
        "instructions": "You write a Jupyter notebook for a reader. Do the task in short Python "
        "cells that create the step's outputs under exactly their names. pandas, numpy, "
        "matplotlib and scikit-learn are installed; there is no network. Fix every random seed. "
        "End with comment_result, and quote only numbers that a cell has shown.",
        "actions": _offer(actions.exec_code, actions.add_text, actions.comment_result),
        "on_prose": prose.of_worker,
    },
    "reflector": {
        "instructions": "You check the Worker's cells. If one failed: bug_analysis, update_code, "
        "then exec_new_version. If an earlier cell ran but is wrong: replace_cell. Otherwise judge "
        "whether the step's goal is met, with complete_reflection.",
        "actions": _offer(
            actions.bug_analysis,
            actions.update_code,
            actions.exec_new_version,
            actions.replace_cell,
            actions.complete_reflection,
        ),
        "on_prose": prose.of_reflector,
    },
}


def make_pattern(more_roles: Mapping[str, Mapping[str, Any]], spending: Spending) -> RolePorts:
    """Declare the notebook's pattern.

    Args:
        more_roles: The user's own roles.
        spending: Says what a run has spent so far.

    Returns:
        The pattern. It reads its `Job` from the run's facts.

    Raises:
        UsageError: An added role has a name that is taken, or comes before no state.
    """
    for name, role in more_roles.items():
        if name in _ROLES or "before" not in role:
            raise UsageError(
                f'role "{name}": an added role needs a new name, and the state that it comes '
                'before, such as "before": "STEP_COMPLETED".'
            )
    return RolePorts(
        "IDLE",
        states={
            "IDLE": "planner",
            "STAGE_RUNNING": "planner",
            "STEP_RUNNING": "planner",
            "BEHAVIOR_RUNNING": "worker",
            "BEHAVIOR_COMPLETED": "reflector",
        },
        automatic={"STEP_COMPLETED": _next_step, "STAGE_COMPLETED": _next_stage},
        roles={**_ROLES, **more_roles},
        end=["DONE"],
        fail=["STOPPED"],
        setup=functools.partial(_open, spending),
        observe=observe,
        attach=plots,
        features=features,
        answer=_report,
        max_steps=10_000,  # the plan's own bounds and max_turns come first
    )


@stored_as("open")
@contextlib.asynccontextmanager
async def _open(spending: Spending, ctx: Context, state: State) -> AsyncIterator[Analysis]:
    job = msgspec.convert(dict(ctx.facts), Job)
    if job.version > 1:
        await ctx.set_state(VERSION_KEY, job.version, scope="conversation")
    if job.deliverables.files:
        ctx.progress(f"The run must write: {', '.join(job.deliverables.files)}")
    with contextlib.closing(Session(job, state.message, ctx.run_id, spending)) as session:
        analysis = Analysis(session)
        try:
            await open_notebook(ctx, analysis, state.message)
            yield analysis
        except BaseException as error:  # also a cancellation, and a wait for a person
            if not analysis.report:
                why = str(error) if isinstance(error, Failure) else "the run was stopped."
                session.keep_unfinished(why)
            raise


@stored_as("next_step")
def _next_step(state: State) -> str:
    analysis: Analysis = state.data
    analysis.step.done, analysis.given_up = True, ""
    return "STAGE_COMPLETED" if analysis.stage.steps[-1].done else "STEP_RUNNING"


@stored_as("next_stage")
async def _next_stage(ctx: Context, state: State) -> str:
    analysis: Analysis = state.data
    analysis.stage.done = True
    if not analysis.stages[-1].done:
        return "STAGE_RUNNING"
    session, out = analysis.session, Path(analysis.session.job.out)
    saved = await session.save(ctx)
    if saved.error:
        state.reason = saved.error
        return "STOPPED"
    lines = [
        session.cells[-1].source,  # a step always ends in prose
        f"Wrote {out}. Its {len(session.code_cells)} code cells ran from top to bottom in a fresh "
        f"kernel. Cells repaired: {analysis.repairs}. Steps planned again: {analysis.replans}.",
    ]
    if saved.files:
        lines.append(f"The files that it writes are in {files_folder(out)}.")
    lines += [f"Note: {note}" for note in analysis.resized_inputs()]
    lines += [f"Warning: {warning}" for warning in [*session.warnings, *saved.warnings]]
    analysis.report = "\n\n".join(lines)
    return "DONE"


@stored_as("report")
def _report(state: State) -> str:
    analysis: Analysis = state.data
    return analysis.report
