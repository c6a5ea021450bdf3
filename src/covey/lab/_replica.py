"""A node's replica with names in place of numbers, for `Replica.snapshot`."""

from typing import Any

import numpy as np

from covey.lab import _terms as terms
from covey.lab._network import Network
from covey.lab._process import locate
from covey.lab._site_state import SiteState
from covey.lab._terms import NONE, Array, filled

_HEAD, _OCCUPANCY, _STATUS = range(40, 43)
# The first three are in the order of the holders: trays, running stations, and racks.
_STATUSES = ("waiting", "processing", "carried", "released")
_CARRIED, _RELEASED = 2, 3


class ReplicaDetails:
    """Sends queue heads, zone occupancy and specimen statuses to every node's replica.

    No built-in method needs these, so they have their own channel. A value is sent when it changes,
    and again every `heartbeat_steps`.
    """

    def __init__(self, site: SiteState) -> None:
        self._site, self._nodes = site, np.arange(site.hub + 1)
        self._network = Network(site, "details", site.num_agents)
        self._sent = {topic: filled(0) for topic in (_HEAD, _OCCUPANCY, _STATUS)}
        # By node, topic and subject: the step at which the value was sent, and the value.
        self.known: list[dict[int, dict[int, tuple[int, int]]]] = [
            {topic: {} for topic in self._sent} for _ in self._nodes
        ]
        self.publish()

    def publish(self) -> None:
        """Send what has changed, and apply what arrives."""
        site = self._site
        for topic, values in self._truth().items():
            before, subjects = self._sent[topic], np.arange(len(values))
            due = (subjects + site.now) % site.scale.heartbeat_steps == 0
            due[: len(before)] |= values[: len(before)] != before
            due[len(before) :] = True
            self._sent[topic] = values
            news = np.repeat(subjects[due], len(self._nodes))
            readers = np.tile(self._nodes, np.count_nonzero(due))
            self._network.send(topic, site.hub + 1, readers, news, values[news])
        arrived = self._network.exchange()[["receiver", "topic", "subject", "sent", "first"]]
        for node, topic, subject, sent, value in arrived.tolist():
            known = self.known[node][topic]
            if subject not in known or known[subject][0] <= sent:
                known[subject] = sent, value

    def _truth(self) -> dict[int, Array]:
        site, trays = self._site, len(self._site.trays)
        firsts = site.holders[:trays, : len(terms.PRIORITIES)]
        heads = firsts[np.arange(trays), (firsts != NONE).argmax(axis=1)]
        zones = site.layout.zone[site.agents["cell"]]
        occupancy = np.bincount(zones, minlength=len(site.layout.zone_names))
        locate(site.holders, site.specimens, holder := filled(site.arrived))
        statuses = np.where(holder == NONE, _RELEASED, np.minimum(holder // trays, _CARRIED))
        return {_HEAD: heads, _OCCUPANCY: occupancy, _STATUS: statuses}


class Replica:
    """One node's copy of its site's state. It is out of date if the network is slow or lossy."""

    def __init__(self, site: SiteState, facts: Array, details: ReplicaDetails, node: int) -> None:
        self._site, self._facts, self._known = site, facts, details.known[node]

    def snapshot(self) -> dict[str, dict[str, Any]]:
        """Return a copy of the replica. Anything that the node has never received is left out.

        Returns:
            `queue_heads`: by tray, the id of the item that leaves it next, or None.
            `zone_occupancy`: by zone, how many agents are in it.
            `device_status`: by station, "idle" or "busy".
            `specimen_statuses`: by id, "waiting", "processing", "carried" or "released".
        """
        site, layout = self._site, self._site.layout
        heads, occupancy, statuses = (
            [(subject, value) for subject, (_, value) in sorted(self._known[topic].items())]
            for topic in (_HEAD, _OCCUPANCY, _STATUS)
        )
        devices = np.flatnonzero(site.trays["kind"] == terms.INBOX).tolist()
        busy = (self._facts["free_at"] > site.now).tolist()
        heard = self._facts["due"] > 0
        return {
            "queue_heads": {layout.tray_names[tray]: self._id(head) for tray, head in heads},
            "zone_occupancy": {layout.zone_names[zone]: count for zone, count in occupancy},
            "device_status": {
                layout.tray_names[tray].rpartition(".")[0]: "busy" if busy[tray] else "idle"
                for tray in devices
                if heard[tray]
            },
            "specimen_statuses": {str(self._id(n)): _STATUSES[status] for n, status in statuses},
        }

    def _id(self, specimen: int) -> str | None:
        return None if specimen == NONE else f"S{self._site.number}-{specimen}"
