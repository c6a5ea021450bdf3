"""Paxos with a rotating leader. Each decree holds a few assignments, and needs a majority.

It is "lite" because an acceptor keeps only the newest slot, and refuses an older one instead of
replaying it. An agent takes a destination only from a decree that was chosen.

Safety does not depend on timing, but progress does: a ballot must not be interrupted before it
finishes. So an agent that has heard from a leader skips its own turn to lead until that ballot ends
or times out, and a leader repeats a request that got no quorum. Both timeouts grow with the delays
that the agent has seen. A slow ballot carries more assignments, to keep up the throughput.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.lab._jobs import match_greedily
from covey.lab._methods.planner import Planner, deliver
from covey.lab._methods.status import STATUS, Reporter, StatusTable
from covey.lab._network import Network
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import Array, filled

# Every message's subject is the ballot, and its first value the slot.
COMMIT, _PREPARE, _PROMISE, _ACCEPT, _ACCEPTED, _BEHIND, _CANCEL = range(2, 9)
_PAIRS_A_STEP = 4
_PATIENCE_STEPS = 3  # for a silent leader, on top of two round trips
_LAG_MEMORY = 0.2  # the weight of the latest delay in an agent's estimate


@dataclass
class _Ballot:
    """The state of one ballot, kept by its leader."""

    number: int  # one more than the step at which it began
    leader: int
    slot: int
    statuses: StatusTable
    promised: set[int] = field(default_factory=set)
    accepted: set[int] = field(default_factory=set)
    highest: tuple[int, int] = (0, 0)  # the latest ballot and decree that any promiser accepted
    decree: int | None = None
    rounds_waited: int = 0


class Paxos(Planner):
    one_coordinator = False

    def __init__(self, site: Site, *, leader_steps: Count = 1, rounds: Count = 5) -> None:
        super().__init__(site)
        self._leader_steps, self._rounds = leader_steps, rounds
        self._quorum = site.num_agents // 2 + 1
        self._network = Network(site, "paxos", 4 * site.num_agents)
        self._reporter = Reporter(site, self.destinations.trays, self._network)
        # These are by agent.
        self._slot, self._promised, self._accepted, self._decree = filled((4, site.num_agents), 0)
        self._defers_until, self._lag = np.zeros((2, site.num_agents))
        self._ballots: dict[int, _Ballot] = {}  # the open ones, by leader
        # A decree is too large for a message, so messages carry its position in this list, from 1.
        self._decrees: list[tuple[Array, Array]] = []
        self._handlers = {
            STATUS: self._hear_status,
            COMMIT: self._learn,
            _PREPARE: self._promise,
            _PROMISE: self._propose,
            _ACCEPT: self._accept,
            _ACCEPTED: self._commit,
            _BEHIND: self._catch_up,
            _CANCEL: self._stop_deferring,
        }

    def plan(self, views: Array) -> None:
        site = self.site
        for leader, ballot in list(self._ballots.items()):
            outbid = self._promised[leader] > ballot.number
            if outbid or site.now - ballot.number >= 2 * self._patience(leader):
                del self._ballots[leader]
        leader = site.now // self._leader_steps % site.num_agents
        if leader not in self._ballots and self._defers_until[leader] <= site.now:
            slot, statuses = int(self._slot[leader]), StatusTable(self.jobs, site.num_agents)
            self._ballots[leader] = _Ballot(site.now + 1, leader, slot, statuses)
            self._broadcast(self._ballots[leader], _PREPARE)
        for _ in range(self._rounds):
            for ballot in self._ballots.values():
                if ballot.rounds_waited >= 2 + 2 * self._rounds * self._lag[ballot.leader]:
                    self._broadcast(ballot, _PREPARE if ballot.decree is None else _ACCEPT)
                ballot.rounds_waited += 1
            deliver(self._network, self._handlers)

    def _patience(self, agents: Any) -> Any:
        return _PATIENCE_STEPS + 4 * self._lag[agents]

    def _broadcast(self, ballot: _Ballot, topic: int) -> None:
        ballot.rounds_waited = 0
        values = ballot.number, ballot.slot, ballot.decree or 0
        self._network.send(topic, ballot.leader, self.everyone, *values)

    def _close(self, ballot: _Ballot, topic: int) -> None:
        del self._ballots[ballot.leader]
        self._broadcast(ballot, topic)

    def _advance(self, agents: Array, slots: Array) -> None:
        self._accepted[agents[slots > self._slot[agents]]] = 0
        np.maximum.at(self._slot, agents, slots)

    def _admit(self, requests: Array) -> Array:
        """Return the requests that are for the acceptor's current slot and its highest ballot."""
        agents, ballots, slots = requests["receiver"], requests["subject"], requests["first"]
        self._advance(agents, slots)
        np.maximum.at(self._promised, agents, ballots)
        behind = slots < self._slot[agents]
        if behind.any():
            ahead = agents[behind]
            answer = requests["sender"][behind], ballots[behind], self._slot[ahead]
            self._network.send(_BEHIND, ahead, *answer)
        now, admitted = self.site.now, ~behind & (ballots == self._promised[agents])
        self._lag[agents] += _LAG_MEMORY * (now - requests["sent"] - self._lag[agents])
        self._defers_until[agents[admitted]] = now + self._patience(agents[admitted])
        return requests.compress(admitted)

    def _promise(self, prepares: Array) -> None:
        prepares = self._admit(prepares)
        agents, leaders = prepares["receiver"], prepares["sender"]
        earlier = self._accepted[agents], self._decree[agents]
        self._network.send(
            _PROMISE, agents, leaders, prepares["subject"], prepares["first"], *earlier
        )
        self._reporter.send(agents, leaders)

    def _hear_status(self, reports: Array) -> None:
        for ballot in self._ballots.values():
            ballot.statuses.hear(reports.compress(reports["receiver"] == ballot.leader))

    def _propose(self, inbox: Array) -> None:
        for ballot in list(self._ballots.values()):
            promises = inbox.compress(inbox["subject"] == ballot.number)
            if ballot.decree is not None or not len(promises):
                continue
            ballot.promised.update(promises["sender"].tolist())
            latest = promises[promises["second"].argmax()]
            ballot.highest = max(ballot.highest, (int(latest["second"]), int(latest["third"])))
            if len(ballot.promised) < self._quorum:
                continue
            # A decree that may already have been chosen is the only one that may be proposed.
            ballot.decree = ballot.highest[1] if ballot.highest[0] else self._draft(ballot)
            if ballot.decree is None:
                self._close(ballot, _CANCEL)
            else:
                self._broadcast(ballot, _ACCEPT)

    def _draft(self, ballot: _Ballot) -> int | None:
        now, statuses = self.site.now, ballot.statuses
        # The second phase should take as long as the first did.
        steps = 1 + 2 * (now + 1 - ballot.number) + round(2 * self._lag[ballot.leader])
        jobs = statuses.unowned(self.views()[ballot.leader], now)
        agents, trays = match_greedily(jobs, statuses.travel(jobs), _PAIRS_A_STEP * steps)
        if not len(agents):
            return None
        self._decrees.append((agents, trays))
        return len(self._decrees)

    def _accept(self, proposals: Array) -> None:
        proposals = self._admit(proposals)
        agents, ballots = proposals["receiver"], proposals["subject"]
        self._accepted[agents], self._decree[agents] = ballots, proposals["second"]
        self._network.send(_ACCEPTED, agents, proposals["sender"], ballots, proposals["first"])

    def _commit(self, votes: Array) -> None:
        for ballot in list(self._ballots.values()):
            ballot.accepted.update(votes["sender"][votes["subject"] == ballot.number].tolist())
            if len(ballot.accepted) >= self._quorum:
                self.site.tally["decrees"] += 1
                self._close(ballot, COMMIT)

    def _learn(self, commits: Array) -> None:
        self._stop_deferring(commits)
        commits = commits.compress(commits["first"] >= self._slot[commits["receiver"]])
        self._advance(commits["receiver"], commits["first"] + 1)
        for number in sorted(set(commits["second"].tolist())):
            (agents, trays), told = self._decrees[number - 1], np.zeros(self.site.num_agents, bool)
            told[commits["receiver"][commits["second"] == number]] = True
            self.take(agents[told[agents]], trays[told[agents]])

    def _stop_deferring(self, endings: Array) -> None:
        agents = endings["receiver"]
        self._defers_until[agents[endings["subject"] >= self._promised[agents]]] = 0

    def _catch_up(self, refusals: Array) -> None:
        self._advance(refusals["receiver"], refusals["first"])
        for ballot in list(self._ballots.values()):
            if self._slot[ballot.leader] > ballot.slot:
                self._close(ballot, _CANCEL)
