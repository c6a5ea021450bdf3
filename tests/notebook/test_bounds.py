"""Whatever the model does, a run ends in a stated way. The kernel here is a stand-in, for speed."""

import asyncio
import random

import covey
from covey.notebook._bench import Bench, Effect, Saved
from covey.testing import ScriptedModel, call

NAMES = ["answer", "overview", "prepare", "train", "test", "baseline", "model"]


async def run_cell(self, code: str, outputs: list[str]) -> Effect:
    if code == "fails":
        return Effect("Error: " + "e" * 1900)
    made = {} if code == "makes nothing" else dict.fromkeys([*outputs, *NAMES], "x" * 2000)
    return Effect(text="t" * 2000, plots=1, variables=made)


async def check_and_save(self, out: str) -> Saved:
    assert "fails" not in self.code
    return Saved()


def test_random_actions_always_end_within_bounds(analysis, monkeypatch):
    monkeypatch.setattr(Bench, "run_cell", run_cell)
    monkeypatch.setattr(Bench, "check_and_save", check_and_save)
    endings, taken = set(), set()
    for seed in range(40):
        chance = random.Random(seed)

        def reply(request, chance=chance):
            assert len(request.messages[-1].text) < 36_000
            tool = chance.choice(request.tools)
            values = {
                "code": chance.choice(["fails", "makes nothing", "works", "works"]),
                "outputs": chance.choice([["answer"], ["plot", "a.csv"], ["not a name"]]),
            }
            wordy = "word " * chance.choice([1, 1500])
            return call(tool.name, **{n: values.get(n, wordy) for n in tool.schema["required"]})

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
        taken |= {response.action.name for response in result.responses}
    assert {"completed", "STOPPED"} <= endings <= {"completed", "STOPPED", "BAD_REPLY", "MAX_TURNS"}
    assert len(taken) == 11
