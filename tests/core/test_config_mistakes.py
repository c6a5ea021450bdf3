"""Whatever value stands at whatever key of covey.toml, it loads or is refused with a message."""

import copy
import datetime
import os
import random
import tomllib

import pytest
import tomlkit

import covey

CODE = """
import dataclasses, covey

@covey.tool(side_effecting=True)
def assess(who: str) -> str: ...
def check(trace): ...
async def clerk(ctx, message): ...
async def items(cursor): yield

@dataclasses.dataclass
class Answer:
    text: str
"""
FILE = """
store = "runs.db"
limits = { max_turns = 9, turn_timeout = 5, max_cost = 1.5, retries = 1 }
model = { provider = "scripted", replies = ["a", { tool = "assess", arguments = {} }], delay = 1 }

[[agents]]
name = "a"
description = "A"
capabilities = ["tax"]
instructions_path = "mistakes.py"
tools = ["mistakes:assess"]
output = "mistakes:Answer"
max_messages = 4
fallback_models = ["ollama:other"]
memory.notes = { content = "x", permission = "append", memory_type = "archival" }

[agents.model]
provider = "openai"
model = "m"
base_url = "http://127.0.0.1:1/v1"
api_key_env = "KEY"
temperature = 0.5
max_tokens = 9
settings = { seed = 1 }
input_price = 1
output_price = 2

[[agents.mcp]]
command = ["server"]
env = { A = "b" }
only = ["t"]
prefix = "p"
options = { t = { side_effecting = true, key = ["k"] } }

[[agents]]
name = "b"
function = "mistakes:clerk"

[[agents]]
name = "c"
url = "http://127.0.0.1:1"

[[groups]]
name = "main"
members = ["a", { name = "b", role = { specialist = { domain = "tax" } } }]
liveness = { patience = 9 }
shared_memory.plan = { content = "x", access = { a = "read_only" } }
data_sources.hook = { type = "webhook", queue_size = 2, id_header = "X-Id", concurrency = 2 }
data_sources.log = { type = "file", path = "log", when_full = "wait" }

[groups.pattern]
type = "pipeline"
stages = ["a", { agent = "b", timeout = 3, on_failure = "retry", max_attempts = 2 }]

[groups.contract]
required = ["assess"]
order = [["t", "assess", ["who"]]]
at_most_once = { assess = { arguments = ["who"], scope = "store" } }
checks = ["mistakes:check"]
enforce = true

[[groups]]
name = "turns"
members = ["a", { name = "main", group = "main", active = false }]
pattern = { type = "round_robin", skip_unavailable = true }

[[groups]]
name = "led"
members = ["a", "b", "c"]
pattern = { type = "supervisor", leader = "a", delegation_strategy = "capability" }

[[groups]]
name = "vote"
members = ["a", "b"]
pattern = { type = "voting", quorum = 2, voting_rules = { tie_breaker = "random" } }

[[groups]]
name = "chosen"
members = ["a", "b"]
pattern = { type = "dynamic", selector = "capability", selector_config = {} }

[[groups]]
name = "watch"
members = ["a"]

[groups.pattern]
type = "sleeptime"
check_interval = 5

[[groups.pattern.triggers]]
name = "quiet"
priority = "low"
condition = { type = "time_elapsed", duration = 9 }
"""
LEFT_OUT = object()
VALUES = [
    *(
        LEFT_OUT,
        "",
        " ",
        "x",
        "a:b",
        "\0",
        "a\nb",
        "http://[",
        "~nobody-here/x",
        "x" * 300 + ":y",
        "x" * 5000,
    ),
    *(-1, 0, 2**62, 1.5, float("nan"), float("inf"), True, datetime.date(2020, 1, 1)),
    *([], [1], ["x"], [[]], [{}], {}, {"x": 1}, {"type": []}),
]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(inner, (*path, key))


@pytest.mark.filterwarnings("ignore")
def test_no_value_gives_a_raw_error(tmp_path):
    (tmp_path / "mistakes.py").write_text(CODE)
    file, sound, raw = tmp_path / "covey.toml", tomllib.loads(FILE), {}
    file.write_text(FILE)
    covey.load("main", file)
    changes = [(path, value) for path in places(sound) for value in VALUES]
    if not os.environ.get("COVEY_SEEDS"):
        changes = random.Random(0).sample(changes, 300)
    for path, value in changes:
        changed = holder = copy.deepcopy(sound)
        for key in path[:-1]:
            holder = holder[key]
        if value is LEFT_OUT:
            del holder[path[-1]]
        else:
            holder[path[-1]] = value
        file.write_text(tomlkit.dumps(changed))
        try:
            covey.load("main", file)
        except covey.UsageError:
            pass
        except Exception as error:
            raw.setdefault(f"{error!r:.80}", f"{path}: {value!r:.20}")
    assert not raw, "\n".join(f"{place} gives {error}" for error, place in raw.items())
