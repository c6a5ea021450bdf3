"""What never changes in an episode: a floor's trays and distances, and who works on it."""

import functools
import itertools
import math
from typing import Any

import msgspec
import numpy as np

from covey._errors import UsageError
from covey.lab import _terms as terms
from covey.lab._grid import Grid
from covey.lab._policy import Policy, Scale
from covey.lab._terms import ROLE_BIT, ROLES, STAGES, Array

_STATION_MARKS = "RCLABQ"
_WALKABLE = ".pD<>^v"
_MAX_CELLS = 20_000
MAX_PER_SITE = 250  # of agents and of trays, so that a message names either in a byte
_NEXT_STAGE = (
    terms.CENTRIFUGE,
    terms.ALIQUOTER,
    terms.ANALYSER,
    terms.QC,
    terms.QC,
    terms.ANALYSER,
)
_TRAY_COUNT = (2, 2, 3, 2, 2, 4)


class Layout:
    """One site's floor. Every site of a scale shares it."""

    def __init__(self, policy: Policy, scale: Scale) -> None:
        self.policy, self.scale = policy, scale
        self._place = f"floors.yaml: {scale.floor}"
        self.rows = policy.floors[scale.floor].rows
        self._check_drawing()
        self.grid = Grid(self.rows, _WALKABLE)
        self._mark_zones()
        self._place_trays()
        self.doors = np.flatnonzero(self.grid.marks == "D")
        self.grid.level[self.doors] = terms.SHUT
        self.permitted = terms.filled(len(terms.ACTIONS), 0)
        for name, role in policy.roles.roles.items():
            self.permitted[[terms.ACTIONS.index(act) for act in role.actions]] |= ROLE_BIT[name]

    def config(self) -> dict[str, Any]:
        """The scale's settings, and what a method needs to know of the floor."""
        trays = [
            {
                "name": name,
                "kind": terms.TRAY_KINDS[tray["kind"]],
                "stage": int(tray["stage"]),
                "zone": int(tray["zone"]),
                "role": int(tray["role"]),
                "action_index": int(tray["action"]),
                "needs_token": int(tray["needs_token"]),
            }
            for name, tray in zip(self.tray_names, self.trays, strict=True)
        ]
        floor = {"rows": self.rows, "zones": self.zone_names, "trays": trays}
        return msgspec.structs.asdict(self.scale) | floor

    @functools.cached_property
    def directions(self) -> Array:
        """By cell and tray: the first move of a shortest way there."""
        exits = self.grid.exits
        beyond = np.where(exits == terms.NONE, terms.FAR, self.tray_distance[:, exits])
        return np.ascontiguousarray(beyond.argmin(axis=2).T, np.int8)

    def _check_drawing(self) -> None:
        for number, row in enumerate(self.rows):
            if len(row) != len(self.rows[0]):
                raise UsageError(f"{self._place}: row {number} must be as long as row 0.")
            if strange := sorted(set(row) - set(f"#{_WALKABLE}{_STATION_MARKS}")):
                raise UsageError(
                    f'{self._place}: row {number} has "{strange[0]}". '
                    f"Use only #{_WALKABLE}{_STATION_MARKS}."
                )
        drawing = "".join(self.rows)
        if len(drawing) > _MAX_CELLS:
            raise UsageError(f"{self._place}: is larger than the limit of {_MAX_CELLS:,} cells.")
        for stage, mark in zip(STAGES, _STATION_MARKS, strict=True):
            if mark not in drawing and (mark != "B" or self.policy.process.biohazard_rate):
                raise UsageError(f'{self._place}: has no {stage} station. Draw one with "{mark}".')

    def _mark_zones(self) -> None:
        zones = self.policy.floors[self.scale.floor].zones
        self.zone_names = ["CORRIDOR", *zones]
        self.zone = terms.filled(self.grid.size, 0)
        for number, (name, zone) in enumerate(zones.items(), 1):
            low, high = zip(zone.rows, zone.columns, strict=True)
            inside = ((self.grid.places >= low) & (self.grid.places <= high)).all(axis=1)
            if not inside.any():
                raise UsageError(f"{self._place}: zone {name} covers no floor. Move it.")
            self.zone[inside] = number
            self.grid.level[inside] = terms.RESTRICTED if zone.restricted else terms.PUBLIC

    def _stations(self, stage: int) -> list[tuple[int, int]]:
        found = [
            (row, column)
            for row, line in enumerate(self.rows)
            for column, mark in enumerate(line)
            if mark == _STATION_MARKS[stage]
        ]
        wanted = self.scale.num_devices if stage == terms.ANALYSER else None
        if wanted and wanted > len(found):
            raise UsageError(f"num_devices is {wanted}, but the floor has {len(found)} analysers.")
        return found[:wanted]

    def _place_trays(self) -> None:
        grid, process = self.grid, self.policy.process
        trays, distances = [], []
        self.tray_names: list[str] = []
        for stage, name in enumerate(STAGES):
            station = process.stations[name]
            for number, place in enumerate(self._stations(stage)):
                beside = np.flatnonzero(abs(grid.places - place).sum(axis=1) == 1).tolist()
                table = grid.distances(beside) if beside else None
                if table is None or table.max() == terms.FAR:
                    raise UsageError(
                        f"{self._place}: the {name} at row {place[0]}, column {place[1]} cannot "
                        "be reached from every cell. Look at the walls and arrows."
                    )
                for kind in range(_TRAY_COUNT[stage]):
                    role, action, batch, leads_to = station.role, terms.TICK, station.batch, stage
                    if kind == terms.INBOX and stage not in (terms.RECEPTION, terms.QC):
                        action = terms.START_RUN
                    elif kind == terms.NOTICES:
                        role = "ROLE_SUPERVISOR"
                    elif kind != terms.INBOX:
                        role, batch = "ROLE_RUNNER", self.scale.rack_size
                        leads_to = _NEXT_STAGE[stage] if kind == terms.OUTBOX else terms.CONTAINMENT
                    token = grid.level[beside[0]] != terms.PUBLIC or kind == terms.BIOHAZARD_OUTBOX
                    tube_s = station.fixed_s / station.batch + sum(station.per_tube_s) / 2
                    access = (self.zone[beside[0]], ROLE_BIT[role], action, token)
                    timing = (station.fixed_s, *station.per_tube_s, 10 * tube_s // process.step_s)
                    trays.append((kind, leads_to, *access, batch, *timing))
                    distances.append(table)
                    self.tray_names.append(f"{name}_{number}.{terms.TRAY_KINDS[kind]}")
        if len(trays) > MAX_PER_SITE:
            raise UsageError(f"{self._place}: has over {MAX_PER_SITE} trays. Remove some stations.")
        self.trays = np.array(trays, terms.TRAY)
        self.tray_distance = np.array(distances)
        public = self.trays[(self.trays["kind"] == terms.INBOX) & (self.trays["needs_token"] == 0)]
        for stage, name in enumerate(STAGES):
            if stage != terms.CONTAINMENT and stage not in public["stage"]:
                raise UsageError(f"{self._place}: draw a {name} outside the restricted zones.")

    def staff(self, count: int) -> tuple[Array, Array]:
        """A site's agents in their bays, and distances: a row for each tray, then for each bay."""
        agents = np.zeros(count, terms.AGENT)
        agents["roles"] = self._roles(count)
        for name, role in self.policy.roles.roles.items():
            holders = np.flatnonzero(agents["roles"] & ROLE_BIT[name])
            if wanted := math.ceil(len(holders) * role.token_share):
                agents["token"][holders[np.arange(wanted) * len(holders) // wanted]] = 1
        for name, tray in zip(self.tray_names, self.trays, strict=True):
            able = (agents["roles"] & tray["role"] & self.permitted[tray["action"]]) != 0
            if not (able & (agents["token"] >= tray["needs_token"])).any():
                raise UsageError(
                    f"No one among a site's {count} agents may work {name}. "
                    "Add agents, or give the role, its action and a token in roles.yaml."
                )
        agents["cell"] = self._bays(agents)
        homes = np.array([self.grid.distances([cell]) for cell in agents["cell"]])
        return agents, np.vstack([self.tray_distance, homes])

    def _roles(self, count: int) -> list[int]:
        staffing = self.policy.roles
        if count < staffing.small_team_below:
            teams = itertools.islice(itertools.cycle(staffing.small_team), count)
            return [sum(ROLE_BIT[role] for role in set(team)) for team in teams]
        # Each seat goes to the role that is furthest below its share.
        given, roles = dict.fromkeys(ROLES, 0), []
        for _ in range(count):
            name = max(ROLES, key=lambda role: staffing.roles[role].share / (given[role] + 0.5))
            given[name] += 1
            roles.append(ROLE_BIT[name])
        return roles

    def _bays(self, agents: Array) -> list[int]:
        """Each agent parks near one of the trays that it works, and those are taken in turn."""
        free = np.flatnonzero((self.grid.marks == "p") & (self.grid.level == terms.PUBLIC))
        if len(agents) > (most := min(len(free), MAX_PER_SITE)):
            raise UsageError(
                f"{self._place}: a site holds {most} agents, not {len(agents)}. Raise num_sites."
            )
        bays, minded = [], terms.filled(len(self.trays), 0)
        for roles, token in agents[["roles", "token"]].tolist():
            able = (self.trays["role"] & roles != 0) & (self.trays["needs_token"] <= token)
            tray = np.where(able, minded, terms.NEVER).argmin()
            minded[tray] += 1
            nearest = self.tray_distance[tray, free].argmin()
            bays.append(free[nearest])
            free = np.delete(free, nearest)
        return bays
