"""Moves specimens through the process, as actions are carried out and time passes.

A specimen is always in exactly one holder: a tray, a running station or an agent's rack. A holder
is three linked lists, one for each priority, so the most urgent specimen always leaves first.
"""

import numpy as np

from covey.lab import _terms as terms
from covey.lab._compiled import compiled, helper
from covey.lab._layout import Layout
from covey.lab._terms import NONE, OK, Array

# A holder's row: the first of each list, the last of each list, and the count.
_LAST, COUNT = 3, 6
_EFFORT = 1000


def empty_holders(trays: int, agents: int) -> Array:
    holders = terms.filled((2 * trays + agents, COUNT + 1))
    holders[:, COUNT] = 0
    return holders


def draw_specimens(layout: Layout, rng: np.random.Generator) -> Array:
    """Draw every arrival and its outcomes in advance, so that all methods get the same work."""
    process, scale = layout.process, layout.scale
    arriving = rng.poisson(scale.arrival_rate, scale.horizon_steps)
    count = arriving.sum()
    classes = [process.priorities[name] for name in terms.PRIORITIES]
    shares = np.array([each.share for each in classes])
    allowed = np.array([each.due_s // process.step_s for each in classes])
    specimens = np.zeros(count, terms.SPECIMEN)
    specimens["arrival"] = np.repeat(np.arange(1, scale.horizon_steps + 1), arriving)
    specimens["priority"] = rng.choice(3, count, p=shares / shares.sum())
    specimens["due"] = specimens["arrival"] + allowed[specimens["priority"]]
    specimens["biohazard"] = rng.random(count) < process.biohazard_rate
    specimens["critical"] = rng.random(count) < process.critical_rate
    specimens["failures"] = rng.geometric(1 - process.qc_failure_rate, count) - 1
    specimens["effort"] = rng.integers(_EFFORT + 1, size=count)
    specimens["released"] = NONE
    # Reception desks take arrivals in turn. In a store, each item appears at a random station.
    is_store = layout.trays["kind"][layout.entries[0]] == terms.OUTBOX
    turns = rng.integers(len(layout.entries), size=count) if is_store else np.arange(count)
    specimens["entry"] = layout.entries[turns % len(layout.entries)]
    return specimens


@helper
def _put(holder: Array, specimens: Array, tube: int) -> None:
    priority = specimens[tube].priority
    specimens[tube].next = NONE
    if holder[priority] == NONE:
        holder[priority] = tube
    else:
        specimens[holder[_LAST + priority]].next = tube
    holder[_LAST + priority] = tube
    holder[COUNT] += 1


@helper
def _take(holder: Array, specimens: Array) -> int:
    priority = 0
    while holder[priority] == NONE:
        priority += 1
    tube: int = holder[priority]
    holder[priority] = specimens[tube].next
    holder[COUNT] -= 1
    return tube


@helper
def _most_urgent(holder: Array, specimens: Array) -> tuple[int, int]:
    """The highest priority present, and the earliest due step at the head of a list."""
    best, due = terms.ROUTINE, terms.NEVER
    for priority in range(3):
        if holder[priority] != NONE:
            best, due = min(best, priority), min(due, specimens[holder[priority]].due)
    return best, due


@compiled
def move_all(rack: Array, tray: Array, specimens: Array) -> None:
    """Move every specimen from one holder to another."""
    while rack[COUNT]:
        _put(tray, specimens, _take(rack, specimens))


@compiled
def locate(holders: Array, specimens: Array, holder_of: Array) -> None:
    """Write down the holder of each specimen that is in one."""
    for holder in range(len(holders)):
        for priority in range(3):
            tube = holders[holder, priority]
            while tube != NONE:
                holder_of[tube], tube = holder, specimens[tube].next


@compiled
def carry_out(
    actions: Array,
    reasons: Array,
    agents: Array,
    holders: Array,
    specimens: Array,
    done_at: Array,
    trays: Array,
    exits: Array,
    opened_at: Array,
    served: Array,
    step_s: int,
    now: int,
) -> int:
    """Carry out the allowed actions. Returns how many were refused for lack of a token."""
    tokenless = 0
    for index in range(len(agents)):
        agent, action, target = agents[index], actions[index, 0], actions[index, 1]
        rack = holders[2 * len(trays) + index]
        if action == terms.NOOP or reasons[index] != OK:
            tokenless += reasons[index] == terms.TOKEN_REQUIRED
        elif action == terms.MOVE:
            agent.cell = exits[agent.cell, target]
        elif action == terms.OPEN_DOOR:
            opened_at[exits[agent.cell, target]] = now
        elif action == terms.QUEUE_RUN:
            while rack[COUNT]:
                _put(holders[target], specimens, _take(rack, specimens))
            agent.load = 0
        elif done_at[target] > now:  # another agent was first in this same step
            reasons[index] = terms.DEVICE_BUSY
        elif not holders[target, COUNT]:
            reasons[index] = terms.NOTHING_TO_DO
        else:
            tray = trays[target]
            seconds = tray.fixed_s
            served[index] += 1
            for _ in range(min(tray.batch, holders[target, COUNT])):
                tube = _take(holders[target], specimens)
                if tray.kind == terms.NOTICES:
                    specimens[tube].released = now + 1
                elif tray.kind == terms.INBOX:
                    _put(holders[len(trays) + target], specimens, tube)
                    spread = (tray.most_s - tray.least_s) * specimens[tube].effort // _EFFORT
                    seconds += tray.least_s + spread
                    done_at[target] = now + max(1, -(-seconds // step_s))
                else:
                    _put(rack, specimens, tube)
                    agent.load, agent.load_stage = rack[COUNT], tray.stage
                    agent.load_priority, agent.load_due = _most_urgent(rack, specimens)
        agent.action, agent.target, agent.reason = action, target, reasons[index]
    return tokenless


@compiled
def pass_time(
    holders: Array,
    specimens: Array,
    done_at: Array,
    trays: Array,
    facts: Array,
    arrived: int,
    now: int,
) -> int:
    """Add arrivals, finish runs and update the facts. Returns how many specimens have arrived."""
    while arrived < len(specimens) and specimens[arrived].arrival <= now:
        _put(holders[specimens[arrived].entry], specimens, arrived)
        arrived += 1
    for index in range(len(trays)):
        running, tray = holders[len(trays) + index], trays[index]
        while running[COUNT] and done_at[index] <= now:
            tube = _take(running, specimens)
            specimen, onward = specimens[tube], terms.OUTBOX
            if specimen.biohazard and tray.sorts_hazards:
                onward = terms.BIOHAZARD_OUTBOX
            if tray.releases:
                if specimen.failures:
                    specimen.failures -= 1
                elif specimen.critical:
                    onward = terms.NOTICES
                else:
                    specimen.released = now
                    continue
            _put(holders[index + onward], specimens, tube)
        fact, count = facts[index], holders[index, COUNT]
        priority, due = _most_urgent(holders[index], specimens)
        changed = fact.count != count or fact.priority != priority or fact.due != due
        if changed or fact.free_at != done_at[index]:
            fact.count, fact.priority, fact.due = count, priority, due
            fact.free_at, fact.stamp = done_at[index], now
    return arrived
