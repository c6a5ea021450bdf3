import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_raw_cell
from notebook_replies import DONE, code, configure, said
from support import covey_command

import covey
from covey.testing import call

LOAD = "import pandas as pd\ndf = pd.read_csv('sales.csv')"


@pytest.mark.slow
def test_a_follow_up_is_answered_in_the_notebook_as_a_person_left_it(analysis, tmp_path):
    path, secret = tmp_path / "n.ipynb", tmp_path / "private.txt"
    configure(tmp_path, worker=[code("answer = df.amount.sum()\nprint(answer)"), said("It is 4.")])
    first = covey_command("notebook", "sales.csv", "--goal=Total?", "-o", path, cwd=tmp_path)
    assert first.returncode == 0, first.stderr

    (tmp_path / "rates.csv").write_text("rate\n3\n")
    (tmp_path / "costs.csv").write_text("shop,cost\na,5\nb,6\n")
    secret.write_text("private")
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata.authors = [{"name": "me"}]
    notebook.cells[-2].source = "%matplotlib inline\nanswer = df.amount.sum() + 1\nprint(answer)"
    notebook.cells += [
        new_code_cell("rate = pd.read_csv('rates.csv').rate[0]", metadata={"tags": ["mine"]}),
        new_code_cell(f"import os\nprint('Seen:', os.path.exists({str(secret)!r}))"),
        new_code_cell("1 / 0", metadata={"tags": ["skip-execution"]}),
        *(new_raw_cell("raw"), new_code_cell("")),
        new_markdown_cell("![](attachment:a)", attachments={"a": {"image/png": "AAAA"}}),
    ]
    nbformat.write(notebook, path)

    worker = [code("answer = answer * rate + costs.cost.sum()\nprint(answer)"), said("It is 26.")]
    reflector = [call("replace_cell", number=3, code="answer = 0"), DONE]
    configure(tmp_path, worker=worker, reflector=reflector)
    line = ["notebook", "costs.csv", "--continue", "n.ipynb", "--goal", "And in all?"]
    second = covey_command(*line, cwd=tmp_path)
    assert second.returncode == 0, second.stderr
    assert "that cell is the user's" in second.stdout
    assert "Stage 1 of 1 (Answer), step 1 of 1 (Answer). So far: " in second.stdout
    assert " tokens, no known cost." in second.stdout

    after = nbformat.read(path, as_version=4)
    nbformat.validate(after)
    for old, new in zip(notebook.cells, after.cells, strict=False):
        assert all(old[key] == new[key] for key in old.keys() - {"outputs", "execution_count"})
    assert after.cells[len(notebook.cells)].source == "## Follow-up: And in all?"
    assert (after.cells[-2].outputs[0].text, after.cells[-1].source) == ("26.0\n", "It is 26.")
    assert after.metadata.authors == [{"name": "me"}]
    assert "Seen: False" in path.read_text()


@pytest.mark.slow
def test_finishing_an_unfinished_notebook_gives_it_its_name(analysis, tmp_path):
    configure(tmp_path, worker=[code("total = df.amount.sum()")])
    covey_command("notebook", "sales.csv", "--goal=Total?", "-o", "n.ipynb", cwd=tmp_path)
    configure(tmp_path, worker=[code("answer = total\nprint(answer)"), said("It is 4.")])
    ran = covey_command("notebook", "--continue=n.unfinished.ipynb", "--goal=Finish", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert "nfinished" not in (tmp_path / "n.ipynb").read_text()


@pytest.fixture
def own_notebook(analysis):
    analysis.out = analysis.data.with_name("own.ipynb")

    def write(*sources):
        nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), analysis.out)

    return write


def test_an_edit_during_the_run_is_not_written_over(analysis, own_notebook):
    def edit_and_answer():
        own_notebook(LOAD, "mine = 1")
        return said("It is 2.")

    own_notebook(LOAD)
    worker = [code("answer = np.size(df.amount)\nanswer"), edit_and_answer]
    result = analysis.run(data=[], continue_from=analysis.out, worker=worker, reflector=[DONE])
    assert "was edited during the run" in result.error.message
    assert analysis.sources() == [LOAD, "mine = 1"]
    assert analysis.sources(analysis.out.with_name("own.unfinished.ipynb"))[-1] == "It is 2."


def test_a_persons_cell_that_fails_is_named_before_a_model_is_asked(analysis, own_notebook):
    analysis.data.with_name(".keys.json").write_text("[1]")
    own_notebook(LOAD, "pd.read_json('.keys.json')")
    result = analysis.run(data=[], continue_from=analysis.out)
    assert (result.error.code, analysis.seen) == ("BAD_DATA", {})
    assert "cell 2 (pd.read_json('.keys.json')) fails: FileNotFoundError" in result.error.message


@pytest.mark.parametrize("text", ["", "[]", '{"nbformat": 4}', '{"nbformat": 3, "worksheets": []}'])
def test_what_is_no_notebook_is_refused(analysis, own_notebook, text):
    analysis.out.write_text(text)
    with pytest.raises(covey.UsageError, match="is not a Jupyter notebook"):
        analysis.run(data=[], continue_from=analysis.out)
