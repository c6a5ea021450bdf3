"""Paxos with a rotating leader. Each decree names a few assignments and needs a majority.

It is light in that an acceptor keeps only the newest slot: one that has moved on refuses an older
slot instead of replaying it. An agent takes an errand only from a decree that was chosen.
"""

from dataclasses import dataclass, field

import numpy as np

from covey.lab._jobs import match_greedily
from covey.lab._methods.ledger import STATUS, Ledger, Reporter
from covey.lab._methods.planner import Planner, deliver
from covey.lab._network import Network
from covey.lab._policy import Count
from covey.lab._site import Site
from covey.lab._terms import Array, filled

# Every message's subject is the ballot, and its first value the slot.
COMMIT, _PREPARE, _PROMISE, _ACCEPT, _ACCEPTED, _BEHIND = range(2, 8)
_PAIRS = 4  # a decree is one word: a byte for each agent and each tray
_NOBODY = 255


@dataclass
class _Ballot:
    """What the leader remembers."""

    number: int
    leader: int
    slot: int
    ledger: Ledger
    promised: set[int] = field(default_factory=set)
    accepted: set[int] = field(default_factory=set)
    highest: tuple[int, int] = (0, 0)  # the latest ballot and decree that any promiser accepted
    decree: int | None = None
    over: bool = False


class Paxos(Planner):
    one_coordinator = False

    def __init__(self, site: Site, *, leader_steps: Count = 1, rounds: Count = 5) -> None:
        super().__init__(site)
        self._leader_steps, self._rounds = leader_steps, rounds
        self._quorum = site.hub // 2 + 1
        self._network = Network(site, "paxos", 4 * site.hub)
        self._reporter = Reporter(site, self.errands.trays, self._network)
        self._slot, self._promised, self._accepted, self._decree = filled((4, site.hub), 0)
        self._ballot = _Ballot(0, 0, 0, Ledger(self.jobs, site.hub), over=True)
        self._handlers = {
            STATUS: self._hear_status,
            COMMIT: self._learn,
            _PREPARE: self._promise,
            _PROMISE: self._propose,
            _ACCEPT: self._accept,
            _ACCEPTED: self._commit,
            _BEHIND: self._catch_up,
        }

    def plan(self, views: Array) -> None:
        site = self.site
        if self._ballot.over or site.now % self._leader_steps == 0:
            leader = site.now // self._leader_steps % site.hub
            slot = int(self._slot[leader])
            self._ballot = _Ballot(site.now + 1, leader, slot, Ledger(self.jobs, site.hub))
            self._broadcast(_PREPARE)
        for _ in range(self._rounds):
            deliver(self._network, self._handlers)

    def _broadcast(self, topic: int) -> None:
        ballot = self._ballot
        values = ballot.number, ballot.slot, ballot.decree or 0
        self._network.send(topic, ballot.leader, self.everyone, *values)

    def _advance(self, agents: Array, slots: Array) -> None:
        self._accepted[agents[slots > self._slot[agents]]] = 0
        np.maximum.at(self._slot, agents, slots)

    def _admit(self, requests: Array) -> Array:
        """The requests for an acceptor's own slot, and of the highest ballot it has seen."""
        agents, ballots, slots = requests["receiver"], requests["subject"], requests["first"]
        self._advance(agents, slots)
        np.maximum.at(self._promised, agents, ballots)
        behind = slots < self._slot[agents]
        if behind.any():
            ahead = agents[behind]
            answer = requests["sender"][behind], ballots[behind], self._slot[ahead]
            self._network.send(_BEHIND, ahead, *answer)
        return requests.compress(~behind & (ballots == self._promised[agents]))

    def _promise(self, prepares: Array) -> None:
        prepares = self._admit(prepares)
        agents, leaders = prepares["receiver"], prepares["sender"]
        earlier = self._accepted[agents], self._decree[agents]
        self._network.send(
            _PROMISE, agents, leaders, prepares["subject"], prepares["first"], *earlier
        )
        self._reporter.send(agents, leaders)

    def _hear_status(self, reports: Array) -> None:
        self._ballot.ledger.hear(reports.compress(reports["receiver"] == self._ballot.leader))

    def _propose(self, promises: Array) -> None:
        ballot = self._ballot
        promises = promises.compress(promises["subject"] == ballot.number)
        if ballot.over or ballot.decree is not None or not len(promises):
            return
        ballot.promised.update(promises["sender"].tolist())
        latest = promises[promises["second"].argmax()]
        ballot.highest = max(ballot.highest, (int(latest["second"]), int(latest["third"])))
        if len(ballot.promised) < self._quorum:
            return
        # A decree that may already have been chosen is the only one that may be proposed.
        ballot.decree = ballot.highest[1] if ballot.highest[0] else self._draft()
        if ballot.decree is None:
            ballot.over = True
        else:
            self._broadcast(_ACCEPT)

    def _draft(self) -> int | None:
        ledger = self._ballot.ledger
        jobs = ledger.unowned(self.views()[self._ballot.leader], self.site.now)
        agents, trays = match_greedily(jobs, ledger.travel(jobs), _PAIRS)
        pairs = np.full((2, _PAIRS), _NOBODY, np.uint8)
        pairs[:, : len(agents)] = agents, trays
        return int.from_bytes(pairs.tobytes(), "little", signed=True) if len(agents) else None

    def _accept(self, proposals: Array) -> None:
        proposals = self._admit(proposals)
        agents, ballots = proposals["receiver"], proposals["subject"]
        self._accepted[agents], self._decree[agents] = ballots, proposals["second"]
        self._network.send(_ACCEPTED, agents, proposals["sender"], ballots, proposals["first"])

    def _commit(self, votes: Array) -> None:
        ballot = self._ballot
        ballot.accepted.update(votes["sender"][votes["subject"] == ballot.number].tolist())
        if not ballot.over and len(ballot.accepted) >= self._quorum:
            ballot.over = True
            self.site.tally["decrees"] += 1
            self._broadcast(COMMIT)

    def _learn(self, commits: Array) -> None:
        commits = commits.compress(commits["first"] >= self._slot[commits["receiver"]])
        agents = commits["receiver"]
        self._advance(agents, commits["first"] + 1)
        pairs = commits["second"].astype("<i8").view(np.uint8).reshape(-1, 2, _PAIRS)
        row, place = np.nonzero(pairs[:, 0] == agents[:, None])
        self.take(agents[row], pairs[row, 1, place])

    def _catch_up(self, refusals: Array) -> None:
        self._advance(refusals["receiver"], refusals["first"])
        self._ballot.over |= bool(self._slot[self._ballot.leader] > self._ballot.slot)
