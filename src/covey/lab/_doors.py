"""Doors that shut by themselves, and their alarms."""

import numpy as np

from covey.lab import _terms as terms
from covey.lab._defences import DOOR_ALARM
from covey.lab._site_state import SiteState
from covey.lab._terms import Array, filled

_HEARD_WITHIN_CELLS = 3


class Doors:
    """A site's doors. An agent that tries one without a token sets off its alarm, which shuts it.

    The alarm rings for `door_alarm_steps`, or until a token holder resets it with OPEN_DOOR. That
    action does not also open the door.
    """

    def __init__(self, site: SiteState) -> None:
        self._site, self._cells = site, site.layout.doors.tolist()
        self.opened_at = filled(site.layout.grid.size, -terms.NEVER)
        self.levels = bytes([terms.SHUT] * len(self._cells))
        self.ringing: dict[int, int] = {}  # by a door's cell: the step at which its alarm stops

    def stepped(self, anyone_lacked_a_token: bool) -> None:
        """Call it after the actions of a step, before the clock moves on."""
        site, process = self._site, self._site.layout.process
        levels = []
        for door in self._cells:
            if door in self.ringing:
                if self.opened_at[door] == site.now or self.ringing[door] <= site.now:
                    del self.ringing[door]
                self.opened_at[door] = -terms.NEVER
            if anyone_lacked_a_token:
                self._look_for_breach(door)
            is_open = site.now - self.opened_at[door] < process.door_open_steps
            levels.append(terms.RESTRICTED if is_open else terms.SHUT)
        if bytes(levels) != self.levels:
            site.level[self._cells], self.levels = levels, bytes(levels)

    def heard(self) -> Array:
        """By agent: whether an alarm is ringing within three cells of it."""
        places = self._site.layout.grid.places
        gaps = abs(places[self._site.agents["cell"], None] - places[list(self.ringing)])
        near: Array = np.any(gaps.sum(axis=2) <= _HEARD_WITHIN_CELLS, axis=1)
        return near

    def _look_for_breach(self, door: int) -> None:
        site = self._site
        for index in np.flatnonzero(site.agents["reason"] == terms.TOKEN_REQUIRED).tolist():
            agent = site.agents[index]
            passes = agent["action"] in (terms.MOVE, terms.OPEN_DOOR)
            if passes and site.exits[agent["cell"], agent["target"]] == door:
                if door not in self.ringing:
                    site.emit(DOOR_ALARM, "TOKEN_REQUIRED", index)
                self.ringing[door] = site.now + site.layout.process.door_alarm_steps
                self.opened_at[door] = -terms.NEVER
