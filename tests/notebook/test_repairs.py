"""What the roles see, how they correct a cell, and what a failed cell costs."""

import pandas as pd
import pytest
from notebook_replies import DELEGATED, DONE, PLANNED, code, repair, said

from covey.testing import call


def slow_cell(log):
    """Without the sandbox, it can count its own runs."""
    return f"# slow\nopen({str(log)!r}, 'ab', 0).write(b'x')\n"


def test_the_roles_see_every_column_and_the_signatures_of_functions(analysis):
    names = [f"measurement_{n}" for n in range(300)]
    pd.DataFrame([range(300)] * 2, columns=names).to_csv(analysis.data, index=False)
    cell = (
        'def prepare(rows, clip=0.5):\n    "Clean rows."\nwide = df.add_prefix("new_").iloc[:, :35]'
    )
    analysis.run(worker=[code(cell)])
    assert all(f"'{name}'" in analysis.seen["planner"][0] for name in names)
    assert all(f"'new_{name}'" in analysis.seen["worker"][1] for name in names[:35])
    assert "def prepare(rows, clip=0.5)  # Clean rows." in analysis.seen["worker"][1]


@pytest.mark.slow
def test_the_reflector_replaces_a_wrong_cell_of_an_earlier_step(analysis):
    right = "total = df.amount.sum()\nprint(total)"
    result = analysis.run(
        planner=[
            call("plan_stage", title="Sum", goal="Add.", outputs=["total"]),
            call("plan_stage", title="Double", goal="Double it.", outputs=["answer"]),
            *(PLANNED, PLANNED, DELEGATED, PLANNED, DELEGATED),
        ],
        worker=[
            *(code("total = df.amount.prod()\nprint(total)"), said("The total is 3.75.")),
            *(code("answer = total * 2\nprint(answer)"), said("It is 7.5."), said("It is 8.")),
        ],
        reflector=[
            DONE,
            call("replace_cell", number=9, code="1"),
            call("replace_cell", number=3, code="del df"),
            call("replace_cell", number=3, code=right),
            *(DONE, DONE),
        ],
    )
    shown = analysis.seen["reflector"]
    assert "# Code cell 3\ntotal = df.amount.prod()" in shown[1]
    assert "numbered from 1 to 4" in shown[2]
    assert "The replacement was undone\nCode cell 4 failed: NameError" in shown[3]
    assert "Output: 8.0" in shown[4]
    assert result.output.startswith("It is 8.")
    assert "Warning" not in result.output
    assert analysis.sources()[4:] == [
        right,
        "The total is 3.75.\n\n*A cell was corrected after this. Outdated: 3.75.*",
        *("## Double", "answer = total * 2\nprint(answer)", "It is 8."),
    ]


STATE = """\
import xml.dom.minidom
from sklearn.linear_model import LinearRegression

class Box:
    def size(self):
        return scale

def scaled(x):
    return x * scale

scale, box, values = 2, Box(), np.arange(3)
same = values
fitted = LinearRegression().fit([[0], [1]], [0, 2])
with open("made.txt", "w") as f:
    f.write("kept")
pd.set_option("display.precision", 1)
plt.rcParams["lines.linewidth"] = 9
np.random.rand(), random.random()"""
DAMAGE = "df['amount'] = 0; values[:] = 9; open('made.txt', 'w').close(); np.random.rand(); 1 / 0"
USE = """\
scale = 10
values[0] = 7
df.plot()
answer = scaled(df.amount.sum()), box.size(), same.tolist(), open("made.txt").read()
print(answer, isinstance(box, Box), xml.dom.minidom.__name__, plt.rcParams["lines.linewidth"])
print(np.random.rand(), random.random(), fitted.predict([[2]]).round(), df.amount / 7)"""


@pytest.mark.slow
def test_three_failed_cells_do_not_run_a_slow_one_again_and_leave_nothing(analysis, tmp_path):
    log, runs = tmp_path / "runs", []

    def answer():
        runs.append(log.read_text())
        return said("It is 40.")

    result = analysis.run(
        worker=[code(slow_cell(log) + STATE), code(DAMAGE), answer],
        reflector=[
            *repair("import os; os._exit(3)"),
            *repair("while True: print('x' * 10**5, flush=True)"),
            *repair(USE),
            *(DONE, DONE),
        ],
        sandbox=False,
    )
    assert (runs, log.read_text()) == (["x"], "xx")
    last = result.trace.calls("run_cell")[-1].tool_call.output
    shown = last["text"].replace("np.float64(40.0)", "40.0")  # as numpy 1 prints it
    assert shown.startswith("(40.0, 10, [7, 1, 2], 'kept') True")
    assert last["plots"] == 1
    # The final run, from the top, shows the same as the kernel from the checkpoint did.
    assert "Warning" not in result.output


@pytest.mark.slow
def test_a_variable_that_no_checkpoint_can_hold_is_made_again_only_if_it_is_used(analysis):
    slow = "# slow\nimport time\nnumbers = (n for n in range(5, 9))\nnext(numbers)\n"
    result = analysis.run(
        worker=[code(f"{slow}print(when := time.time())"), code("next(numbers) / 0")],
        reflector=[*repair("print(when); 1 / 0"), *repair("print(when, next(numbers))")],
    )
    texts = [each.tool_call.output.get("text") for each in result.trace.calls("run_cell")]
    first, _, restored, remade = texts[2:]
    assert restored == first != remade.split()[0]
    assert remade.endswith(" 6")
