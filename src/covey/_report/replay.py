"""The page of a lab episode, or of routing on a map."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from covey._report.page import page
from covey.lab._recording import Recording, recording_of_route
from covey.lab._terms import Array

_METRICS = ("throughput", "arrivals", "p50_turnaround_s", "p95_turnaround_s", "on_time_rate")


def episode_page(results: Mapping[str, Any], recording: Recording) -> str:
    """The page of `run_benchmark`'s results. `recording` is of the first episode."""
    config = results["config"]
    under = f", under {config['injection_id']}" if "injection_id" in config else ""
    data = {
        "command": "lab run-benchmark",
        "title": config["coord_method"],
        "about": f"{config['num_agents']:,} agents in {config['domain_id']}, at the scale "
        f"{config['scale']}{under}. "
        f"The replay is of seed {results['base_seed']}, and a step is {config['step_s']} s.",
        "steps": results["episodes"][0]["metrics"]["steps"],
        "warnings": results["metadata"]["warnings"],
        "episodes": [
            {"seed": str(each["seed"]), **{name: each["metrics"][name] for name in _METRICS}}
            for each in results["episodes"]
        ],
    }
    return _page(data, recording)


def route_page(results: Mapping[str, Any], rows: Sequence[str]) -> str:
    """The page of what `covey lab route` found, on the map with these rows."""
    data = {
        "command": "lab route",
        "title": results["map"],
        "about": f"{results['agents']:,} agents routed by {results['router']}, with seed "
        f"{results['seed']}, reached {results['goals_reached']:,} goals.",
        "steps": results["steps"],
        "warnings": [],
        "episodes": [],
    }
    return _page(data, recording_of_route(rows, results))


def _page(data: dict[str, Any], recording: Recording) -> str:
    drawn: dict[str, Any] = {
        "rows": recording.rows,
        "zones": recording.zones,
        "sites": recording.sites,
        "counts": recording.counts,
    }
    drawn |= {"stations": recording.stations, "trays": recording.trays}
    frames = {"places": _packed(recording.places), "states": _packed(recording.states)}
    frames["bound_for"] = _packed(recording.bound_for)
    return page("replay", data | drawn | frames, "chart")


def _packed(frames: Sequence[Array]) -> str:
    return base64.b64encode(zlib.compress(b"".join(each.tobytes() for each in frames))).decode()
