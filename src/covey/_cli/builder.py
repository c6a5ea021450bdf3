"""The questions that `covey group create` and `edit` ask on a terminal."""

from collections.abc import Sequence
from typing import Any

import questionary

from covey._cli.output import say
from covey._config.editing import Editor, value_of
from covey._errors import UsageError

_PATTERNS = {
    "round_robin": "members take turns",
    "supervisor": "one leads and delegates",
    "pipeline": "each member is a stage",
    "dynamic": "a selector picks who answers",
    "voting": "members vote",
    "handoff": "members pass the conversation on",
    "contract_net": "members bid for the job",
    "sleeptime": "a timer wakes a member",
}


def _text(question: str, default: str = "", *, needed: bool = False) -> str:
    def check(text: str) -> bool | str:
        return bool(text.strip()) or not needed or "This one is needed."

    return str(questionary.text(question, default, validate=check).unsafe_ask()).strip()


def _number(question: str, default: int) -> int:
    def check(text: str) -> bool | str:
        return not text or (text.isdecimal() and int(text) > 0) or "Give a whole number above 0."

    return int(questionary.text(f"{question} [{default}]", validate=check).unsafe_ask() or default)


def _pick(question: str, choices: Sequence[Any]) -> str:
    return str(questionary.select(question, choices).unsafe_ask())


def _ask_member(editor: Editor, group: str) -> bool:
    if not (name := _text("Member's name (empty to finish):", needed=not editor.members(group))):
        return False
    keys: dict[str, Any] = {}
    if name in editor.members(group):
        say(f'"{name}" is a member already.', "yellow")
        return True
    if name not in editor.known_members():
        keys["instructions"] = _text("Instructions:")
        if not editor.has_model:
            keys["model"] = _text("Model, as provider:name:", needed=True)
    role = _pick("Role:", ["regular", "supervisor", "specialist", "observer"])
    keys |= {"role": role} if role != "regular" else {}
    keys |= {"domain": _text("Domain:", needed=True)} if role == "specialist" else {}
    if listed := [part.strip() for part in _text("Capabilities, with commas:").split(",")]:
        keys |= {"capabilities": list(filter(None, listed))} if any(listed) else {}
    editor.add_member(group, name, keys)
    return True


def _ask_pattern(editor: Editor, group: str) -> None:
    members = editor.members(group)
    choices = [questionary.Choice(f"{name}: {about}", name) for name, about in _PATTERNS.items()]
    pattern: dict[str, Any] = {"type": (kind := _pick("Pattern:", choices))}
    if kind in ("supervisor", "handoff"):
        key = "leader" if kind == "supervisor" else "start"
        pattern[key] = _pick("Who is asked first?", members)
    elif kind == "pipeline":
        stages = _text("Stages, in order:", ", ".join(members), needed=True)
        pattern["stages"] = [stage.strip() for stage in stages.split(",") if stage.strip()]
    elif kind == "dynamic":
        selectors = ["capability", "load_balancing", "random", "supervisor"]
        pattern["selector"] = _pick("Selector:", selectors)
    elif kind == "voting":
        pattern["quorum"] = _number("Quorum:", len(members) // 2 + 1)
    elif kind == "sleeptime":
        pattern["check_interval"] = _number("Seconds between checks:", 1200)
        quiet = {
            "type": "time_elapsed",
            "duration": _number("Seconds of quiet that wake it:", 5400),
        }
        pattern["triggers"] = [{"name": "quiet", "condition": quiet}]
    editor.set_pattern(group, pattern)


def build(editor: Editor, name: str | None) -> str | None:
    """Gives the group's name, once it is saved."""
    name = name or _text("Group's name:", needed=True)
    editor.add_group({"name": name, "pattern": {"type": "round_robin"}})
    if description := _text("Description:"):
        editor.set(name, "description", description)
    while _ask_member(editor, name):
        pass
    _ask_pattern(editor, name)
    return name if revise(editor, name) else None


def revise(editor: Editor, name: str) -> bool:
    """Whether it was saved. A mistake is shown, and can be fixed without starting again."""
    steps = ["Save", "Description", "Pattern", "Add members", "Remove a member", "Set a key"]
    while (step := _pick(f"{name}: what next?", [*steps, "Quit without saving"])) in steps:
        try:
            if step == "Save":
                editor.save()
                return True
            _take(step, editor, name)
        except UsageError as error:
            say(f"error: {error}", "red")
    return False


def _take(step: str, editor: Editor, name: str) -> None:
    if step == "Description":
        now = str(editor.group(name).get("description", ""))
        editor.set(name, "description", _text("Description:", now))
    elif step == "Set a key":
        key = _text("Key, such as limits.max_turns:", needed=True)
        editor.set(
            name, key, value_of(given) if (given := _text("Value (empty removes):")) else None
        )
    elif step == "Add members":
        while _ask_member(editor, name):
            pass
    elif not editor.members(name):
        raise UsageError("Add a member first.")
    elif step == "Pattern":
        _ask_pattern(editor, name)
    else:
        editor.remove_member(name, _pick("Which?", editor.members(name)))
