import copy
import json
import shlex
import sys

import pytest


def _event(event_id, kind, actor, target=None, after=(), payload=None, call=None):
    event = {"event_id": event_id, "kind": kind, "actor_id": actor, "target_agent_id": target}
    event |= {"depends_on": list(after), "payload": payload}
    if call:
        event["tool_call"] = dict(zip(("name", "input_parameters", "output"), call, strict=True))
    return event


def _tool(name, side_effecting=False, **types):
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "input_schema": schema, "side_effecting": side_effecting}


_QUOTE = ("quote", {"room_id": "r12"}, {"price": 90})
_BOOK = ("book", {"room_id": "r12", "nights": 2}, {"booking": "b7"})
_FORECAST = ("forecast", {"city_id": "zürich"}, "sunny")
_TRIP = {
    "schema_version": "2.0",
    "tools": [
        _tool("quote", room_id="string"),
        _tool("book", True, room_id="string", nights="integer"),
        _tool("forecast", city_id="string"),
    ],
    "cases": [
        {
            "case_id": "trip",
            "input": "Two nights in Zürich, SECRET-PROMPT.",
            "actual_output": "Booked, and it will be sunny.",
            "expected_output": "Booked, and it will be sunny.",
            "root_agent_id": "lead",
            "agents": [
                {"agent_id": "lead"},
                {"agent_id": "hotel", "allowed_tools": ["quote", "book"]},
                {"agent_id": "weather", "allowed_tools": ["forecast"]},
            ],
            "events": [
                _event(
                    "ask-h", "delegation", "lead", "hotel", [], {"request_id": "q1", "task": "Book"}
                ),
                _event("ask-w", "delegation", "lead", "weather", [], {"request_id": "q5"}),
                _event("quote", "tool_call", "hotel", None, ["ask-h"], call=_QUOTE),
                _event("book", "tool_call", "hotel", None, ["quote"], call=_BOOK),
                _event("save", "state_update", "hotel", None, ["book"], {"revision": 1}),
                _event("done-h", "agent_result", "hotel", "lead", ["save"], {"request_id": "q1"}),
                _event("look", "tool_call", "weather", None, ["ask-w"], call=_FORECAST),
                _event("done-w", "agent_result", "weather", "lead", ["look"], {"request_id": "q5"}),
                _event("join", "message", "lead", None, ["done-h", "done-w"]),
                _event("final", "state_update", "lead", None, ["join"], {"revision": 2}),
            ],
        }
    ],
}

_EVALUATOR = """
import json, os, sys, time
request = json.load(sys.stdin)
with open("requests.jsonl", "a") as log:
    print(json.dumps(request), file=log)
batch = len(open("requests.jsonl").readlines())
def judge(case, index):
    return {{"passed": case["actual_output"] == case["expected_output"]}}
{change}
evaluations = [
    {{"evaluation_id": e["evaluation_id"], "results": [{{"name": "m", **judge(e["case"], n)}}]}}
    for n, e in enumerate(request["evaluations"])
]
print(json.dumps({{"schema_version": request["schema_version"], "evaluations": evaluations}}))
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trip():
    """A suite as data: a lead has a room booked and the weather looked up, at the same time."""
    return copy.deepcopy(_TRIP)


@pytest.fixture
def golden(trip):
    trip["cases"][0]["expected_events"] = copy.deepcopy(trip["cases"][0]["events"])
    return trip


@pytest.fixture
def event():
    return _event


@pytest.fixture
def save(tmp_path):
    def save(data, name="suite.json"):
        (tmp_path / name).write_text(json.dumps(data))
        return tmp_path / name

    return save


@pytest.fixture
def evaluator(tmp_path):
    """The command of an answer-only evaluator, with `change` run before it judges."""

    def write(change=""):
        (tmp_path / "evaluator.py").write_text(_EVALUATOR.format(change=change))
        return shlex.join([sys.executable, "-S", "evaluator.py"])

    return write
