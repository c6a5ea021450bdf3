import asyncio

import pytest
from support import skip_without_sandbox

import covey
from covey.testing import ScriptedModel, call


class Analysis:
    """A real kernel and a scripted model, which keeps what each role was shown."""

    def __init__(self, folder):
        self.out = folder / "out" / "result.ipynb"
        self.data = folder / "sales.csv"
        self.data.write_text("shop,amount\na,1.5\nb,2.5\n")
        self.seen = {}

    def run(self, *, data=None, goal="What is the total?", planner=None, **options):
        scripts = {role: options.pop(role, []) for role in ("worker", "reflector", "reviewer")}
        scripts["planner"] = planner or [
            *[call("complete_planning")] * 2,
            call("delegate_task", task="Add it up."),
        ]

        def reply(request):
            self.seen.setdefault(request.agent, []).append(request.messages[-1].text)
            script = scripts[request.agent]
            return script[request.index] if request.index < len(script) else "I have no idea."

        model = ScriptedModel(reply)
        return asyncio.run(
            covey.notebook.analyse(
                data or self.data, goal=goal, out=self.out, model=model, **options
            )
        )


@pytest.fixture
def analysis(tmp_path):
    skip_without_sandbox()
    return Analysis(tmp_path)
