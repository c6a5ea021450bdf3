"""Work is never lost: not to a failure, a stop, a reply in prose or calls made together."""

import asyncio
import contextlib
import shutil
import sqlite3
from pathlib import Path

import nbformat
import pytest
from notebook_replies import DELEGATED, DONE, ONE_STEP, PLANNED, code, repair, said

import covey
from covey.testing import ModelError, call

TOTAL = "answer = df.amount.sum()\nprint(answer)"
PLOT = "df.plot(); df.to_csv('kept.csv')"
DOWN = ModelError(status=400)


@pytest.mark.slow
def test_a_failed_run_keeps_its_cells_and_leaves_every_other_notebook_alone(analysis):
    assert analysis.run(worker=[code(TOTAL), said("It is 4.")], reflector=[DONE]).error is None
    assert not analysis.unfinished.exists()
    finished = analysis.out.read_bytes()

    assert (
        analysis.run(worker=[code(PLOT), code("1 / 0")], reflector=[DOWN] * 4).error.code
        == "MODEL_ERROR"
    )
    notebook = nbformat.read(analysis.unfinished, as_version=4)
    assert notebook.metadata.covey.status == "unfinished"
    assert notebook.cells[0].source.startswith("# Unfinished")
    assert "HTTP 400" in notebook.cells[0].source
    assert (notebook.cells[-1].source, "image/png" in str(notebook.cells[-1])) == (PLOT, True)
    assert (analysis.out.parent / "result.unfinished_files" / "kept.csv").exists()

    limited = analysis.run(worker=[code(TOTAL)], limits=covey.Limits(max_turns=4))
    assert limited.error.code == "MAX_TURNS"
    second = analysis.sources(analysis.out.with_name("result.unfinished-2.ipynb"))
    assert (second[-1], analysis.sources(analysis.unfinished)[-1]) == (TOTAL, PLOT)
    assert "still going" not in second[0]
    assert analysis.out.read_bytes() == finished


def test_a_stopped_run_keeps_its_cells_until_it_is_resumed_and_finishes(analysis, tmp_path):
    run = {"store": tmp_path / "runs.db", "run_id": "r", "reflector": [DONE]}

    async def stop_midway():
        async def stop():
            task.cancel()
            await asyncio.Event().wait()

        task = asyncio.ensure_future(analysis.start(worker=[code(TOTAL), stop], **run))
        await asyncio.wait([task])

    asyncio.run(stop_midway())
    kept = analysis.sources(analysis.unfinished)
    assert ("the run was stopped" in kept[0], kept[-1]) == (True, TOTAL)
    assert analysis.run(worker=[DOWN, said("It is 4.")], **run).output.startswith("It is 4.")
    assert [path.name for path in analysis.out.parent.iterdir()] == ["result.ipynb"]


def test_prose_before_a_result_is_nudged_and_after_one_is_the_comment(analysis):
    fenced = "```python\nprint(1)\n```"
    worker = ["I will add them up.", code(TOTAL), fenced, "The total is 4."]
    result = analysis.run(worker=worker, reflector=["Looks right.", DONE])
    nudged = ["Your last reply was refused" in text for text in analysis.seen["worker"]]
    assert nudged == [False, True, False, True]
    assert analysis.sources()[-2:] == [TOTAL, "The total is 4."]
    assert "Warning" not in result.output


def test_roles_that_only_ever_talk_lose_nothing_and_a_warning_says_what_was_not_judged(analysis):
    result = analysis.run(
        planner=["Add the amounts."] * 12,
        worker=[code(TOTAL), "The total is 4."],
        reflector=["Looks right."] * 4,
    )
    assert "Task 1: Add the amounts." in analysis.seen["worker"][0]
    assert result.output.startswith("The total is 4.")
    assert 'Warning: the Reflector gave no verdict on "Answer"' in result.output


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.slow
def test_calls_made_together_run_in_order_also_after_one_that_fails(analysis, together):
    cells = ["steps = ['a']", "steps += ['b']", "steps += ['c']", "answer = steps\nprint(steps)"]
    worker = [code(cells[0]), code("stepz += ['b']"), *map(code, cells[2:]), said("In order.")]
    fix = [call("bug_analysis", cause="A slip."), *repair(cells[1]), DONE]
    result = analysis.run(
        planner=[ONE_STEP] if together else [PLANNED, PLANNED, DELEGATED],
        worker=[worker] if together else worker,
        reflector=[fix, DONE] if together else [*fix, DONE],
    )
    assert analysis.sources()[-5:] == [*cells, "In order."]
    assert "['a', 'b', 'c']" in analysis.out.read_text()
    assert (result.total_usage.requests, result.error) == (4 if together else 13, None)


def test_the_definition_that_stored_runs_hold_does_not_move_with_coveys_source():
    from covey._runtime import group_spec
    from covey.notebook._analyse import make_group

    # If this must change, raise the notebook's version, so that stored runs still resume.
    group = make_group("openai:x", {}, covey.Limits(), None)
    assert group_spec(group).digest == "70f600236c0646339dafe1da6866fe0a"


def test_a_run_interrupted_under_the_first_release_carries_on_without_asking_again(analysis):
    # Made by 096670e, with this fixture's data: two cells, one of them repaired, and no verdict.
    store = shutil.copy(Path(__file__).with_name("interrupted-096670e.db"), analysis.data.parent)
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        moved = "cast(replace(cast(opening as text), '/tmp/covey-sample', ?) as blob)"
        database.execute(f"update runs set opening = {moved}", [str(analysis.data.parent)])
    analysis.out = analysis.data.with_name("old.ipynb")
    result = analysis.run(
        planner=[DOWN] * 9,
        worker=[DOWN, DOWN, said("It is 4.")],
        reflector=[DOWN, DOWN, DONE, DONE],
        store=store,
        run_id="old",
    )
    assert result.output.startswith("It is 4.")
    assert {role: len(seen) for role, seen in analysis.seen.items()} == {
        "worker": 1,
        "reflector": 2,
    }
    assert analysis.sources()[-2] == "answer = total\nprint(answer)"
