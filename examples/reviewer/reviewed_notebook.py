"""A notebook in which a Reviewer must pass each step.

Usage: python reviewed_notebook.py DATA GOAL provider:model
"""

import asyncio
import sys

import covey

REVIEWER = {
    "before": "STEP_COMPLETED",
    "instructions": "Approve a step only if its prose follows from its outputs.",
    "actions": {"approve": "STEP_COMPLETED", "request_changes": "BEHAVIOR_RUNNING"},
}

if __name__ == "__main__":
    data, goal, model = sys.argv[1:]
    analysis = covey.notebook.analyse(
        data, goal=goal, out="reviewed.ipynb", model=model, roles={"reviewer": REVIEWER}
    )
    print(asyncio.run(analysis).output)
