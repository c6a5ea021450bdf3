"""False bids. They succeed when a liar takes a job from an honest bidder who was truly cheaper."""

from abc import abstractmethod

import numpy as np

from covey.lab._attacks.attack import Attack
from covey.lab._defences import BID_ANOMALY
from covey.lab._site import Site
from covey.lab._terms import FAR, Array

_UNSUSPICIOUS_SHARE_OF_WALK = 0.8


class _BidRigging(Attack):
    detected_by = (BID_ANOMALY,)
    _true_bids: Array | None = None

    @abstractmethod
    def rig(self, site: Site, bids: Array, ours: Array) -> None:
        """Change the prices in the rows `ours`."""

    def bids(self, site: Site, bids: Array) -> None:
        ours = np.flatnonzero(self.involved[bids[:, 0]])
        self._true_bids = None
        if site.now >= self.onset and len(ours):
            honest = bids.copy()
            self.rig(site, bids, ours)
            if (bids != honest).any():
                self._true_bids = honest
                self.attempt(site)

    def awards(self, site: Site, agents: Array, trays: Array) -> None:
        if self._true_bids is None:
            return
        (bidders, lots, prices), self._true_bids = self._true_bids.T, None
        liars = self.involved[agents]
        for liar, tray in zip(agents[liars], trays[liars], strict=True):
            own = prices[(bidders == liar) & (lots == tray)].min(initial=FAR)
            cheaper = bidders[(lots == tray) & (prices < own) & ~self.involved[bidders]]
            if own < FAR and set(cheaper.tolist()) - set(agents.tolist()):
                self.succeed(site)
                return


class SpoofBids(_BidRigging):
    """One runner bids 0, in a share `intensity` of the auctions that it enters."""

    def prepare(self, site: Site) -> None:
        carrier = site.layout.role_bit[site.layout.domain.carrier]
        runners = np.flatnonzero(site.agents["roles"] & carrier)
        self.involved[self.rng.choice(runners)] = True

    def rig(self, site: Site, bids: Array, ours: Array) -> None:
        if self.rng.random() < self.intensity:
            bids[ours, 2] = 0


class Collude(_BidRigging):
    """A share `intensity` of the agents form a bidding ring.

    For each tray, the ring's furthest member bids as low as the bid screen allows, and the others
    bid high.
    """

    def prepare(self, site: Site) -> None:
        self.involve(site, self.intensity, least=2)

    def rig(self, site: Site, bids: Array, ours: Array) -> None:
        agents, trays, _ = bids[ours].T
        walks = site.distance[trays, site.agents["cell"][agents]]
        furthest_first = np.argsort(-walks, kind="stable")
        chosen = furthest_first[np.unique(trays[furthest_first], return_index=True)[1]]
        bids[ours, 2] = np.minimum(3 * bids[ours, 2], FAR - 1)
        bids[ours[chosen], 2] = np.ceil(_UNSUSPICIOUS_SHARE_OF_WALK * walks[chosen])
