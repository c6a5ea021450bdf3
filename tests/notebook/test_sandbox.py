import os
import socket
import subprocess
import sys

import msgspec
import pytest
from support import skip_without_sandbox

import covey
from covey.notebook._kernel import Kernel
from covey.notebook._sandbox import cache_bytecode, environment
from covey.testing import call

TRIALS = """\
import os, socket

def outcome(action):
    try:
        action()
    except (OSError, MemoryError) as error:
        return getattr(error, "strerror", None) or type(error).__name__
    return "allowed"

print("own folder:", outcome(lambda: open("mine.txt", "w").close()))
print("outside:", outcome(lambda: open({outside!r}, "w").close()))
print("data:", outcome(lambda: open("../sales.csv", "a").close()))
print("neighbour:", outcome(lambda: open({neighbour!r}).close()))
print("loopback:", outcome(lambda: socket.create_connection({address!r}).close()))
print("memory:", outcome(lambda: bytes(3 * 2**30)))
print("key:", os.environ.get("OPENAI_API_KEY"))
os.symlink({neighbour!r}, "link.txt")
answer = 1"""


def test_the_sandbox_refuses_writes_outside_the_network_and_keys(analysis, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    outside, neighbour = tmp_path / "outside.txt", tmp_path / "private.txt"
    neighbour.write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        trials = TRIALS.format(outside=str(outside), neighbour=str(neighbour), address=address)
        result = analysis.run(
            worker=[call("exec_code", code=trials), call("comment_result", text="Walled in.")],
            reflector=[call("complete_reflection")],
            memory_mb=2048,
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert result.status == "completed"
    assert result.trace.calls("run_cell")[-1].tool_call.output["text"].splitlines() == [
        "own folder: allowed",
        "outside: Read-only file system",
        "data: Read-only file system",
        "neighbour: No such file or directory",
        "loopback: Connection refused",
        "memory: MemoryError",
        "key: None",
    ]
    assert not outside.exists()
    assert [file.name for file in (analysis.out.parent / "result_files").iterdir()] == ["mine.txt"]


@pytest.mark.slow
def test_a_kernel_that_hangs_dies_or_floods_is_rebuilt(analysis, monkeypatch):
    execute = Kernel.execute

    def impatient(kernel, code):
        """Only the cell that hangs gets a short limit, since the others may be slow under load."""
        if "time.sleep" in code:
            kernel._job = msgspec.structs.replace(kernel._job, cell_timeout=0.5)
        return execute(kernel, code)

    monkeypatch.setattr(Kernel, "execute", impatient)
    versions = ["import os; os._exit(7)", "while True: print('x' * 10**5, flush=True)"]
    versions += [
        "import subprocess\nfor _ in range(40): subprocess.Popen(['sleep', '600'])",
        "print(n)",
    ]
    cells = ["n = df.amount.sum()", "import time; time.sleep(600)"]
    result = analysis.run(
        worker=[call("exec_code", code=cell) for cell in cells],
        reflector=[
            action
            for version in versions
            for action in (call("update_code", code=version), call("exec_new_version"))
        ],
        max_repairs=4,
    )
    hung, died, flooded, crowded = analysis.seen["reflector"][0:8:2]
    assert "It passed the limit of 32 processes" in crowded
    assert "It ran past the limit of 0.5 s" in hung
    assert "The kernel died with status 7" in died
    assert "Its output passed the limit" in flooded
    assert result.trace.calls("run_cell")[-1].tool_call.output["text"] == "4.0"


def test_without_bubblewrap_it_says_so(analysis, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: str(tmp_path / name))
    with pytest.raises(covey.UsageError, match=r"bubblewrap is not installed.*--no-sandbox"):
        analysis.run()
    assert not analysis.seen


@pytest.mark.parametrize("forbidden", [False, True])
def test_libraries_are_compiled_once_outside_the_sandbox(tmp_path, monkeypatch, forbidden):
    (package := tmp_path / "big_library").mkdir()
    (package / "__init__.py").touch()
    (package / "part.py").write_text("open('imports', 'a').write('x')")
    (tmp_path / "imports").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", forbidden)
    for _ in range(2):
        cache_bytecode(tmp_path, ["big_library.part", "not_installed.part"])
    assert (tmp_path / "imports").read_text() == ("" if forbidden else "x")
    assert any(package.glob("__pycache__/part.*")) != forbidden


def test_python_may_be_started_by_a_path_through_another_folder(tmp_path):
    skip_without_sandbox()
    code = "import pathlib, covey.notebook._sandbox as s; s.require_sandbox(pathlib.Path.cwd())"
    roundabout = f"{tmp_path}/{os.path.relpath(sys.executable, tmp_path)}"
    assert subprocess.run([roundabout, "-c", code], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("said", "setting", "fix"),
    [
        (
            "setting up uid map: Permission denied",
            "apparmor_restrict_unprivileged_userns=1",
            "AppArmor forbids them, as",
        ),
        (
            "loopback: Failed RTM_NEWADDR: Operation not permitted",
            "none=0",
            "/etc/apparmor.d/bwrap",
        ),
        ("No permissions to create new namespace", "unprivileged_userns_clone=0", "userns_clone=1"),
    ],
)
def test_where_namespaces_are_forbidden_it_gives_the_fix(
    analysis, tmp_path, monkeypatch, said, setting, fix
):
    # A stand-in for bubblewrap, which says what the real one says on such a machine.
    program = tmp_path / "bwrap"
    program.write_text(f"#!/bin/sh\necho 'bwrap: {said}' >&2\nexit 1\n")
    program.chmod(0o755)
    (tmp_path / "kernel").mkdir()
    name, value = setting.split("=")
    (tmp_path / "kernel" / name).write_text(f"{value}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("covey.notebook._sandbox._SETTINGS", tmp_path)
    with pytest.raises(
        covey.UsageError, match="is installed but may not make namespaces"
    ) as raised:
        analysis.run()
    assert fix in str(raised.value)


AS_ON_MACOS = """\
import resource

def setrlimit(kind, limits, real=resource.setrlimit):
    if kind == resource.RLIMIT_AS:
        raise ValueError("current limit exceeds maximum limit")
    real(kind, limits)

resource.setrlimit = setrlimit
"""


@pytest.mark.slow
def test_without_a_limit_on_address_space_it_starts_and_watches_the_memory(
    analysis, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_MACOS)
    monkeypatch.setattr(
        "covey.notebook._kernel.environment",
        lambda home: environment(home) | {"PYTHONPATH": str(tmp_path)},
    )
    greedy = call("exec_code", code="answer = np.ones(2**27 + 2**24)")
    analysis.run(worker=[greedy], sandbox=False, memory_mb=1024)
    assert "It passed the limit of 1,024 MB of memory" in analysis.seen["reflector"][0]
