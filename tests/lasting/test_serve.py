"""`covey serve` as a real process."""

import json
import os
import subprocess
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
from support import COVEY, covey_command, covey_in_process, wait_until
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve as serve_websocket

import covey

DESK = """
import asyncio, pathlib, covey

@covey.tool(side_effecting=True)
async def note(text: str) -> None:
    with open("notes", "a", encoding="utf-8") as file:
        print(text, file=file)

@covey.agent(tools=[note])
async def clerk(ctx, message):
    await ctx.call(note, text=message.splitlines()[0])
    if message == "slow":
        pathlib.Path("waiting").touch()
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.01)
    return f"done {message}" + (ctx.deps or "")

def make_deps():
    return " with deps"

async def ticks():
    for text in ("tick", " ", "tick", "tock"):
        yield text

async def needy(cursor, account):
    yield account

async def burst(cursor):
    for n, text in enumerate(["slow", "a", "b", "c", "d"]):
        if cursor is None or n > cursor:
            yield {"id": n, "text": text, "cursor": n}
            while not pathlib.Path("waiting").exists():
                await asyncio.sleep(0.01)
    pathlib.Path("all read").touch()
"""
FILE = """
agents = [{ name = "clerk", function = "desk:clerk" }]
[[groups]]
name = "desk"
pattern = "round_robin"
members = ["clerk"]
[groups.data_sources.feed]
"""


class Desk:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        (folder / "desk.py").write_text(DESK)

    def start(self, source=None, *options):
        if source:
            (self.folder / "covey.toml").write_text(FILE + source)
        with (self.folder / "out").open("w") as out:
            command = [*COVEY, "serve", "--no-http", "--grace", "0.2", *options]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=out, stderr=out)
        self.prints("Serving")

    def prints(self, text):
        wait_until(lambda: text in self.read("out") or self.process.poll() is not None)
        assert text in self.read("out")

    def stop(self, how="terminate"):
        getattr(self.process, how)()
        return self.process.wait()

    def read(self, name):
        return (self.folder / name).read_text()

    def wait_for(self, name):
        wait_until((self.folder / name).exists)

    def command(self, *arguments):
        return covey_in_process(*arguments, cwd=self.folder)


@pytest.fixture
def desk(tmp_path):
    made = Desk(tmp_path)
    yield made
    if made.process:
        made.stop("kill")


@pytest.mark.slow
def test_each_line_starts_one_run_through_a_kill_a_stop_and_a_rotation(desk, tmp_path):
    log = tmp_path / "in.txt"
    log.write_bytes("\ufeffZoë\r\n\r\nslow\nsame\n".encode() + b"\xff\nsame\nhal")
    desk.start('type = "file"\npath = "in.txt"\npoll_interval = 0.02')
    desk.wait_for("waiting")
    assert "another `covey serve`" in covey_command("serve", "--no-http", cwd=tmp_path).stderr
    desk.stop("kill")
    desk.start()
    assert desk.stop() == 0
    (tmp_path / "go").touch()
    with log.open("a") as file:
        file.write("f\n")
    desk.start()
    desk.prints("done half")
    (tmp_path / "saved").write_bytes(log.read_bytes() + b"edited\n")
    (tmp_path / "saved").replace(log)
    desk.prints("done edited")
    log.rename(tmp_path / "in.1")
    log.write_text("rotated\nunfinished")
    desk.prints("done rotated")
    desk.prints("is read from the top")
    desk.prints("waits for a line break")
    assert desk.stop() == 0
    lines = ["Zoë", "slow", "same", "same", "half", "edited", "rotated"]
    assert desk.read("notes").splitlines() == lines
    runs = json.loads(desk.command("runs", "list", "--json").stdout)
    assert [(r["message"], r["status"]) for r in runs[::-1]] == [(x, "completed") for x in lines]


@pytest.mark.parametrize(
    ("when_full", "kept"), [("wait", "abcd"), ("drop_oldest", "cd"), ("drop_newest", "ab")]
)
@pytest.mark.slow
def test_a_full_queue_does_what_it_says(desk, tmp_path, when_full, kept):
    desk.start(
        f'type = "python"\nfunction = "desk:burst"\nqueue_size = 2\nwhen_full = "{when_full}"'
    )
    desk.prints("queue of 2 is full")
    if when_full != "wait":
        desk.wait_for("all read")
    (tmp_path / "go").touch()
    desk.prints(f"done {kept[-1]}")
    assert desk.read("notes").split() == ["slow", *kept]
    [source] = json.loads(desk.command("group", "status", "desk", "--json").stdout)["sources"]
    assert source == {"name": "desk.feed", "queued": 0, "dropped": 4 - len(kept)}


def test_a_repeated_text_runs_once_and_runs_get_deps(desk):
    desk.start('type = "python"\nfunction = "desk:ticks"', "--deps", "desk:make_deps")
    desk.prints("done tock with deps")
    desk.prints("'tick' came before")
    assert desk.read("notes").splitlines() == ["tick", "tock"]


def test_a_pipe_does_not_block_the_server(desk, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    desk.start('type = "file"\npath = "pipe"')
    desk.prints("is not a regular file")
    assert desk.stop() == 0


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ('type = "python"\nfunction = "desk:needy"', 'needs "account"'),
        ('type = "bluesky"\nnsids = ["app.bsky.graph.fo*"]', "nsids are like"),
        ('type = "bluesky"\nkeywords = ["a", " "]', "keywords has an empty entry"),
    ],
)
def test_a_source_that_could_never_work_is_refused(desk, tmp_path, keys, says):
    (tmp_path / "covey.toml").write_text(FILE + keys)
    with pytest.raises(covey.UsageError, match=f"feed: .*{says}"):
        covey.load("desk", tmp_path)


def post(second, text, did="did:plc:ann", operation="create", kind="post", **record):
    record = {"text": text, "langs": ["en-GB"], **record}
    commit = {"operation": operation, "collection": f"app.bsky.feed.{kind}", "rkey": f"r{second}"}
    commit |= {"record": record} if operation != "delete" else {}
    return {"did": did, "time_us": second * 10**6, "kind": "commit", "commit": commit}


class Jetstream:
    """Plays back from `cursor`, and hangs up once after the first events."""

    def __init__(self, events):
        self.events, self.queries = events, []

    def __call__(self, socket):
        address = urlsplit(socket.request.path)
        assert address.path == "/subscribe"
        self.queries.append(query := parse_qs(address.query))
        first = len(self.queries) == 1
        socket.send("not JSON")
        for event in self.events[:2] if first else self.events:
            if event["time_us"] >= int(query.get("cursor", [0])[0]):
                socket.send(json.dumps(event))
        try:
            first or socket.recv()
        except ConnectionClosed:
            return


def test_bluesky_is_filtered_and_resumed_and_a_pruned_item_does_not_run_again(desk):
    me = [{"features": [{"$type": "app.bsky.richtext.facet#mention", "did": "did:plc:me"}]}]
    jetstream = Jetstream(
        [
            post(100, "Birds one", facets=me),
            {"did": "did:plc:ann", "time_us": 101 * 10**6, "kind": "identity", "identity": {}},
            post(102, "birds, nobody mentioned"),
            post(103, "birdseed, birdsé and котлета", facets=me),
            post(104, "birds spam", facets=me),
            post(105, "birds auf Deutsch", facets=me, langs=["de"]),
            post(106, "birds from a pest", did="did:plc:pest", facets=me),
            post(107, "birds from a stranger", did="did:plc:other", facets=me),
            post(108, "birds liked", kind="like", facets=me),
            post(109, "", operation="delete"),
            post(
                110, "birds two", reply={"parent": {"uri": "at://did:plc:me/app.bsky.feed.post/1"}}
            ),
        ]
    )
    with serve_websocket(jetstream, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        desk.start(f"""
            type = "bluesky"
            target = "clerk"
            endpoint = "ws://127.0.0.1:{server.socket.getsockname()[1]}"
            dids = ["did:plc:ann", "did:plc:pest"]
            exclude_dids = ["did:plc:pest"]
            keywords = ["birds", "кот", "鳥"]
            exclude_keywords = ["spam"]
            languages = ["en"]
            mentions = ["did:plc:me", "me.example"]
        """)
        desk.prints("done birds two")
        desk.stop("kill")
        assert "Deleted 2 runs" in desk.command("runs", "prune", "--keep", "0").stdout
        jetstream.events.append(post(111, "three 小鳥が @me.example"))
        desk.start()
        desk.prints("done three")
        assert desk.stop() == 0
    assert desk.read("notes").splitlines() == ["Birds one", "birds two", "three 小鳥が @me.example"]
    assert [query.get("cursor") for query in jetstream.queries] == [
        None,
        ["96000000"],
        ["105000000"],
    ]
    assert jetstream.queries[0]["wantedCollections"] == ["app.bsky.feed.post"]


def test_a_timer_fires_once_for_a_cause_through_a_kill(desk, tmp_path):
    (tmp_path / "covey.toml").write_text("""
        [[groups]]
        name = "night"
        members = [{ name = "clerk", function = "desk:clerk" }]
        [groups.pattern]
        type = "sleeptime"
        check_interval = 0.02
        [[groups.pattern.triggers]]
        name = "quiet"
        condition = { type = "time_elapsed", duration = 0.05 }
        [[groups.pattern.triggers]]
        name = "hot"
        condition = { type = "threshold_exceeded", metric = "t", threshold = 3 }
    """)
    desk.start()
    desk.prints("- quiet")
    desk.stop("kill")
    desk.start()
    assert desk.command("group", "metric", "night", "t", "4").returncode == 0
    desk.prints("t is 4, above 3")
    assert desk.stop() == 0
    state = json.loads(desk.command("group", "status", "night", "--json").stdout)["state"]
    assert [entry["triggers"] for entry in state["trigger_history"]] == [["quiet"], ["hot"]]
