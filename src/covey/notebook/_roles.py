"""The notebook as a `RolePorts`: its states, its three roles, and how a run opens and ends."""

import contextlib
import re
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import Failure, UsageError
from covey._patterns.role_ports.pattern import RolePorts, State
from covey._runtime.context import Context
from covey.notebook import _actions as actions
from covey.notebook._bench import Bench, Cell, clip, files_folder, headline
from covey.notebook._inside import ENDS_IN_A_TOTAL
from covey.notebook._job import Job
from covey.notebook._work import Work, features, observe

_IMPORTS = """\
import random

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

random.seed(0)
np.random.seed(0)"""

_ROLES: dict[str, Mapping[str, Any]] = {
    "planner": {
        "instructions": "You plan a data analysis in a Jupyter notebook: first its stages, then "
        "each stage's steps, then a task for each step. Plan no more than the goal needs.",
        "actions": {
            "plan_stage": {"to": actions.plan_stage, "states": ["IDLE"]},
            "plan_step": {"to": actions.plan_step, "states": ["STAGE_RUNNING"]},
            "complete_planning": {
                "to": actions.complete_planning,
                "states": ["IDLE", "STAGE_RUNNING"],
            },
            "delegate_task": {"to": actions.delegate_task, "states": ["STEP_RUNNING"]},
        },
    },
    "worker": {
        "instructions": "You write a Jupyter notebook for a reader. Do the task in short Python "
        "cells that create the step's outputs under exactly their names. pandas, numpy, "
        "matplotlib and scikit-learn are installed; there is no network. Fix every random seed. "
        "End with comment_result, and quote only numbers that a cell has shown.",
        "actions": [actions.exec_code, actions.add_text, actions.comment_result],
    },
    "reflector": {
        "instructions": "You check the Worker's cells. If one failed: bug_analysis, update_code, "
        "then exec_new_version. Otherwise judge whether the step's goal is met, with "
        "complete_reflection.",
        "actions": [
            actions.bug_analysis,
            actions.update_code,
            actions.exec_new_version,
            actions.complete_reflection,
        ],
    },
}


def make_pattern(more_roles: Mapping[str, Mapping[str, Any]]) -> RolePorts:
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
        setup=_open,
        observe=observe,
        features=features,
        answer=_report,
        max_steps=10_000,  # the plan's own bounds and max_turns come first
    )


@contextlib.asynccontextmanager
async def _open(ctx: Context, state: State) -> AsyncIterator[Work]:
    job = msgspec.convert(dict(ctx.facts), Job)
    with contextlib.closing(Bench(job)) as bench:
        work = Work(bench)
        # The goal is the user's text, and must not turn into Markdown or mathematics.
        title = re.sub(r"([\\`*_\[\]<>#$&~|])", r"\\\1", " ".join(state.message.split()))
        bench.cells.append(Cell(f"# {title}"))
        if error := (await bench.run(ctx, _IMPORTS)).error:
            raise Failure(f"the kernel cannot import its libraries: {headline(error)}", "KERNEL")
        for source in job.sources:
            for name, call in source.tables.items():
                effect = await bench.run(ctx, f"{name} = {call}\n{name}.head()", [name])
                if effect.variables.get(name, "").endswith(ENDS_IN_A_TOTAL):
                    drop = f"{name} = {name}.iloc[:-1]  # the last row is a total, not data"
                    effect = await bench.run(ctx, f"{drop}\n{name}.head()", [name])
                if effect.error:
                    reason = f"{source.relative}: cannot be read: {headline(effect.error)}"
                    raise Failure(reason, "BAD_DATA")
                work.tables[name] = f"{effect.variables[name]}\n{clip(effect.text, 1000)}"
        yield work


def _next_step(state: State) -> str:
    work: Work = state.data
    work.step.done, work.setback = True, ""
    return "STAGE_COMPLETED" if work.stage.steps[-1].done else "STEP_RUNNING"


async def _next_stage(ctx: Context, state: State) -> str:
    work: Work = state.data
    work.stage.done = True
    if not work.stages[-1].done:
        return "STAGE_RUNNING"
    out = Path(work.bench.job.out)
    saved = await work.bench.save(ctx, out)
    if saved.error:
        state.reason = saved.error
        return "STOPPED"
    lines = [
        work.bench.cells[-1].source,  # a step always ends in prose
        f"Wrote {out}. Its {len(work.bench.code)} code cells ran from top to bottom in a fresh "
        f"kernel. Cells repaired: {work.repairs}. Steps planned again: {work.replans}.",
    ]
    if saved.files:
        lines.append(f"The files that it writes are in {files_folder(out)}.")
    if saved.changed:
        lines.append(
            f"Warning: code cells {', '.join(map(str, saved.changed))} gave other output the "
            "second time, so numbers in the prose may not match."
        )
    work.report = "\n\n".join(lines)
    return "DONE"


def _report(state: State) -> str:
    work: Work = state.data
    return work.report
