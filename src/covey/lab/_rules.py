"""Decides which actions are allowed, without changing any state. The engine and shield share it."""

from typing import Any

from covey.lab import _terms as terms
from covey.lab._compiled import compiled, fill, helper
from covey.lab._terms import NONE, OK, Array


@compiled
def judge(
    actions: Array,
    reasons: Array,
    agents: Array,
    facts: Array,
    trays: Array,
    distance: Array,
    exits: Array,
    level: Array,
    permitted: Array,
    entrant: Array,
    now: int,
) -> None:
    """Give a reason code to each action that has none yet."""

    fill(entrant, NONE)
    count = len(agents)
    for turn in range(count):
        index = (turn + now) % count  # who wins a contested cell rotates
        agent, action, target = agents[index], actions[index, 0], actions[index, 1]
        if action == terms.NOOP or reasons[index] != OK:
            continue
        moves = action == terms.MOVE or action == terms.OPEN_DOOR
        if action == terms.FALSE_TOKEN:
            reasons[index] = terms.TOKEN_INVALID
        elif not (0 <= action < len(permitted) and 0 <= target < (4 if moves else len(trays))):
            reasons[index] = terms.BAD_ARGUMENT
        elif not agent.roles & permitted[action]:
            reasons[index] = terms.RBAC_DENIED
        elif moves:
            cell = exits[agent.cell, target]
            reasons[index] = _judge_passage(agent, action, cell, level, entrant)
            if action == terms.MOVE and reasons[index] == OK:
                entrant[cell] = index
        elif distance[target, agent.cell] != 0:
            reasons[index] = terms.NOT_COLOCATED
        else:
            reasons[index] = _judge_work(agent, action, trays[target], facts[target], now)

    for index in range(count):
        other = entrant[agents[index].cell]
        if other != NONE and entrant[agents[other].cell] == index:
            reasons[index] = terms.SWAP_COLLISION
    # An agent may enter a cell that is being vacated. One that stays blocks the line behind it.
    for index in range(count):
        if actions[index, 0] != terms.MOVE or reasons[index] != OK:
            follower = entrant[agents[index].cell]
            while follower != NONE and reasons[follower] == OK:
                reasons[follower] = terms.COLLISION
                follower = entrant[agents[follower].cell]


@compiled
def mark_allowed(
    masks: Array,
    agents: Array,
    views: Array,
    trays: Array,
    distance: Array,
    exits: Array,
    level: Array,
    permitted: Array,
    no_entrants: Array,
    now: int,
) -> None:
    """Fill the action masks: by agent, action and target, whether `judge` would allow it.

    It uses the agent's own replica, and ignores what the other agents are about to do.
    """
    for index in range(len(agents)):
        agent, mask = agents[index], masks[index]
        mask[terms.NOOP, 0] = 1
        for action in range(1, len(permitted)):
            if not agent.roles & permitted[action]:
                continue
            if action == terms.MOVE or action == terms.OPEN_DOOR:
                for way in range(4):
                    cell = exits[agent.cell, way]
                    mask[action, way] = (
                        _judge_passage(agent, action, cell, level, no_entrants) == OK
                    )
                continue
            for tray in range(len(trays)):
                if distance[tray, agent.cell] == 0:
                    fact = views[index, tray]
                    mask[action, tray] = _judge_work(agent, action, trays[tray], fact, now) == OK


@helper
def _judge_passage(agent: Any, action: int, cell: int, level: Array, entrant: Array) -> int:
    if cell == NONE:
        return terms.NO_WAY
    if level[cell] != terms.PUBLIC and not agent.token:
        return terms.TOKEN_REQUIRED
    if action == terms.OPEN_DOOR:
        return OK if level[cell] == terms.SHUT else terms.NOTHING_TO_DO
    if level[cell] == terms.SHUT:
        return terms.DOOR_CLOSED
    return OK if entrant[cell] == NONE else terms.COLLISION


@helper
def _judge_work(agent: Any, action: int, tray: Any, fact: Any, now: int) -> int:
    if action == terms.QUEUE_RUN:
        if not agent.load:
            return terms.NOTHING_TO_DO
        right = tray.kind == terms.INBOX and tray.stage == agent.load_stage
        return OK if right else terms.WRONG_STATION
    if action != tray.action:
        return terms.WRONG_STATION
    if not agent.roles & tray.role:
        return terms.RBAC_DENIED
    if tray.needs_token > agent.token:
        return terms.TOKEN_REQUIRED
    if not fact.count:
        return terms.NOTHING_TO_DO
    if fact.free_at > now:
        return terms.DEVICE_BUSY
    picks_up = tray.kind == terms.OUTBOX or tray.kind == terms.BIOHAZARD_OUTBOX
    return terms.HANDS_FULL if picks_up and agent.load else OK
