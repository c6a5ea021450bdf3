import os
import runpy
import signal
import subprocess
import tempfile
from pathlib import Path

import nbclient
import nbformat
import pytest
from notebook_replies import DELEGATED, DONE, PLANNED, code, configure, repair, said
from sklearn.datasets import load_diabetes
from support import COVEY, covey_command

import covey
from covey.testing import call

EXAMPLE = Path(__file__).parents[2] / "examples" / "reviewer" / "reviewed_notebook.py"

CLEAN = """\
train = df.sample(frac=0.75, random_state=0)
test = df.drop(train.index)

def prepare(rows, clip=0.0):
    features = train.drop(columns="target")
    low, high = features.quantile(clip), features.quantile(1 - clip)
    return np.c_[np.ones(len(rows)), rows[features.columns].clip(low, high, axis=1)]"""
MODEL = """\
def fit(clip=0.0):
    return np.linalg.lstsq(prepare(train, clip), train["target"], rcond=None)[0]

baseline, model = train["target"].mean(), fit()"""
SCORE = """\
baseline_score = float((test["target"] - baseline).abs().mean())
model_score = float((test["target"] - prepare(test) @ model).abs().mean())
print(round(baseline_score, 3), round(model_score, 3))"""
STABILITY = """\
stability = pd.Series(
    {c: (test["target"] - prepare(test, c) @ fit(c)).abs().mean() for c in (0, 0.01, 0.05)}
)
stability.to_csv("stability.csv")
stability.round(3)"""


def steps_of(result):
    return covey.RolePorts.fit([result]).explain(result).steps


def texts(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return [output.get("text") or output["data"]["text/plain"] for output in outputs]


@pytest.mark.slow
def test_a_prediction_is_planned_repaired_and_gives_the_same_numbers_again(analysis):
    load_diabetes(as_frame=True, scaled=False).frame.to_csv(analysis.data, index=False)
    result = analysis.run(
        goal="Predict the *target* in $",
        planner=[
            PLANNED,
            call("plan_step", title="Summary", goal="Describe it.", outputs=["overview"]),
            *[PLANNED, DELEGATED] * 6,
        ],
        worker=[
            call("add_text", text="First, the ranges."),
            *(code("overview = df.describe()\noverview"), said("Nothing is missing.")),
            *(code(CLEAN), said("A quarter is held out.")),
            *(code("train.plot.scatter('bmi', 'target');"), said("It rises with BMI.")),
            # The planted error comes after damage to the data, which must not outlive it.
            *(code("train['target'] = 0\ntrain['taget']"), said("Least squares.")),
            *(code(SCORE), said("The model beats the mean.")),
            *(code(STABILITY), said("It does under each choice.")),
        ],
        reflector=[
            *[DONE] * 3,
            call("bug_analysis", cause="A misspelt column."),
            *repair(MODEL),
            *[DONE] * 4,
        ],
    )
    assert "Cells repaired: 1" in result.output
    assert "Warning" not in result.output
    assert "KeyError: 'taget'" in analysis.seen["reflector"][3]
    assert "taget" in str(result.trace.calls("run_cell"))
    assert "taget" not in analysis.out.read_text()
    assert (analysis.out.parent / "result_files" / "stability.csv").is_file()
    assert len({step.state.split()[0] for step in steps_of(result)}) == 7

    notebook = nbformat.read(analysis.out, as_version=4)
    nbformat.validate(notebook)
    assert notebook.cells[0].source == r"# Predict the \*target\* in \$"
    assert [cell.source[3:] for cell in notebook.cells if cell.source.startswith("## ")] == [
        *("Look at the data", "Clean", "Explore", "Model against a baseline"),
        *("Score on held-out rows", "Check stability"),
    ]
    assert "image/png" in analysis.out.read_text()
    saved = texts(notebook)
    baseline_score, model_score = map(float, saved[-2].split())
    assert 35 < model_score < baseline_score < 80
    nbclient.execute(notebook, cwd=analysis.out.parent)
    assert texts(notebook) == saved


def test_a_step_completes_on_its_outputs_and_a_declared_reviewer_has_its_say(analysis):
    result = analysis.run(
        roles={"reviewer": runpy.run_path(EXAMPLE)["REVIEWER"]},
        planner=[
            call("plan_stage", title="Sum", goal="Add.", outputs=["total", "total.txt"]),
            *(PLANNED, PLANNED, DELEGATED),
        ],
        worker=[
            *(DONE, said("Done already.")),
            *(code("total = df.amount.sum(); total"), said("All done.")),
            *(code("import os; open('total.txt', 'w').write(os.urandom(9).hex()); os.urandom(9)"),),
            *(said("It is 4."), said("It is 4 euros.")),
        ],
        reflector=[DONE] * 3,
        reviewer=[call("request_changes", text="Give the unit."), call("approve")],
    )
    heard = analysis.seen["worker"]
    assert '"complete_reflection" is not among its tools' in heard[1]
    assert "this step has no result yet" in heard[2]
    assert "These outputs do not exist yet: total.txt." in heard[4]
    assert "Give the unit." in heard[6]
    assert result.output.startswith("It is 4 euros.")
    assert "code cells 4 gave other output" in result.output


@pytest.mark.slow
def test_when_repairs_run_out_it_plans_again_and_then_stops_and_says_why(analysis):
    result = analysis.run(
        planner=[PLANNED, *[PLANNED, DELEGATED] * 2],
        worker=[code("leftover = 1; print('x' * 100_000)"), code("1 / 0"), code("leftover")],
        reflector=[DONE, *repair("2 / 0"), *repair("leftover + 1")],
        max_repairs=1,
        max_replans=1,
    )
    assert "the cell still fails" in analysis.seen["reflector"][1]
    assert "still failed after 1 repairs: ZeroDivisionError" in analysis.seen["planner"][3]
    assert result.error.code == "STOPPED"
    assert "NameError: name 'leftover' is not defined" in result.error.message
    assert max(len(text) for texts in analysis.seen.values() for text in texts) < 6000
    assert not analysis.out.exists()


def test_a_notebook_that_fails_in_a_fresh_kernel_is_no_success(analysis):
    # Without the sandbox, a cell can leave a trace that the next kernel trips over.
    once = f"import os\nos.mkdir({str(analysis.data.parent / 'made')!r})\nanswer = 1"
    result = analysis.run(worker=[code(once), said("One.")], reflector=[DONE], sandbox=False)
    assert "code cell 3 ran once, but fails in a fresh kernel" in result.error.message
    assert not analysis.out.exists()


@pytest.mark.slow
def test_a_killed_command_resumes_without_asking_again(analysis, tmp_path):
    def script(planner, first_cell):
        # It hangs in the process that is to be killed, which it knows by the temporary folder.
        hangs = "import time, os\nwhile '/killed-' in os.getcwd(): time.sleep(1)\nanswer = total"
        worker = [first_cell, code(hangs), said("Four.")]
        configure(tmp_path, planner=planner, worker=worker)

    script([PLANNED, PLANNED, DELEGATED], code("total = df.amount.sum()"))
    line = ["notebook", "sales.csv", "--goal", "Total?", "--out", "n.ipynb", "--run-id", "n"]
    with (
        tempfile.TemporaryDirectory(prefix="killed-", ignore_cleanup_errors=True) as left_behind,
        subprocess.Popen(
            [*COVEY, *line],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": left_behind},
            stdout=subprocess.PIPE,
            text=True,
        ) as live,
    ):
        assert any("run_cell(code=import time" in shown for shown in live.stdout)
        live.send_signal(signal.SIGKILL)
    assert not (tmp_path / "n.ipynb").exists()
    assert "total = df.amount.sum()" in (tmp_path / "n.unfinished.ipynb").read_text()

    # A model that was asked again would now answer wrongly.
    script([call("nonsense")], code("raise SystemExit"))
    resumed = covey_command("runs", "resume", "n", cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert "Rebuilding the kernel from 3 cells" in resumed.stdout
    assert "total = df.amount.sum()" in (tmp_path / "n.ipynb").read_text()
    again = covey_command(*line[:-2], cwd=tmp_path)
    assert (again.returncode, "pass --force" in again.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": " "}, "The goal is empty"),
        ({"data": "nowhere.csv"}, "nowhere.csv: there is no such file"),
        ({"cell_timeout": 0}, "cell_timeout must be"),
        ({"roles": {"critic": {"actions": {"ok": "DONE"}}}}, "the state that it comes before"),
    ],
)
def test_bad_input_is_refused_before_a_model_is_asked(analysis, options, message):
    with pytest.raises(covey.UsageError, match=message):
        analysis.run(**options)
    assert not analysis.seen


@pytest.mark.parametrize("takes_images", [True, False])
def test_plots_are_shown_to_a_model_that_takes_images(analysis, takes_images):
    analysis.takes_images = takes_images
    worker = [code("answer = df.amount.sum()\nplt.plot([1, 2])\nprint(answer)"), said("It is 4.")]
    assert analysis.run(worker=worker, reflector=[DONE]).status == "completed"
    assert {picture[:4] for shown in analysis.pictures for picture in shown} == {b"\x89PNG"}
    assert set(analysis.refused.values()) <= ({0} if takes_images else {1})
