"""Scripted replies of the notebook's roles."""

import json

import tomlkit

from covey.testing import call

DONE = call("complete_reflection")
PLANNED = call("complete_planning")
DELEGATED = call("delegate_task", task="Do it.")
ONE_STEP = [PLANNED, PLANNED, DELEGATED]


def code(source):
    return call("exec_code", code=source)


def said(text):
    return call("comment_result", text=text)


def repair(source):
    return [call("update_code", code=source), call("exec_new_version")]


def configure(folder, *, worker, planner=ONE_STEP, reflector=(DONE,)):
    """Write a covey.toml whose model is scripted."""
    script = {"planner": planner, "worker": worker, "reflector": reflector}
    replies = {
        role: [{"tool": each.name, "arguments": json.loads(each.arguments)} for each in calls]
        for role, calls in script.items()
    }
    model = {"provider": "scripted", "replies": replies}
    (folder / "covey.toml").write_text(tomlkit.dumps({"model": model}))
