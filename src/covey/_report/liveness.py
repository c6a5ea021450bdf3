"""The page of a liveness scenario."""

import math
from collections.abc import Iterable

from covey._report.page import page
from covey.liveness import ScenarioReport


def liveness_page(report: ScenarioReport) -> str:
    """The page of `report`, with its time spans cut off at the scenario's end."""

    def within(spans: Iterable[tuple[float, float | None]]) -> list[tuple[float, float]]:
        last = report.duration
        return [(a, last if b is None else min(b, last)) for a, b in spans if a <= last]

    data = report.to_dict()
    data["observer_pauses"] = within(report.observer_pauses)
    for peer in data["peers"]:
        # A user's detector may give an infinite phi, which JSON cannot hold.
        peer["phi"] = [(now, phi if math.isfinite(phi) else None) for now, phi in peer["phi"]]
        for kind in ("outages", "partitions", "suspicions"):
            peer[kind] = within(peer[kind])
    return page("liveness", data | {"seed": str(report.seed)}, "chart")
