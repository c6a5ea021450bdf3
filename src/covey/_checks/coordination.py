"""Checks on how agents work together."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from covey._checks.checked_run import CheckedRun, Finding, call_in
from covey._trace.cases import AgentEvent
from covey._trace.graph import canonical

# How often an agent may make the same request in one turn.
MAX_REPEATS = 5
# How many earlier copies of a request are searched for repeats. It keeps a long run linear.
_MAX_LOOKBACK = 200


def delegations(run: CheckedRun) -> Iterator[Finding]:
    """Every delegation has a task and one result, from the agent asked to the asker."""
    # Delegations, oldest first, under every key by which a result may find them: their event id,
    # each of their request ids, (agent,) for the agent asked, and (agent, None) if they have no id.
    asked: defaultdict[object, list[AgentEvent]] = defaultdict(list)
    for event, tags in zip(run.delegations, run.cache.tags.of(run.delegations), strict=True):
        if event.payload in ({}, ""):
            yield f"{event.actor_id} gave {event.target_agent_id} an empty task", event.event_id
        asked[event.event_id].append(event)
        asked[event.target_agent_id,].append(event)
        for tag in tags or [(event.target_agent_id, None)]:
            asked[tag].append(event)

    answered: set[str] = set()
    for result, tags in zip(run.results, run.cache.tags.of(run.results), strict=True):
        who = result.actor_id
        options = asked.get(tags[0], asked[who, None]) if tags else asked[who,]
        request = _request_of(run, result, options, answered)
        if request is None:
            yield f"{who} gave a result that answers no open delegation before it", result.event_id
            continue
        answered.add(request.event_id)
        while options and options[-1].event_id in answered:  # so that a long run stays linear
            options.pop()
        if request.target_agent_id != who:
            yield f"{who} answered what {request.target_agent_id} was asked", result.event_id
        elif request.actor_id != result.target_agent_id and result.target_agent_id is not None:
            to = result.target_agent_id
            yield f"{who} answered {to}, but {request.actor_id} had asked", result.event_id
    if run.finished:
        for event in run.delegations:
            if event.event_id not in answered:
                yield f"{event.target_agent_id} never answered {event.actor_id}", event.event_id


def _request_of(
    run: CheckedRun, result: AgentEvent, options: list[AgentEvent], answered: set[str]
) -> AgentEvent | None:
    near_miss = None
    for option in reversed(options):
        if option.event_id not in answered and run.graph.precedes(option.event_id, result.event_id):
            if (
                option.target_agent_id == result.actor_id
                and option.actor_id == result.target_agent_id
            ):
                return option
            near_miss = near_miss or option
    return near_miss


def causality(run: CheckedRun) -> Iterator[Finding]:
    """An agent that is given work does nothing before it is addressed."""
    workers = {event.target_agent_id for event in run.delegations} - {run.case.root_agent_id}
    if not workers:
        return
    addressed: dict[str | None, list[str]] = {worker: [] for worker in workers}
    precedes = run.graph.precedes
    for event in run.graph.ordered:
        if event.actor_id in addressed:
            for earlier in reversed(addressed[event.actor_id]):
                if precedes(earlier, event.event_id):
                    break
            else:
                yield f"{event.actor_id} acted without waiting to be asked", event.event_id
        if event.target_agent_id in addressed:
            addressed[event.target_agent_id].append(event.event_id)


def joins(run: CheckedRun) -> Iterator[Finding]:
    """No agent finishes without waiting for a result that it asked for."""
    for event in run.events:
        if event.kind == "message" and type(count := event.detail("joined")) is int:
            if len(event.depends_on) < count:
                yield (
                    f"a join waited for {len(event.depends_on)} of {count} branches",
                    event.event_id,
                )
    if not (run.finished and run.results):
        return
    awaited = set(itertools.chain.from_iterable([event.depends_on for event in run.events]))
    ends = [event for event in run.graph.ordered if event.event_id not in awaited]
    if len(ends) < 2:
        return
    # Count the ways in which each agent's work ends: its own result, a final message, or an unused
    # result. If an unused result is the only one, it is simply where the run ended.
    finishes = Counter(result.actor_id for result in run.results)
    for event in ends:
        if event.kind == "agent_result":
            finishes[event.target_agent_id or ""] += 1
        elif (event.kind == "message" and event.target_agent_id is None) or any(
            run.graph.precedes(result.event_id, event.event_id) for result in run.results
        ):
            finishes[event.actor_id] += 1
    for event in ends:
        asker = event.target_agent_id
        if event.kind == "agent_result" and asker and finishes[asker] > 1:
            if event.detail("code") != "CANCELLED":
                yield f"{asker} never waited for the result of {event.actor_id}", event.event_id


def revisions(run: CheckedRun) -> Iterator[Finding]:
    """Each write to a piece of state has a unique revision, higher than those before it."""
    updates = [event for event in run.graph.ordered if event.kind == "state_update"]
    by_key: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for event, revision in zip(updates, run.cache.revisions.of(updates), strict=True):
        if revision is not None:
            by_key[str(event.payload.get("key"))].append((revision[1], event.event_id))
    for writes in by_key.values():
        higher: list[str] = []
        earliest, previous = len(run.events), None
        for number, event_id in sorted(writes, reverse=True):
            place = run.graph.place[event_id]
            if number == previous:
                yield f"revision {number} was written twice", event_id
            elif earliest < place and any(run.graph.precedes(h, event_id) for h in higher[::-1]):
                yield f"revision {number} was written after a higher one", event_id
            higher.append(event_id)
            earliest, previous = min(earliest, place), number


def loops(run: CheckedRun) -> Iterator[Finding]:
    """No task goes back to an agent that waits for it, and no request is made over and over."""
    steps = run.delegations + run.calls
    requests = run.cache.requests.of(steps)
    counts = Counter(requests)
    if len(counts) == len(steps):
        return
    alike: defaultdict[bytes, list[AgentEvent]] = defaultdict(list)
    for event, request in zip(steps, requests, strict=True):
        if counts[request] > 1:
            alike[request].append(event)
    for events in alike.values():
        if events[0].detail("handoff"):
            yield from _handoff_loops(run, events)
            continue
        if events[0].kind == "delegation":
            yield from _handed_back(run, events)
        if len(events) > MAX_REPEATS:
            # A pattern repeats itself on purpose, within the group's limits.
            yield from _repeated(run, [e for e in events if e.actor_id not in run.patterns])


def _handoff_loops(run: CheckedRun, same_task: list[AgentEvent]) -> Iterator[Finding]:
    """A hand-off may return to an agent, but at most `MAX_REPEATS` times in a turn."""
    times: Counter[tuple[str | None, int]] = Counter()
    for event in same_task:
        times[key := (event.target_agent_id, run.turn_of(event))] += 1
        if times[key] == MAX_REPEATS + 1:
            often = f"more than {MAX_REPEATS} times in one turn"
            yield f"{event.target_agent_id} was handed the same task {often}", event.event_id


def _handed_back(run: CheckedRun, same_task: list[AgentEvent]) -> Iterator[Finding]:
    """Find a task that is delegated to an agent which is still waiting for its result."""
    given: defaultdict[str | None, list[AgentEvent]] = defaultdict(list)
    for event in same_task:
        given[event.actor_id].append(event)
    for event in same_task:
        asker = event.target_agent_id
        for earlier in given.get(asker, ()):
            if run.graph.precedes(earlier.event_id, event.event_id) and not any(
                result.target_agent_id == asker
                and run.graph.precedes(earlier.event_id, result.event_id)
                and run.graph.precedes(result.event_id, event.event_id)
                for result in run.results
            ):
                yield f"{event.actor_id} handed {asker} its own task back", event.event_id
                break


def _outcome(run: CheckedRun, event: AgentEvent) -> bytes:
    """The output of a call or a delegation, in a form that can be compared."""
    if event.kind != "delegation":
        return canonical(call_in(event).output)
    result = run.result_of.get(event.event_id)
    return canonical(result and result.detail("output"))


def _ended_in_a_new_result(
    run: CheckedRun, last: AgentEvent, same_request: list[AgentEvent]
) -> bool:
    """Whether the repeats led to a different result, which makes them polling."""
    return any(
        later.actor_id == last.actor_id
        and call_in(later).output != call_in(last).output
        and not run.has_failed(later)
        and run.graph.precedes(last.event_id, later.event_id)
        and run.turn_of(later) == run.turn_of(last)
        for later in same_request
    )


def _repeated(run: CheckedRun, same_request: list[AgentEvent]) -> Iterator[Finding]:
    groups: defaultdict[tuple[str, str | None, bytes], list[AgentEvent]] = defaultdict(list)
    for event in same_request:
        groups[event.actor_id, event.target_agent_id, _outcome(run, event)].append(event)
    for (actor, target, _), events in groups.items():
        if len(events) <= MAX_REPEATS or _ended_in_a_new_result(run, events[-1], same_request):
            continue
        events.sort(key=lambda event: run.graph.place[event.event_id])
        for index in range(MAX_REPEATS, len(events)):
            if _repeats_in_its_turn(run, events, index) >= MAX_REPEATS:
                event = events[index]
                what = f"asked {target}" if target else f"called {call_in(event).name}"
                times = f"more than {MAX_REPEATS} times in one turn"
                yield f"{actor} {what} the same way {times}", event.event_id
                break


def _repeats_in_its_turn(run: CheckedRun, same: list[AgentEvent], index: int) -> int:
    """How many of `same` came before the one at `index`, since its agent was last addressed."""
    graph, event = run.graph, same[index]
    places, began = run.addressed.get(event.actor_id, []), -1
    for number in range(bisect.bisect(places, graph.place[event.event_id]) - 1, -1, -1):
        if graph.precedes(graph.ordered[places[number]].event_id, event.event_id):
            began = places[number]
            break
    count = 0
    for number in range(index - 1, max(-1, index - _MAX_LOOKBACK), -1):
        earlier = same[number].event_id
        if graph.place[earlier] <= began:
            break
        count += graph.precedes(earlier, event.event_id)
    return count
