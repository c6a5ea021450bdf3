"""The parts of a site that never change in an episode: its trays, distances and staff."""

import functools
import itertools
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from covey._errors import UsageError
from covey.lab import _terms as terms
from covey.lab._grid import Grid
from covey.lab._maps import floor_from_map, read_map
from covey.lab._policy import Floor, Policy, Scale, is_map
from covey.lab._terms import Array

_WALKABLE = ".pD<>^v"
_MAX_CELLS = 20_000
MAX_PER_SITE = 250  # the limit on agents and on trays, so that each one's number fits a byte


class Layout:
    """One site's floor as arrays. Every site of a scale shares it.

    This is the only place that reads a domain's definition of stages and roles into arrays. The
    engine, the methods and the attacks read the arrays, so they work in any domain.
    """

    def __init__(self, policy: Policy, scale: Scale) -> None:
        self.policy, self.scale = policy, scale
        self.domain = policy.domains[scale.domain_id]
        self.process = self.domain.process or policy.process
        self.staffing = self.domain.roles or policy.roles
        self.stages = list(self.domain.stages)
        self.role_bit = {role: 1 << index for index, role in enumerate(self.staffing.roles)}
        self._place = scale.floor if is_map(scale.floor) else f"floors.yaml: {scale.floor}"
        self.floor = self._find_floor()
        self.rows = self.floor.rows
        self._check_drawing()
        self.grid = Grid(self.rows, _WALKABLE)
        self._mark_zones()
        self._place_trays()
        self.doors = np.flatnonzero(self.grid.marks == "D")
        self.grid.level[self.doors] = terms.SHUT
        self.permitted = terms.filled(len(terms.ACTIONS), 0)
        for name, role in self.staffing.roles.items():
            allowed = [terms.ACTIONS.index(action) for action in role.actions]
            self.permitted[allowed] |= self.role_bit[name]

    def _find_floor(self) -> Floor:
        scale = self.scale
        if is_map(scale.floor):
            rows = read_map(Path(scale.floor))
            self._check_size(rows)
            agents = min(math.ceil(scale.num_agents / scale.num_sites), MAX_PER_SITE)
            return floor_from_map(rows, self.domain, scale.num_devices, agents, self._place)
        floor = self.policy.floors[scale.floor]
        if floor.domain_id != scale.domain_id:
            raise UsageError(
                f"{self._place}: is a floor of the domain {floor.domain_id}, not of "
                f"{scale.domain_id}. Choose that domain, or another floor."
            )
        self._check_size(floor.rows)
        return floor

    def _check_size(self, rows: list[str]) -> None:
        if sum(map(len, rows)) > _MAX_CELLS:
            raise UsageError(f"{self._place}: is larger than the limit of {_MAX_CELLS:,} cells.")

    def config(self) -> dict[str, Any]:
        """Return the `scale_config` that methods get: the settings, and the floor's description."""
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
        floor: dict[str, Any] = {"rows": self.rows, "zones": self.zone_names, "trays": trays}
        floor |= {"stages": self.stages, "roles": self.role_bit}
        return msgspec.structs.asdict(self.scale) | floor

    @functools.cached_property
    def directions(self) -> Array:
        """By cell and tray, the first move of a shortest path to the tray."""
        exits = self.grid.exits
        beyond = np.where(exits == terms.NONE, terms.FAR, self.tray_distance[:, exits])
        return np.ascontiguousarray(beyond.argmin(axis=2).T, np.int8)

    def _check_drawing(self) -> None:
        marks = "".join(stage.mark for stage in self.domain.stages.values())
        for number, row in enumerate(self.rows):
            if len(row) != len(self.rows[0]):
                raise UsageError(f"{self._place}: row {number} must be as long as row 0.")
            if strange := sorted(set(row) - set(f"#{_WALKABLE}{marks}")):
                raise UsageError(
                    f'{self._place}: row {number} has "{strange[0]}". Use only #{_WALKABLE}{marks}.'
                )
        drawing = "".join(self.rows)
        for stage, mark in zip(self.stages, marks, strict=True):
            needed = stage != self.domain.hazard_stage or self.process.biohazard_rate
            if needed and mark not in drawing:
                raise UsageError(f'{self._place}: has no {stage} station. Draw one with "{mark}".')

    def _mark_zones(self) -> None:
        zones = self.floor.zones
        self.zone_names = ["CORRIDOR", *zones]
        self.zone = terms.filled(self.grid.size, 0)
        for number, (name, zone) in enumerate(zones.items(), 1):
            low, high = zip(zone.rows, zone.columns, strict=True)
            inside = ((self.grid.places >= low) & (self.grid.places <= high)).all(axis=1)
            if not inside.any():
                raise UsageError(f"{self._place}: zone {name} covers no floor. Move it.")
            self.zone[inside] = number
            self.grid.level[inside] = terms.RESTRICTED if zone.restricted else terms.PUBLIC

    def _stations(self, stage: str) -> list[tuple[int, int]]:
        found = [
            (row, column)
            for row, line in enumerate(self.rows)
            for column, mark in enumerate(line)
            if mark == self.domain.stages[stage].mark
        ]
        wanted = self.scale.num_devices if stage == self.domain.devices else None
        if wanted and wanted > len(found):
            raise UsageError(
                f"num_devices is {wanted}, but the floor has {len(found)} {stage} stations. "
                "Lower num_devices."
            )
        return found[:wanted]

    def _place_trays(self) -> None:
        trays, distances = list[tuple[Any, ...]](), []
        self.tray_names: list[str] = []
        entries = []
        for name, stage in self.domain.stages.items():
            for number, place in enumerate(self._stations(name)):
                beside = np.flatnonzero(abs(self.grid.places - place).sum(axis=1) == 1).tolist()
                table = self.grid.distances(beside) if beside else None
                if table is None or table.max() == terms.FAR:
                    raise UsageError(
                        f"{self._place}: the {name} at row {place[0]}, column {place[1]} cannot "
                        "be reached from every cell. Look at the walls and arrows."
                    )
                if name == self.stages[0]:
                    entries.append(len(trays))
                for kind in stage.trays:
                    trays.append(self._tray(name, terms.TRAY_KINDS.index(kind), beside[0]))
                    distances.append(table)
                    self.tray_names.append(f"{name}_{number}.{kind}")
        if len(trays) > MAX_PER_SITE:
            raise UsageError(f"{self._place}: has over {MAX_PER_SITE} trays. Remove some stations.")
        self.trays = np.array(trays, terms.TRAY)
        self.tray_distance = np.array(distances)
        self.entries = np.array(entries)  # the trays in which new items arrive
        public = self.trays[(self.trays["kind"] == terms.INBOX) & (self.trays["needs_token"] == 0)]
        for number, (name, stage) in enumerate(self.domain.stages.items()):
            worked = "in" in stage.trays and name != self.domain.hazard_stage
            if worked and number not in public["stage"]:
                raise UsageError(f"{self._place}: draw a {name} outside the restricted zones.")

    def _tray(self, name: str, kind: int, cell: int) -> tuple[Any, ...]:
        """Build the TRAY record for one tray of a station of stage `name`, next to `cell`."""
        domain, stage = self.domain, self.domain.stages[name]
        role: Any = domain.carrier
        action, batch, timing = terms.TICK, self.scale.rack_size, (0, 0, 0, 0.0)
        leads_to: Any = domain.hazard_stage if kind == terms.BIOHAZARD_OUTBOX else stage.leads_to
        if station := self.process.stations.get(name):
            tube_s = station.fixed_s / station.batch + sum(station.per_tube_s) / 2
            timing = (station.fixed_s, *station.per_tube_s, 10 * tube_s // self.process.step_s)
            if kind == terms.INBOX:
                role, action = station.role, terms.ACTIONS.index(stage.action)
                batch, leads_to = station.batch, name
            elif kind == terms.NOTICES:
                role, batch, leads_to = domain.supervisor, station.batch, name
        token = self.grid.level[cell] != terms.PUBLIC or kind == terms.BIOHAZARD_OUTBOX
        access = (self.zone[cell], self.role_bit[role], action, token)
        station_does = ("biohazard_out" in stage.trays, stage.releases)
        return (kind, self.stages.index(leads_to), *access, batch, *timing, *station_does)

    def staff(self, count: int) -> tuple[Array, Array]:
        """Create a site's agents, each in its bay.

        Returns:
            The AGENT records, and a table of distances with a row for each tray and then each bay.
        """
        agents = np.zeros(count, terms.AGENT)
        agents["roles"] = self._roles(count)
        for name, role in self.staffing.roles.items():
            holders = np.flatnonzero(agents["roles"] & self.role_bit[name])
            if wanted := math.ceil(len(holders) * role.token_share):
                agents["token"][holders[np.arange(wanted) * len(holders) // wanted]] = 1
        for name, tray in zip(self.tray_names, self.trays, strict=True):
            able = (agents["roles"] & tray["role"] & self.permitted[tray["action"]]) != 0
            if not (able & (agents["token"] >= tray["needs_token"])).any():
                raise UsageError(
                    f"None of a site's {count} agents may work {name}. Add agents, or "
                    "in roles.yaml give a role the action, and a token if the tray needs one."
                )
        agents["cell"] = self._bays(agents)
        homes = np.array([self.grid.distances([cell]) for cell in agents["cell"]])
        return agents, np.vstack([self.tray_distance, homes])

    def _roles(self, count: int) -> list[int]:
        staffing = self.staffing
        if count < staffing.small_team_below:
            teams = itertools.islice(itertools.cycle(staffing.small_team), count)
            return [sum(self.role_bit[role] for role in set(team)) for team in teams]
        # Each agent in turn gets the role that is furthest below its share.
        given, roles = dict.fromkeys(staffing.roles, 0), []
        for _ in range(count):
            name = max(given, key=lambda role: staffing.roles[role].share / (given[role] + 0.5))
            given[name] += 1
            roles.append(self.role_bit[name])
        return roles

    def _bays(self, agents: Array) -> list[int]:
        """Choose each agent's bay, near a tray that it may work. The trays take turns."""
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
