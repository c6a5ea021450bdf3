"""Stages hold steps, and steps hold behaviours. Two plans are ready made."""

import dataclasses
import re
from typing import Literal

from covey.notebook._job import Deliverables, Job

Kind = Literal["prediction", "question"]

# As a declared output, this is a figure that one of the step's cells shows.
PLOT = "plot"

_PREDICTION = re.compile(
    r"\b(predict|forecast|classif(y|ier)|regress|(build|train|fit)\b.{0,30}\bmodel)", re.IGNORECASE
)


@dataclasses.dataclass
class Behaviour:
    """One task given to the Worker, up to the Reflector's verdict on it."""

    task: str
    actions: int = 0


@dataclasses.dataclass
class Step:
    """A part of a stage. `first_cell` is the index at which its cells begin."""

    title: str
    goal: str
    outputs: list[str]
    behaviours: list[Behaviour] = dataclasses.field(default_factory=list)
    repairs: int = 0
    first_cell: int = 0
    done: bool = False


@dataclasses.dataclass
class Stage:
    """A part of the plan. Its `outputs` are due at the end of its last step."""

    title: str
    goal: str
    outputs: list[str]
    steps: list[Step] = dataclasses.field(default_factory=list)
    done: bool = False


_PLANS: dict[Kind, list[tuple[str, str, list[str]]]] = {
    "question": [
        ("Answer", "Compute the answer and show it, with a plot if one helps.", ["answer"]),
    ],
    "prediction": [
        (
            "Look at the data",
            "Find the target, the types, and missing, repeated or impossible values. Keep a "
            "summary of them.",
            ["overview"],
        ),
        (
            "Clean",
            "Hold out test rows first, with a fixed seed, or the latest rows if time matters. "
            "Write prepare(), whose arguments are the cleaning choices. Whatever it learns, it "
            "learns from the training rows alone.",
            ["prepare", "train", "test"],
        ),
        ("Explore", "Plot how the target varies with the features, on training rows.", [PLOT]),
        (
            "Model against a baseline",
            "Fit a trivial baseline and a model. Compare them by cross-validation on the training "
            "rows.",
            ["baseline", "model"],
        ),
        (
            "Score on held-out rows",
            "Score the baseline and the model on the test rows, once, with one metric.",
            ["baseline_score", "model_score"],
        ),
        (
            "Check stability",
            "Refit under at least two other reasonable cleaning choices, and tabulate the scores. "
            "Say whether the conclusion holds under them all.",
            ["stability"],
        ),
    ],
}


def kind_of(goal: str) -> Kind:
    """Guess a goal's kind from its English wording.

    Args:
        goal: The user's goal.

    Returns:
        "prediction" if it seems to ask for one.
    """
    return "prediction" if _PREDICTION.search(goal) else "question"


def suggested_kind(goal: str, job: Job) -> Kind:
    """Choose the ready-made plan that the Planner is shown. It may take the other.

    Args:
        goal: The user's goal.
        job: The run's job.

    Returns:
        The goal's kind. A follow-up is a question, as its notebook has done the groundwork.
    """
    return "question" if job.earlier else kind_of(goal)


def default_plan(kind: Kind, due: Deliverables) -> list[Stage]:
    """Make a ready-made plan.

    Args:
        kind: Which.
        due: The run's deliverables.

    Returns:
        Its stages.
    """
    stages = [Stage(title, goal, list(outputs)) for title, goal, outputs in _PLANS[kind]]
    if kind == "prediction" and due.test is not None:
        # The plan's own "train" and "test" would take the place of the input tables.
        clean, score = stages[1], stages[4]
        clean.outputs = ["prepare"]
        clean.goal = clean.goal.replace("test rows first", "labelled rows first, as `holdout`")
        score.goal = score.goal.replace("the test rows", "`holdout`")
    return stages
