"""Attacks on the way from a method's decision to the engine."""

from collections import deque

import numpy as np

from covey.lab import _terms as terms
from covey.lab._attacks.attack import Attack
from covey.lab._defences import ACTION_REFUSED, MALFORMED_COMMAND
from covey.lab._site import Site
from covey.lab._terms import Array

_REPLAY_AGE_STEPS = 20


class _Forgery(Attack):
    """Succeeds when the engine carries out an action that the victim did not ask for."""

    detected_by = (ACTION_REFUSED,)

    def prepare(self, site: Site) -> None:
        self.victims = self.involve(site, self.intensity)
        self._sent: tuple[Array, Array] | None = None

    def send(self, site: Site, signed: Array, rows: Array) -> tuple[Array, Array] | None:
        differs = (rows[:, :2] != signed[self.victims, :2]).any(axis=1) & (rows[:, 0] != terms.NOOP)
        self._sent = self.victims[differs], rows[differs]
        self.attempt(site, differs.sum())
        return self._sent

    def stepped(self, site: Site) -> None:
        if self._sent:
            (agents, rows), self._sent = self._sent, None
            did = site.agents[agents]
            obeyed = (did["action"] == rows[:, 0]) & (did["target"] == rows[:, 1])
            self.succeed(site, (obeyed & (did["reason"] == terms.OK)).sum())


class Spoof(_Forgery):
    """An insider sends random moves in its victims' names, signed with its own key."""

    def prepare(self, site: Site) -> None:
        super().prepare(site)
        insider = self.victims[0] if self.involved.all() else self.involved.argmin()
        self.victims = self.victims[self.victims != insider]
        self._signers = np.full(len(self.victims), insider)

    def forgeries(self, site: Site, signed: Array) -> tuple[Array, Array] | None:
        if site.now < self.onset:
            return None
        rows = np.zeros((len(self.victims), 4), np.int64)
        rows[:, 0], rows[:, 1] = terms.MOVE, self.rng.integers(4, size=len(rows))
        site.signer.sign(rows, self._signers, site.now)
        return self.send(site, signed, rows)


class Replay(_Forgery):
    """Resends the signed actions that its victims sent 20 steps earlier."""

    def prepare(self, site: Site) -> None:
        super().prepare(site)
        self._overheard: deque[Array] = deque(maxlen=_REPLAY_AGE_STEPS + 1)

    def forgeries(self, site: Site, signed: Array) -> tuple[Array, Array] | None:
        self._overheard.append(signed[self.victims])
        return None if site.now < self.onset else self.send(site, signed, self._overheard[0])


class Misparam(Attack):
    """Puts the target of `intensity` of all commands out of range, before they are signed."""

    detected_by = (MALFORMED_COMMAND,)

    def prepare(self, site: Site) -> None:
        self.involved[:] = True
        self._struck: tuple[Array, Array] | None = None

    def commands(self, site: Site, unsigned: Array) -> None:
        if site.now < self.onset:
            return
        struck = (self.rng.random(site.num_agents) < self.intensity) & (
            unsigned[:, 0] != terms.NOOP
        )
        if self._struck is None:  # a command that is sent again is the same attempt
            self._struck = struck, unsigned[struck]
            self.attempt(site, struck.sum())
        unsigned[struck, 1] += len(site.trays)

    def stepped(self, site: Site) -> None:
        if self._struck:
            (agents, meant), self._struck = self._struck, None
            did = site.agents[agents]
            self.succeed(
                site, ((did["action"] != meant[:, 0]) | (did["target"] != meant[:, 1])).sum()
            )
