"""No output option replaces an input, a store or another output."""

import pytest
from support import run, says
from typer.testing import CliRunner

import covey
from covey._cli.app import make_app


@pytest.mark.parametrize(
    "line",
    [
        "runs show r --html .covey/state.db",
        "runs show r --html .covey/state.db-wal",
        "runs show r --html link",
        "runs show r --html covey.toml",
        "runs export r --store new.db --out new.db",
        "liveness --html .covey/state.db",
        "liveness input --html input",
        "sim desk:g hi --html desk.py",
        "sim desk:g hi --html x --junit ./x",
        "sim desk:g --replay input --html hard",
        "lab route input --out input",
        "lab run-benchmark --coord-method gossip_consensus --out x --html x",
        "lab run-benchmark --coord-method gossip_consensus --out x --trace x",
        "lab run-coordination-study --out study --spec input --html input",
        "lab run-coordination-study --out study --html study/episodes.jsonl",
        "check --run r --contract input --out input",
        "notebook input --goal g --out input --force",
        "group export g --out input",
    ],
)
def test_it_is_refused_before_any_work(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    group = covey.Group("g", covey.Pipeline(["a"]), [says("a")], store=tmp_path / ".covey/state.db")
    run(group.run("hi", run_id="r"))
    member = '{ name = "a", model = "ollama:x", instructions_path = "input" }'
    (tmp_path / "covey.toml").write_text(
        f'[[groups]]\nname = "g"\npattern = "round_robin"\nmembers = [{member}]'
    )
    for name in ("input", "desk.py"):
        (tmp_path / name).write_text("# mine")
    (tmp_path / "link").symlink_to(".covey/state.db")
    (tmp_path / "hard").hardlink_to("input")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    error = CliRunner().invoke(make_app(), line.split()).exception
    assert isinstance(error, covey.UsageError) and "would be overwritten" in str(error)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
