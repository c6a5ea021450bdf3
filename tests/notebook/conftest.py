import asyncio
import collections
import sys
from types import SimpleNamespace

import nbformat
import pytest
from support import skip_without_sandbox

import covey
from covey.notebook._kernel import Kernel
from covey.testing import ModelError, ScriptedModel, call


class Analysis:
    """A real kernel and a scripted model, which keeps what each role was shown."""

    def __init__(self, folder):
        self.out = folder / "out" / "result.ipynb"
        self.unfinished = folder / "out" / "result.unfinished.ipynb"
        self.files = folder / "out" / "result_files"
        self.data = folder / "sales.csv"
        self.data.write_text("shop,amount\na,1.5\nb,2.5\n")
        self.seen = {}
        self.takes_images, self.pictures, self.refused = True, [], collections.Counter()

    def start(self, *, data=None, goal="What is the total?", planner=None, **options):
        scripts = {role: options.pop(role, []) for role in ("worker", "reflector", "reviewer")}
        scripts["planner"] = planner or [
            *[call("complete_planning")] * 2,
            call("delegate_task", task="Add it up."),
        ]
        self.seen = {}

        def reply(request):
            self.seen.setdefault(request.agent, []).append(request.messages[-1].text)
            if pictures := [file.data for file in request.messages[-1].files]:
                self.pictures.append(pictures)
                if not self.takes_images:
                    self.refused[request.agent] += 1
                    return ModelError(kind="unsupported_file")
            script, index = scripts[request.agent], request.index - self.refused[request.agent]
            said = script[index] if index < len(script) else "I have no idea."
            return said() if callable(said) else said

        data = self.data if data is None else data
        model = ScriptedModel(reply)
        return covey.notebook.analyse(data, goal=goal, out=self.out, model=model, **options)

    def run(self, **options):
        return asyncio.run(self.start(**options))

    def sources(self, path=None):
        notebook = nbformat.read(path or self.out, as_version=4)
        nbformat.validate(notebook)
        return [cell.source for cell in notebook.cells]


@pytest.fixture
def analysis(tmp_path, monkeypatch):
    """Checkpoints go by a fake clock, on which only a cell that begins with "# slow" takes time."""
    skip_without_sandbox()
    now, execute = [0], Kernel.execute

    def timed(kernel, code):
        now[0] += 60 * code.startswith("# slow")
        return execute(kernel, code)

    monkeypatch.setattr(Kernel, "execute", timed)
    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr("covey.notebook._kernel_cache.time", clock)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)  # or each kernel compiles pandas again
    return Analysis(tmp_path)
