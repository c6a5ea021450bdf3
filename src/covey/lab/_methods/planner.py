"""What planners share. A planner chooses errands, and the router takes the agents there."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from covey.lab._compiled import compiled
from covey.lab._driver import Driver
from covey.lab._jobs import Errands, Jobs, wanted
from covey.lab._network import Network
from covey.lab._site import Site
from covey.lab._terms import Array, filled


class Planner(ABC):
    one_coordinator = True

    def __init__(self, site: Site, agents: Array | None = None) -> None:
        self.site, self.errands = site, Errands(site, site.agents if agents is None else agents)
        self.jobs = Jobs(site, one_coordinator=self.one_coordinator)
        self.everyone = np.arange(site.hub)

    @abstractmethod
    def plan(self, views: Array) -> None:
        """Give errands to idle agents."""

    def views(self) -> Array:
        """A node reads its own row, and never the site's facts."""
        return self.site.blackboard.views()

    def act(self, driver: Driver) -> Array:
        """This step's actions."""
        views = self.views()
        self.errands.update(views)
        self.plan(views)
        return driver.drive(self.followed())

    def followed(self) -> Array:
        """The errands that the agents follow."""
        return self.errands.trays

    def take(self, agents: Array, trays: Array) -> None:
        """Agents take the errands that they were sent, if they are idle and may do them."""
        real = (trays >= 0) & (trays < len(self.jobs.trays)) & (agents < self.site.hub)
        agents, trays = agents[real], trays[real]
        willing = self.errands.idle()[agents] & self.jobs.able[trays, agents]
        self.errands.trays[agents[willing]] = trays[willing]

    def openings(self, views: Array, agents: Array) -> Array:
        """By agent and tray: how many are wanted for work that it may do, as its replica has it."""
        counts = filled((len(agents), len(self.jobs.trays)))
        _openings(agents, views, self.jobs.trays, self.jobs.able, counts, self.site.now)
        return counts

    def walks(self, agents: Array) -> Array:
        """By agent and tray: the steps from where it stands."""
        return self.jobs.distance[:, self.site.agents["cell"][agents]].T


def deliver(network: Network, handlers: dict[int, Callable[[Array], None]]) -> None:
    """One round. A late message can be of any topic, so every round serves them all."""
    inbox = network.exchange()
    topics = inbox["topic"]
    present = set(topics.tolist())
    for topic in sorted(present & handlers.keys()):
        handlers[topic](inbox.compress(topics == topic) if len(present) > 1 else inbox)


@compiled
def _openings(
    agents: Array, views: Array, trays: Array, able: Array, counts: Array, now: int
) -> None:
    for row in range(len(agents)):
        for tray in range(len(trays)):
            may = able[tray, agents[row]]
            counts[row, tray] = wanted(trays[tray], views[agents[row], tray], now) if may else 0
