"""Reading the samples in format-1/, and seeing their runs to the end."""

import gzip
import json
from pathlib import Path

import released

# For each run that can go on, the effects that it still has to make.
ENDINGS = {
    "completed": [],
    "failed": [],
    "approval": ["approval"],
    "question": ["Visa"],
    "doubt": [],
    "memory": [],
    "killed": [],
    "killed-idempotent": [],
    "killed-parallel": [],
    "reworded": ["again"],
    "team": ["team b"],
    "hedge": [],
}


def sample(name):
    path = Path(__file__).with_name("format-1") / f"{name}.json.gz"
    return json.loads(gzip.decompress(path.read_bytes()))


async def carry_on(group, run_id):
    """As a person who approves all, and tells the truth. It uses the request ids of back then."""
    result = await group.result(run_id)
    if result.status != "waiting":
        result = await group.resume(run_id)
    for _ in range(len(result.pending)):
        request = result.pending[0]
        if request.kind == "approval":
            result = await group.approve(run_id, request.id)
        elif request.kind == "question":
            result = await group.resolve(run_id, request.id, answer="Visa")
        else:
            done = request.arguments["what"] in released.ledger()
            result = await group.resolve(run_id, request.id, done=done)
    return result
