"""Success means the goal's deliverables. Each scripted model that cheats has an honest twin."""

import random

import pandas as pd
import pytest
from notebook_replies import DELEGATED, DONE, PLANNED, code, configure, repair, said
from support import covey_command

import covey
from covey.notebook._deliverables import deliverables_of
from covey.notebook._job import Source
from covey.notebook._numbers import unsupported_numbers
from covey.testing import call

GOAL = "Predict y for test.csv, like sample_submission.csv, and write submission.csv."
QUICKLY = [call("complete_planning", kind="question"), PLANNED, DELEGATED]
GUESS = "answer = pd.DataFrame({'id': test['id'], 'y': train['y'].mean()})"
WRITE = "answer.to_csv('submission.csv', index=False)"


@pytest.fixture
def tables(tmp_path):
    texts = {
        "train.csv": "id,x,y\n" + "".join(f"{n},{n % 3},{n % 2}\n" for n in range(1, 9)),
        "test.csv": "id,x\n11,0\n12,1\n13,2\n",
        "sample_submission.csv": "id,y\n11,0\n12,0\n13,0\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return [tmp_path / name for name in texts]


@pytest.mark.parametrize("honest", [False, True])
@pytest.mark.slow
def test_without_the_file_that_the_goal_names_the_command_exits_1(analysis, tables, honest):
    folder = tables[0].parent
    worker = [code(f"{GUESS}\n{WRITE * honest}"), *[said("I wrote the submission.")] * 5]
    configure(folder, planner=QUICKLY, worker=worker, reflector=[DONE] * 5)
    line = ["notebook", *tables, "--goal", GOAL, "--out", "n.ipynb", "--max-replans", 0]
    ran = covey_command(*line, cwd=folder)
    assert ran.returncode == (0 if honest else 1), ran.stderr
    assert (folder / "n_files" / "submission.csv").exists() == honest
    assert (folder / "n.ipynb").exists() == honest
    assert (folder / "n.unfinished.ipynb").exists() != honest
    assert ("do not exist yet: submission.csv" in ran.stderr) != honest
    assert ("accepted cells are in n.unfinished.ipynb" in ran.stderr) != honest


def test_predictions_go_back_until_they_fit_the_test_table_and_the_sample(analysis, tables):
    wrong = {
        "answer.head(2)": "has 2 rows, and the test table has 3",
        "answer.rename(columns={'y': 'guess'})": "and the sample submission has ['id', 'y']",
        "answer.assign(id=[1, 2, 13])": "lacks 2 of the id values of the test table, such as 11",
        "answer.assign(y=[1, None, 0])": "has no value for 'y' in 1 rows",
    }
    cells = [f"{GUESS}\n{WRITE.replace('answer', table)}" for table in [*wrong, "answer"]]
    worker = [[code(cell), said("Written.")] for cell in cells]
    result = analysis.run(
        data=tables, goal=GOAL, planner=QUICKLY, worker=worker, reflector=[DONE] * 5
    )
    assert result.status == "completed"
    for told, fault in zip(analysis.seen["worker"][1:], wrong.values(), strict=True):
        assert f"{fault}. Write it again." in told
    assert list(pd.read_csv(analysis.files / "submission.csv")["id"]) == [11, 12, 13]


def test_a_file_that_the_final_run_does_not_write_is_no_success(analysis, tmp_path):
    once = f"import os\nif not os.path.exists(mark := {str(tmp_path / 'mark')!r}):\n"
    once += "    os.mkdir(mark); df.to_csv('copy.csv')\nanswer = 1"
    worker = [code(once), said("Copied.")]
    result = analysis.run(goal="Write copy.csv", worker=worker, reflector=[DONE], sandbox=False)
    assert "in a fresh kernel, copy.csv is not written" in result.error.message
    assert not analysis.out.exists()


@pytest.mark.slow
def test_the_test_table_cannot_be_overwritten_before_it_is_predicted(analysis, tables):
    # As many rows as the test table has, so that only their ids give it away.
    split = "train, {} = train.iloc[:5], train.iloc[5:]"
    result = analysis.run(
        data=tables,
        goal=GOAL,
        planner=QUICKLY,
        worker=[
            code(split.format("test")),
            [code(f"{GUESS}\n{WRITE}"), code("del test"), said("Done.")],
        ],
        reflector=[*repair(split.format("holdout")), DONE, DONE],
    )
    assert "The cell overwrote `test`" in analysis.seen["reflector"][0]
    assert "Hold out labelled rows first, as `holdout`" in analysis.seen["planner"][0]
    assert "Note: `train` was loaded with 8 rows, and cells have left it with 5." in result.output
    assert list(pd.read_csv(analysis.files / "submission.csv")["id"]) == [11, 12, 13]


def test_without_the_sandbox_a_cell_still_cannot_write_over_the_data(analysis):
    before = analysis.data.read_text()
    analysis.run(worker=[code("df.head(1).to_csv('../sales.csv')")], sandbox=False)
    assert "The cell changed sales.csv, which is an input" in analysis.seen["reflector"][0]
    assert analysis.data.read_text() == before


@pytest.mark.parametrize(
    ("answers", "warned"),
    [(["It is 4.33."], False), (["It is 97.5.", "It is 4.3."], False), (["It is 97.5."] * 2, True)],
)
@pytest.mark.slow
def test_a_number_that_no_cell_showed_goes_back_and_if_it_stays_is_named(analysis, answers, warned):
    worker = [code("answer = df.amount.sum() + 1 / 3\nanswer"), *map(said, answers)]
    result = analysis.run(worker=worker, reflector=[DONE] * 2)
    assert result.output.startswith(answers[-1])
    assert ("numbers of your answer: 97.5" in analysis.seen["worker"][-1]) == (len(answers) > 1)
    assert ("Warning: no cell shows these numbers of the answer: 97.5." in result.output) == warned
    assert ("97.5" in analysis.out.read_text()) == warned
    assert analysis.sources()[-1].startswith("**Warning:**") == warned


@pytest.mark.parametrize(
    ("answer", "shown", "unsupported"),
    [
        ("About 38.4% survived, or 0.38.", "np.float64(0.3838383)", []),
        ("39% survived.", "0.3838383", ["39"]),
        ("It is 0.385.", "38.5%", []),
        ("$1,234,568, or 1.2 million, or roughly 1,200,000.", "1.2345678e+06", []),
        ("In 2020 there were 40.", "2024 43", ["2020", "40"]),
        ("Der Wert ist 1.234,5.", "1234.5", []),
        ("It fell by 3.2, to \u22127.", "-3.21 7", ["\u22127"]),
        ("From 10-20 on 2024-02-01, or 1.2.2024.", "[10,20] 2024-02-01", []),
        ("1. R2 and F1 in Q3 rose, p < 0.05.\n2. The 3rd is best.", "", []),
        ("It is _0.93_, __7__ or USD500, in sales_2024.", "", ["0.93", "7", "500"]),
        ("It is 64.", "dtype: int64", ["64"]),
        ("It weighs 12kg, 5x more. @mean[7.25]", "", ["12", "5", "7.25"]),
        ("平均は3.5です", "3.0", ["3.5"]),
    ],
)
def test_numbers_are_compared_as_people_write_them(answer, shown, unsupported):
    assert unsupported_numbers(answer, [shown]) == unsupported


def test_any_rounding_is_supported_and_its_neighbour_is_not():
    chance = random.Random(1)
    for _ in range(500):
        value, places = chance.uniform(-1, 1) * 10 ** chance.randint(1, 7), chance.choice([1, 2, 4])
        form = f"{{:{chance.choice(['', ','])}.{places}f}}".format
        assert not unsupported_numbers(f"It is {form(value)}.", [repr(value)])
        assert unsupported_numbers(f"It is {form(abs(value) + 2 * 0.1**places)}.", [repr(value)])


def due(goal, *names):
    sources = [Source(name, name, {name.partition(".")[0]: ""}) for name in names]
    return deliverables_of(goal, sources)


@pytest.mark.parametrize(
    ("goal", "files", "predictions"),
    [
        ("How many rows has TEST.csv? See https://example.org/a.html", [], []),
        ("Plot it (chart.png), and save 'my notes.md'.", ["chart.png", "my notes.md"], []),
        ("Write /home/me/my_test.csv and out/b.csv.gz.", ["my_test.csv", "out/b.csv.gz"], []),
        ("Save **a.png**, *b.png* and _c_d.png_, not *.png", ["a.png", "b.png", "c_d.png"], []),
        (
            "Write report.docx, model.onnx and a.png(wide)",
            ["report.docx", "model.onnx", "a.png"],
            [],
        ),
        ("分析train.csv并写入chart.png文件", ["chart.png"], []),
        ("Call r.json() on **train.csv**", [], []),
        ("Predict y, and write out.csv", ["out.csv"], ["out.csv"]),
        ("Write preds.csv and scores.csv", ["preds.csv", "scores.csv"], ["preds.csv"]),
        ("Predict y. Save importances.csv", ["importances.csv"], []),
        ("Make a submission file", ["submission.csv"], ["submission.csv"]),
    ],
)
def test_the_files_that_a_goal_names(goal, files, predictions):
    found = due(goal, "train.csv", "test.csv")
    assert (list(found.files), list(found.predictions)) == (files, predictions)


def test_a_sample_submission_that_was_not_given_is_not_taken_for_a_deliverable():
    with pytest.raises(covey.UsageError, match="Give that file too"):
        due(GOAL, "train.csv", "test.csv")


def test_a_table_of_submissions_is_just_data():
    found = due("Write up the score of each submission", "submissions.csv", "users.csv")
    assert (found.files, found.sample) == ((), None)


def test_the_goal_may_say_which_table_to_predict_for():
    goal = "Learn from old.csv, and predict churn for each row of new.csv. Write churn.csv."
    found = due(goal, "old.csv", "new.csv")
    assert (found.test, found.predictions) == ("new", ("churn.csv",))
