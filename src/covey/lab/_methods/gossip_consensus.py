"""Min-consensus by push gossip: the claim that promises the earliest arrival wins.

There are a few rounds in each step. In each, an agent sends the claims that it has lately learnt to
random peers. There is no coordinator, and a lost message only slows the agreement.
"""

from typing import Annotated

import numpy as np
from msgspec import Meta

from covey.lab._methods.claims import ClaimPlanner
from covey.lab._site import Site
from covey.lab._terms import NEVER, NONE, Array

Few = Annotated[int, Meta(ge=1, le=50)]


class Gossip(ClaimPlanner):
    def __init__(
        self, site: Site, *, gossip_rounds: Few = 3, fanout: Few = 2, tellings: Few = 2
    ) -> None:
        super().__init__(
            site, fanout=fanout, tellings=tellings, hops=NEVER, by_seniority=False, signed=False
        )
        self._shape = gossip_rounds, site.num_agents, fanout
        self._rng = np.random.default_rng(site.stream("gossip"))
        self._rival_count = self.rivals.sum(axis=1, keepdims=True)
        self._rival_list = np.argsort(~self.rivals, axis=1, kind="stable")
        self._rival_list[self._rival_count[:, 0] == 0] = NONE

    def plan(self, views: Array) -> None:
        self.update_claims(views, anew=True)
        picks = (self._rng.random(self._shape) * self._rival_count).astype(np.int64)
        for peers in self._rival_list[self.everyone[:, None], picks]:
            self.tell(peers)
        self.update_claims(views, anew=False)
