"""The scoring command, on tasks made here. The model is scripted, so this measures no model."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from model_server import ModelServer
from notebook_replies import DELEGATED, DONE, PLANNED, code, repair, said

import covey
from covey.testing import ScriptedModel, call

COMMAND = Path(__file__).parents[2] / "benchmarks" / "notebook_score.py"
SCORE = runpy.run_path(COMMAND)
SUBMIT = (
    "answer = test.assign(y=test.x * 2)[['id', 'y']]\nanswer.to_csv('submission.csv', index=False)"
)
WORK = {
    "the mean": [code("df.amont"), said("@mean[2.00]")],
    "the most": [code("answer = df.amount.min()\nanswer"), said("@most[1.5]")],
    "Double x": [code(SUBMIT), said("Written.")],
    "lacks": [],
}


def reply(request):
    work = next(calls for goal, calls in WORK.items() if goal in request.messages[-1].text)
    fix = repair("answer = df.amount.mean()\nanswer") * (work is WORK["the mean"])
    script = {
        "planner": [call("complete_planning", kind="question"), PLANNED, DELEGATED],
        "worker": [*work, *["No."] * 4],
        "reflector": [*fix, DONE, DONE],
    }
    return script[request.agent][request.index]


@pytest.fixture
def tasks(tmp_path):
    questions = [
        {"id": 0, "question": "What is the mean?", "format": "@mean[x]", "file_name": "t.csv"},
        {"id": 1, "question": "What is the most?", "constraints": "None.", "file_name": "t.csv"},
        {"id": 2, "question": "And here?", "file_name": "absent.csv"},
    ]
    answers = [["mean", "2.0"], ["most", "2.5"], ["n", "1"]]
    labels = [{"id": n, "common_answers": [pair]} for n, pair in enumerate(answers)]
    files = {
        "da-dev-questions.jsonl": "\n".join(map(json.dumps, questions)),
        "da-dev-labels.jsonl": "\n".join(map(json.dumps, labels)),
        "da-dev-tables/t.csv": "shop,amount\na,1.5\nb,2.5\n",
        "double/goal.txt": "Double x.",
        "double/solution.csv": "id,y\n4,7\n3,6\n",
    }
    for task in ("double", "refused"):
        files[f"{task}/train.csv"] = "id,x,y\n1,1,2\n2,2,4\n"
        files[f"{task}/test.csv"] = "id,x\n3,3\n4,4\n"
    for name, text in files.items():
        (tmp_path / "tasks" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tasks" / name).write_text(text)
    return tmp_path / "tasks"


@pytest.mark.slow
def test_right_and_wrong_answers_and_submissions_are_counted(analysis, tasks, tmp_path):
    total = SCORE["score"](SCORE["read_tasks"](tasks), ScriptedModel(reply), tmp_path / "out")
    rows = list(map(json.loads, (tmp_path / "out" / "results.jsonl").read_text().splitlines()))
    assert [row.get("right", row.get("valid")) for row in rows] == [True, False, False, True, False]
    assert rows[3]["accuracy"] == 0.5
    assert total.pop("tokens") == sum(row["tokens"] for row in rows) > 0
    assert total == {
        "model": "scripted:model",
        "questions": 3,
        "share_right": 1 / 3,
        "predictions": 2,
        "valid_submissions": 1,
        "failed_runs": 2,
        "repairs": 1,
        "cost": None,
    }


@pytest.mark.parametrize(
    "text", ["id,y\n3,6\n", "id,z\n3,6\n4,7\n", "id,y\n3,6\n5,7\n", "id,y\n3,\n4,7\n", ""]
)
def test_a_submission_that_does_not_fit_is_not_valid(tasks, tmp_path, text):
    (tmp_path / "s.csv").write_text(text)
    assert SCORE["judge_submission"](tmp_path / "s.csv", tasks / "double") == {"valid": False}


def test_every_part_of_an_answer_must_be_right_and_guessing_twice_does_not_help():
    due = [["a", "1.50"], ["b", "[1, 2]"]]
    assert SCORE["is_right"]("@a[1.5], @b[[1, 2]]", due)
    assert not SCORE["is_right"]("@a[1.5]", due)
    assert not SCORE["is_right"]("@a[1.5] @a[2] @b[[1, 2]]", due)


def test_a_broken_line_is_named(tasks):
    (tasks / "da-dev-labels.jsonl").write_text('{"id": 0}')
    with pytest.raises(covey.UsageError, match="line 1 must be a JSON object with id, common_"):
        SCORE["read_tasks"](tasks)


@pytest.mark.slow
def test_the_command_scores_a_served_model_and_adds_up_its_cost(analysis, tasks, tmp_path):
    plan = [("complete_planning", {})] * 2 + [("delegate_task", {"task": "Average it."})]
    work = [("exec_code", {"code": "answer = df.amount.mean(); answer"})]
    work += [("comment_result", {"text": "@mean[2]"})]
    replies = [{"calls": calls} for calls in (plan, work, [("complete_reflection", {})])]
    with ModelServer(*replies) as server:
        line = [COMMAND, tasks, "--model=ollama:m", "--base-url", server.url, "--first=1"]
        line += ["--prices", "10", "100", "--out", tmp_path / "out"]
        total = json.loads(subprocess.check_output([sys.executable, *line]))
    assert (total["share_right"], total["tokens"]) == (1, 330)
    assert total["cost"] == pytest.approx(0.006)
