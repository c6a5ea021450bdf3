"""Windowed hierarchical cooperative A* (Silver, 2005).

Agents plan one after another in space and time, for a window of steps, and avoid the cells that
others have reserved. The true distance to the goal is the heuristic, and the cost beyond the
window.
"""

from typing import Annotated

from msgspec import Meta

from covey._errors import UsageError
from covey.lab._compiled import compiled, fill, helper
from covey.lab._routers.base import Traffic
from covey.lab._terms import FAR, NONE, RESTRICTED, Array, filled

Window = Annotated[int, Meta(ge=1, le=100)]


class Whca:
    def __init__(self, traffic: Traffic, *, window: Window = 15, replan_steps: Window = 7) -> None:
        if replan_steps > window:
            raise UsageError(f"replan_steps is {replan_steps}. Keep it within window, {window}.")
        self._traffic, self._replan_steps = traffic, replan_steps
        agents, cells = len(traffic.cells), len(traffic.exits)
        # Both are ring buffers over time: step t is at index t % (window + 1).
        self._plans, self._reserved = filled((agents, window + 1)), filled((window + 1, cells))
        self._planned_for, self._next, self._queue = filled((3, agents))
        self._search = filled((3, (window + 1) * cells + 1))

    def next_cells(self, now: int) -> Array:
        it = self._traffic
        replans, waits = _step(
            *(it.exits, it.level, it.distance, it.cells, it.goals, it.tokens, it.pinned),
            *(self._plans, self._reserved, self._planned_for, self._next, self._queue),
            *(self._search, self._replan_steps, now),
        )
        it.tally["route_replans"] += replans
        it.tally["deadlock_avoids"] += waits
        return self._next  # type: ignore[no-any-return]


@compiled
def _step(
    exits: Array,
    level: Array,
    distance: Array,
    cells: Array,
    goals: Array,
    tokens: Array,
    pinned: Array,
    plans: Array,
    reserved: Array,
    planned_for: Array,
    next_cells: Array,
    queue: Array,
    search: Array,
    replan_steps: int,
    now: int,
) -> tuple[int, int]:
    count, ring = len(cells), len(reserved)
    present, coming, past = now % ring, (now + 1) % ring, (now - 1) % ring
    fill(reserved[past], NONE)
    fill(reserved[present], NONE)
    waiting = 0
    for turn in range(count):
        agent = (turn + now) % count
        here, then = cells[agent], plans[agent, coming]
        off_plan = plans[agent, present] != here or then == NONE
        barred = then != here and (pinned[agent] or level[then] > tokens[agent])
        due = (now + agent) % replan_steps == 0 or planned_for[agent] != goals[agent]
        plans[agent, past], plans[agent, present], reserved[present, here] = NONE, here, agent
        if off_plan or barred or due:
            queue[waiting] = agent
            waiting += 1

    done = waits = 0
    while done < waiting:
        agent = queue[done % count]
        queue[done % count] = NONE
        done += 1
        here, table = cells[agent], distance[goals[agent]]
        _release(plans[agent], reserved, agent, present)
        planned_for[agent] = goals[agent]
        mark = (now + 1) * (count + 1) * (count + 1) + done
        bound = tokens[agent] if not pinned[agent] else NONE
        node = _look_ahead(
            exits, level, table, reserved, search, here, bound, tokens[agent], mark, now
        )
        if node < len(exits):
            # No move is free, so the agent waits. Whoever reserved its cell must plan again.
            waits += 1
            node, evicted = len(exits) + here, reserved[coming, here]
            search[1, node] = here
            if evicted != NONE:
                _release(plans[evicted], reserved, evicted, present)
                queued = False
                for place in range(done, waiting):
                    queued |= queue[place % count] == evicted
                if not queued:
                    queue[waiting % count] = evicted
                    waiting += 1
        while node >= len(exits):
            slot, cell = (now + node // len(exits)) % ring, node % len(exits)
            plans[agent, slot], reserved[slot, cell] = cell, agent
            node = search[1, node]
    for agent in range(count):
        next_cells[agent] = plans[agent, coming]
    return done, waits


@helper
def _release(plan: Array, reserved: Array, agent: int, present: int) -> None:
    for slot in range(len(plan)):
        if slot != present and plan[slot] != NONE:
            if reserved[slot, plan[slot]] == agent:
                reserved[slot, plan[slot]] = NONE
            plan[slot] = NONE


@helper
def _look_ahead(
    exits: Array,
    level: Array,
    table: Array,
    reserved: Array,
    search: Array,
    start: int,
    first_level: int,
    token: int,
    mark: int,
    now: int,
) -> int:
    """A* over nodes numbered depth * cells + cell. Returns the end of the best path.

    If none fills the window, it is the end of the longest. Waiting at the goal costs nothing.
    """
    seen, parent, heap = search[0], search[1], search[2]
    cells, ring = len(exits), len(reserved)
    heap[0], size, deepest, deepest_depth = (ring << 32) | start, 1, start, 0
    heap[0] |= table[start] << 40
    while size:
        entry = _pop(heap, size)
        size -= 1
        depth, here = ring - (entry >> 32 & 255), entry & 0xFFFFFFFF
        node, spent = depth * cells + here, (entry >> 40) - table[here]
        if depth > deepest_depth:
            deepest, deepest_depth = node, depth
        if depth == ring - 1:
            break
        before, after = reserved[(now + depth) % ring], reserved[(now + depth + 1) % ring]
        for way in range(5):
            cell = exits[here, way] if way < 4 else here
            if cell == NONE or after[cell] != NONE or seen[node + cells - here + cell] == mark:
                continue
            if cell != here:
                # A shut door can be opened by the time that a later step reaches it.
                barred = (
                    min(level[cell], RESTRICTED) > token if depth else level[cell] > first_level
                )
                swaps = before[cell] != NONE and before[cell] == after[here]
                if barred or swaps or table[cell] == FAR:
                    continue
            seen[node + cells - here + cell], parent[node + cells - here + cell] = mark, node
            estimate = spent + (cell != here or table[here] != 0) + table[cell]
            _push(heap, size, (estimate << 40) | ((ring - depth - 1) << 32) | cell)
            size += 1
    return deepest


# heapq needs a list, whose allocation would cost more than most searches.
@helper
def _push(heap: Array, place: int, entry: int) -> None:
    while place and heap[(place - 1) >> 1] > entry:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = entry


@helper
def _pop(heap: Array, size: int) -> int:
    least: int = heap[0]
    last, place = heap[size - 1], 0
    while 2 * place + 2 < size:
        child = 2 * place + 1
        if child + 2 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= last:
            break
        heap[place], place = heap[child], child
    heap[place] = last
    return least
