"""Whatever the model does, a run ends in a stated way. The kernel here is a stand-in, for speed."""

import asyncio
import random

import pytest

import covey
from covey.notebook._cells import CellResult
from covey.notebook._session import Saved, Session
from covey.testing import ScriptedModel, call

NAMES = ["answer", "overview", "prepare", "train", "test", "baseline", "model"]


async def execute(self, ctx, before, code, outputs):
    if code == "fails":
        return CellResult("Error: " + "e" * 1900)
    made = {} if code == "makes nothing" else dict.fromkeys([*outputs, *NAMES], "x" * 2000)
    return CellResult(text="t" * 2000, plots=1, variables=made, functions=["f" * 500] * 60)


async def check_and_save(self, out: str) -> Saved:
    assert "fails" not in [cell.source for cell in self.cells]
    assert self.cells[-1].result is None
    return Saved()


@pytest.mark.slow
def test_random_actions_always_end_within_bounds(analysis, monkeypatch):
    monkeypatch.setattr(Session, "_execute", execute)
    monkeypatch.setattr(Session, "_check_and_save", check_and_save)
    endings, taken = set(), set()
    for seed in range(40):
        chance = random.Random(seed)

        def any_call(request, chance=chance):
            tool = chance.choice(request.tools)
            values = {
                "code": chance.choice(["fails", "makes nothing", "works", "works"]),
                "outputs": chance.choice([["answer"], ["plot", "a.csv"], ["not a name"]]),
                "number": chance.randint(0, 5),
            }
            wordy = "word 12 " * chance.choice([1, 950])
            return call(tool.name, **{n: values.get(n, wordy) for n in tool.schema["required"]})

        def reply(request, chance=chance, any_call=any_call):
            assert len(request.messages[-1].text) < 55_000
            return [any_call(request) for _ in range(chance.choice([0, 1, 1, 1, 3]))] or "Prose."

        result = asyncio.run(
            covey.notebook.analyse(
                analysis.data,
                goal="Predict it" if seed % 8 == 0 else "How much?",
                out=analysis.out,
                model=ScriptedModel(reply),
                sandbox=False,
                max_repairs=seed % 3,
                limits=covey.Limits(max_turns=150, retries=12),
            )
        )
        endings.add(result.error.code if result.error else "completed")
        taken |= {response.action.name for response in result.responses if response.action}
    assert {"completed", "STOPPED"} <= endings <= {"completed", "STOPPED", "BAD_REPLY", "MAX_TURNS"}
    assert len(taken) == 12
