"""The base class of planners. A planner chooses destinations, and the router moves the agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from covey.lab._compiled import compiled
from covey.lab._driver import Driver
from covey.lab._jobs import Destinations, Jobs, agents_needed
from covey.lab._network import Network
from covey.lab._site import Site
from covey.lab._terms import Array, filled


class Planner(ABC):
    """Plans for one site. Subclasses write `plan`."""

    one_coordinator = True  # False if the hub does not assign the jobs

    def __init__(self, site: Site, agents: Array | None = None) -> None:
        self.site, self.destinations = (
            site,
            Destinations(site, site.agents if agents is None else agents),
        )
        self.jobs = Jobs(site, one_coordinator=self.one_coordinator)
        self.everyone = np.arange(site.num_agents)

    @abstractmethod
    def plan(self, views: Array) -> None:
        """Give destinations to idle agents."""

    def views(self) -> Array:
        """Return the replicas. Each node may read only its own row, and never the site's facts."""
        return self.site.blackboard.views()

    def act(self, driver: Driver) -> Array:
        """This step's actions."""
        views = self.views()
        self.destinations.update(views)
        self.plan(views)
        return driver.drive(self.followed())

    def followed(self) -> Array:
        """Return the destinations that the agents have received."""
        return self.destinations.trays

    def take(self, agents: Array, trays: Array) -> None:
        """Give each agent its tray, if the agent is idle and may work that tray."""
        real = (trays >= 0) & (trays < len(self.jobs.trays)) & (agents < self.site.num_agents)
        agents, trays = agents[real], trays[real]
        willing = self.destinations.idle()[agents] & self.jobs.able[trays, agents]
        self.destinations.trays[agents[willing]] = trays[willing]

    def openings(self, views: Array, agents: Array) -> Array:
        """By agent and tray: how many agents its replica says are needed, or 0 if it may not."""
        counts = filled((len(agents), len(self.jobs.trays)))
        _openings(agents, views, self.jobs.trays, self.jobs.able, counts, self.site.now)
        return counts

    def walks(self, agents: Array) -> Array:
        """By agent and tray: the steps from where it stands."""
        return self.jobs.distance[:, self.site.agents["cell"][agents]].T


def deliver(network: Network, handlers: dict[int, Callable[[Array], None]]) -> None:
    """Run one round of messages. A delayed one can have any topic, so all handlers are offered."""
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
            counts[row, tray] = (
                agents_needed(trays[tray], views[agents[row], tray], now) if may else 0
            )
