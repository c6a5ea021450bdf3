"""Stages hold steps, and steps hold behaviours. Two plans are ready made."""

import dataclasses
import re
from typing import Literal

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
    title: str
    goal: str
    outputs: list[str]
    behaviours: list[Behaviour] = dataclasses.field(default_factory=list)
    repairs: int = 0
    first_cell: int = 0
    done: bool = False


@dataclasses.dataclass
class Stage:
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
    """A first guess from English wording. The Planner is shown it, and may choose the other."""
    return "prediction" if _PREDICTION.search(goal) else "question"


def default_plan(kind: Kind) -> list[Stage]:
    return [Stage(title, goal, list(outputs)) for title, goal, outputs in _PLANS[kind]]
