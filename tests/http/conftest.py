"""`covey serve` as a real process on loopback. Its one model is scripted."""

import json
import os
import re
import subprocess

import httpx2
import pytest
from support import COVEY, wait_until

os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"

DESK = """
import asyncio, pathlib, covey

@covey.tool(side_effecting=True)
async def note(text: str) -> None:
    with open("notes", "a", encoding="utf-8") as file:
        print(text, file=file)

@covey.tool(side_effecting=True, approval=True)
async def pay() -> str:
    return "paid"

@covey.tool(side_effecting=True)
async def wire() -> str:
    raise ConnectionError("reset")

@covey.agent(tools=[note, pay, wire])
async def clerk(ctx, message):
    await ctx.call(note, text=message)
    if message.startswith("hold "):
        while not pathlib.Path(message).exists():
            await asyncio.sleep(0.02)
    if message == "ask":
        return "hello " + await ctx.ask_person("Who is it?")
    if message == "break":
        raise RuntimeError("it broke")
    if message in ("pay", "wire"):
        return await ctx.call(message)
    if message == "recall":
        return "|".join(each.text for each in ctx.history)
    return f"done {message}" + "".join(f" {value}" for value in ctx.facts.values())
"""
FILE = """
[[groups]]
name = "desk"
pattern = "round_robin"
members = [{ name = "clerk", function = "desk:clerk" }]
data_sources.hook = { type = "webhook", queue_size = 1, id_header = "X-Delivery" }

[[groups]]
name = "two/step ü"
pattern = { type = "pipeline", stages = ["draft", "edit"] }
members = [
  { name = "draft", model = { provider = "scripted", replies = ["a rough draft"], delay = 0.1 } },
  { name = "edit", model = { provider = "scripted", replies = ["The answer."] } },
]
"""


class Server:
    def __init__(self, folder, *options, token=None, file=FILE):
        folder.mkdir(exist_ok=True)
        (folder / "desk.py").write_text(DESK)
        (folder / "covey.toml").write_text(file)
        self.folder, self.options, self.token, self.port = folder, options, token, "0"
        self.spawn()

    def spawn(self):
        command = [*COVEY, "serve", "--port", self.port, "--grace", "1", *self.options]
        env = {**os.environ, "COVEY_TOKEN": self.token or ""}
        with (self.folder / "out").open("w") as out:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=out, stderr=out, env=env
            )
        return self

    def ready(self):
        wait_until(lambda: "Serving" in self.printed or self.process.poll() is not None)
        found = re.search(r"http://127.0.0.1:(\d+)", self.printed)
        assert found, self.printed
        self.url, self.port = found[0], found[1]
        self.headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        self.http = httpx2.Client(base_url=self.url, headers=self.headers, timeout=60)
        return self

    @property
    def printed(self):
        return (self.folder / "out").read_text()

    def noted(self, text):
        notes = self.folder / "notes"
        return notes.read_text().splitlines().count(text) if notes.exists() else 0

    def release(self, message):
        (self.folder / message).touch()

    def start(self, message, wait="false", **more):
        body = {"group": "desk", "message": message, **more}
        return self.http.post("/runs", params={"wait": wait}, json=body)

    def ended(self, run_id):
        return self.http.get(f"/runs/{run_id}?wait=true").json()

    def events(self, run_id, after=None):
        headers = {} if after is None else {"Last-Event-ID": after}
        with self.http.stream("GET", f"/runs/{run_id}/events", headers=headers) as response:
            fields = {}
            for line in response.iter_lines():
                if line:
                    fields.update([line.split(": ", 1)])
                elif "data" in fields:
                    data = json.loads(fields.pop("data"))
                    assert data["type"] == fields["event"]
                    yield fields["id"], data

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    made = Server(tmp_path_factory.mktemp("served"))
    try:
        yield made.ready()
        assert "Traceback" not in made.printed
    finally:
        made.kill()


@pytest.fixture
def serve(tmp_path):
    made = []

    def start(*options, **settings):
        made.append(Server(tmp_path / f"server{len(made)}", *options, **settings))
        return made[-1]

    yield start
    for each in made:
        each.kill()
