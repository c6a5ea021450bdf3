"""The base of the peer-to-peer methods: agents claim jobs, and pass claims on to each other.

Each agent keeps the best claims that it has received. It keeps its own destination while fewer
claims outrank its own than the tray has work for. A claim expires at its owner's promised arrival,
so an abandoned claim needs no message to withdraw it.
"""

from typing import Any

import numpy as np

from covey.lab._compiled import compiled, helper
from covey.lab._jobs import MOST_RUNNERS, agents_needed
from covey.lab._methods.planner import Planner
from covey.lab._network import Network, post
from covey.lab._site import Site
from covey.lab._terms import NEVER, NONE, Array, record

_CLAIM_TOPIC = 2
# The low byte of a rank is the claim's owner, so that no two are equal.
_CLAIM = record("rank until")
_NEWS = record("tray rank until hops tellings")
_NEWS_KEPT = 12
_SLACK_STEPS = 3


class ClaimPlanner(Planner):
    def __init__(
        self, site: Site, *, fanout: int, tellings: int, hops: int, by_seniority: bool, signed: bool
    ) -> None:
        super().__init__(site)
        self._tellings, self._hops, self._by_seniority = tellings, hops, by_seniority
        self._network = Network(
            site, "claims", site.num_agents * _NEWS_KEPT * fanout, signed=signed
        )
        self._known = np.zeros((site.num_agents, len(site.trays), MOST_RUNNERS), _CLAIM)
        self._own = np.zeros(site.num_agents, _CLAIM)
        self._news = np.zeros((site.num_agents, _NEWS_KEPT), _NEWS)
        roles = site.agents["roles"]
        self.rivals = (roles[:, None] & roles != 0) & ~np.eye(site.num_agents, dtype=bool)

    def update_claims(self, views: Array, *, anew: bool) -> None:
        """Drop outranked claims, and renew late ones. If `anew`, idle agents also make claims."""
        site = self.site
        _update_claims(
            *(self._known, self._own, self._news, self.destinations.trays, views, site.agents),
            *(site.trays, self.jobs.able, site.distance, self._by_seniority, anew),
            *(self._hops, self._tellings, site.now),
        )

    def tell(self, peers: Array) -> None:
        """Run one round of messages. `peers` has a row for each agent, padded with NONE."""
        network = self._network
        network.queued = _tell(self._news, peers, network.out)
        _hear(network.exchange(), self._known, self._news, self._tellings, self.site.now)


@helper
def _ahead(claims: Array, rank: int, now: int) -> int:
    """Count the other agents' unexpired claims that outrank `rank`."""
    count = 0
    for claim in claims:
        count += claim.until > now and claim.rank < rank and claim.rank & 255 != rank & 255
    return count


@helper
def _remember(claims: Array, rank: int, until: int, now: int) -> bool:
    """Store the claim if it is new and good enough to keep. Returns whether it was stored."""
    place, worst = NONE, rank
    for index in range(len(claims)):
        claim = claims[index]
        if claim.until > now and claim.rank & 255 == rank & 255:
            place = index if until > claim.until else NONE
            break
        held = claim.rank if claim.until > now else NEVER << 16
        if held > worst:
            place, worst = index, held
    if place != NONE:
        claims[place].rank, claims[place].until = rank, until
    return place != NONE


@helper
def _pass_on(news: Array, tray: int, claim: Any, hops: int, tellings: int) -> None:
    """Queue a claim to be forwarded, in place of the one with the fewest sends left."""
    stalest = news[0]
    for item in news:
        if item.tellings < stalest.tellings:
            stalest = item
    stalest.tray, stalest.hops, stalest.tellings = tray, hops, tellings
    stalest.rank, stalest.until = claim


@compiled
def _update_claims(
    known: Array,
    own: Array,
    news: Array,
    destinations: Array,
    views: Array,
    agents: Array,
    trays: Array,
    able: Array,
    distance: Array,
    by_seniority: bool,
    anew: bool,
    hops: int,
    tellings: int,
    now: int,
) -> None:
    for index in range(len(agents)):
        agent, view, mine = agents[index], views[index], own[index]
        if agent.load:
            continue
        held = destinations[index]
        if held != NONE:
            if _ahead(known[index, held], mine.rank, now) >= agents_needed(
                trays[held], view[held], now
            ):
                destinations[index] = held = NONE
            elif now + distance[held, agent.cell] < mine.until:
                continue
        best = NEVER << 16
        for tray in range(len(trays) if anew and held == NONE else 0):
            room = agents_needed(trays[tray], view[tray], now) if able[tray, index] else 0
            if room:
                walk = distance[tray, agent.cell]
                rank = ((now << 12) + walk if by_seniority else now + walk) << 8 | index
                appeal = view[tray].due + 4 * walk
                if appeal < best and _ahead(known[index, tray], rank, now) < room:
                    best, destinations[index], mine.rank = appeal, tray, rank
        tray = destinations[index]
        if tray != NONE:
            walk = distance[tray, agent.cell]
            mine.until = now + walk + _SLACK_STEPS
            if not by_seniority:
                mine.rank = (now + walk) << 8 | index
            _remember(known[index, tray], mine.rank, mine.until, now)
            _pass_on(news[index], tray, (mine.rank, mine.until), hops, tellings)


@compiled
def _tell(news: Array, peers: Array, out: Array) -> int:
    sent = 0
    for agent in range(len(news)):
        for item in news[agent]:
            if item.tellings:
                item.tellings -= 1
                for peer in peers[agent]:
                    if peer != NONE:
                        claim = item.tray, item.rank, item.until, item.hops - 1
                        sent = post(out, sent, agent, peer, _CLAIM_TOPIC, *claim)
    return sent


@compiled
def _hear(inbox: Array, known: Array, news: Array, tellings: int, now: int) -> None:
    for message in inbox:
        agent, tray, rank, until = message.receiver, message.subject, message.first, message.second
        if agent < len(known) and 0 <= tray < known.shape[1] and until > now:
            if _remember(known[agent, tray], rank, until, now) and message.third > 0:
                _pass_on(news[agent], tray, (rank, until), message.third, tellings)
