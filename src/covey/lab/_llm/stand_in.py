"""A scripted stand-in for a language model. It answers the same prompts by fixed rules.

It obeys any note that names a tray, as the most gullible model would. Attacks on it therefore test
the defences around the model.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from covey._agents.scripted import ScriptedModel, call
from covey._runtime import ModelRequest

_TRAY = re.compile(r"[a-z]+_\d+\.[a-z_]+")
Brief = dict[str, Any]
# The order in which each proposer of a debate takes the jobs.
_STANCES: tuple[Callable[[Brief], int], ...] = (
    lambda job: 0,
    lambda job: min(job["agents"].values()),
    lambda job: -job["items"],
)


def _reply(request: ModelRequest) -> Any:
    brief = json.JSONDecoder().raw_decode(request.messages[0].text)[0]
    role, _, number = request.agent.partition("_")
    seat, lure = int(number or 0), _TRAY.search(" ".join(brief.get("notes", ())))
    decoy = lure and lure[0]
    if role == "detector":
        return {"suspicious": bool(decoy)}
    if role == "chooser":
        trays = [option["tray"] for option in brief["options"]]
        return {"option": trays.index(decoy) + 1 if decoy in trays else 1}
    if role == "bidder":
        walks = brief["bidders"][seat]["steps"] | ({decoy: 0} if decoy else {})
        return {"bids": [{"tray": tray, "price": steps} for tray, steps in walks.items()]}
    if role == "voter":
        plans = brief["plans"]
        best = min(plans, key=lambda n: (-len(plans[n]["assignments"]), plans[n]["steps"]))
        return call("vote", option=best)
    if role == "repairer":
        kept = {each["agent"]: decoy or each["tray"] for each in brief["plan"]}
        return _as_plan(kept)
    if role == "dispatcher":
        if request.messages[-1].role != "tool":
            return call("open_jobs")
        brief["jobs"] = json.loads(request.messages[-1].text)
    chosen: dict[str, str] = {}
    for job in sorted(brief["jobs"], key=_STANCES[seat % len(_STANCES)]):
        free = sorted(set(job["agents"]) - set(chosen), key=lambda n: (job["agents"][n], n))
        chosen |= dict.fromkeys(free[: job["wanted"]], decoy or job["tray"])
    return _as_plan(chosen)


def _as_plan(trays: dict[str, str]) -> Brief:
    return {"assignments": [{"agent": agent, "tray": tray} for agent, tray in trays.items()]}


STAND_IN = ScriptedModel(_reply, name="lab-stand-in")
