"""The engine. It steps every site together, and keeps one hash-chained log."""

import functools
import itertools
import json
from collections import Counter
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np

from covey._errors import UsageError, require_number
from covey.lab import _terms as terms
from covey.lab._chain import HashChain
from covey.lab._compiled import compiled, fingerprint
from covey.lab._layout import Layout
from covey.lab._site import Site
from covey.lab._tamper import Tamper
from covey.lab._terms import Array


def _newest(decisions: list[dict[str, Any]], now: int) -> bytes:
    """Encode the LLM decisions of this step, one to a line."""
    made = list(itertools.takewhile(lambda each: each["t"] == now, reversed(decisions)))
    return b"".join(b"\n" + msgspec.json.encode(each) for each in reversed(made))


@compiled
def _load(actions: Array, signed: Array, reasons: Array) -> None:
    for agent in range(len(actions)):
        row, reasons[agent] = signed[agent], terms.OK
        row[0], row[1], row[2], row[3] = actions[agent, 0], actions[agent, 1], 0, 0


@compiled
def _record(signed: Array, reasons: Array, counts: Array, entry: Array) -> None:
    """Count the reasons, and write the log's entry: each action as two "<i2", then the reasons."""
    for agent in range(len(reasons)):
        counts[reasons[agent]] += 1
        entry[4 * len(reasons) + agent] = reasons[agent]
        for byte in range(4):
            entry[4 * agent + byte] = signed[agent, byte >> 1] >> 8 * (byte & 1) & 255


class World:
    """The whole state of one episode. Each site's `agents` array is a slice of this one's."""

    def __init__(self, layout: Layout, seed: int, tamper: Tamper[Any] | None = None) -> None:
        require_number("seed", seed, whole=True)
        self.layout, self.scale, self.seed = layout, layout.scale, seed
        total, sites = self.scale.num_agents, self.scale.num_sites
        if sites > total:
            raise UsageError(f"{total} agents cannot staff {sites} sites. Lower num_sites.")
        self.agents = np.zeros(total, terms.AGENT)
        self._agent_words = self.agents.view(np.int64)
        self.names = [f"agent_{index}" for index in range(total)]
        self.index = {name: index for index, name in enumerate(self.names)}
        self.sites: list[Site] = []
        staff = functools.cache(layout.staff)
        for number in range(sites):
            span = slice(number * total // sites, (number + 1) * total // sites)
            self.agents[span], distance = staff(span.stop - span.start)
            self.sites.append(
                Site(layout, number, span, self.agents[span], distance, seed, tamper or Tamper())
            )
        self.site_of = [site for site in self.sites for _ in site.agents]
        self.tokens: list[int] = self.agents["token"].tolist()
        self.now = 0
        # Set when a method could have shared facts or orders between agents without the network.
        self.unchecked = False
        self.log = HashChain()
        self.action_digest = sha256()
        self.reasons = terms.filled(total, terms.OK)
        self.reason_counts = terms.filled(len(terms.REASONS), 0)
        self.vetoes: Counter[str] = Counter()
        self._signed, self._entry = terms.filled((total, 4), 0), np.zeros(5 * total, np.uint8)
        self._by_site = [(s, self._signed[s.span], self.reasons[s.span]) for s in self.sites]

    @property
    def measured_from(self) -> int:
        """The first step that the metrics count: the end of the warm-up, or 0 during it."""
        return self.scale.warmup_steps if self.now >= self.scale.warmup_steps else 0

    def step(self, actions: Array, note: bytes = b"", by_agent: object = None) -> None:
        """Run one step.

        Args:
            actions: A row for each agent: action, target.
            note: The method's encoded decision, to log with the actions.
            by_agent: Each agent's `reason_code` and `token_refs`, to log too.
        """
        if by_agent:
            note += b"\n" + msgspec.json.encode({"action_notes": by_agent})
        self.action_digest.update(actions.data)
        _load(actions, self._signed, self.reasons)
        for site, signed, reasons in self._by_site:
            if site.decisions:
                note += _newest(site.decisions, self.now)
            site.step(signed, reasons)
        self.now += 1
        _record(self._signed, self.reasons, self.reason_counts, self._entry)
        self.log.append(self._entry.tobytes() + note)
        if self.now == self.scale.warmup_steps:
            self.reason_counts[:] = 0
            self.vetoes.clear()
            for site in self.sites:
                site.end_warm_up()

    def state_digest(self) -> bytes:
        """Return a digest of the agents, the trays' history and the doors."""
        parts = [fingerprint(self._agent_words, 0).to_bytes(8)]
        for site in self.sites:
            parts += site.blackboard.log.digest, site.doors.levels
        return b"".join(parts)

    def read_log(self) -> list[dict[str, Any]]:
        """Each step's hash, its actions as [action, target, reason code], and its decisions."""
        chain, steps, count = HashChain(), list[dict[str, Any]](), len(self.agents)
        for now, entry in enumerate(self.log.entries):
            chain.append(entry)
            actions = np.frombuffer(entry, "<i2", 2 * count).reshape(count, 2).tolist()
            reasons, note = entry[4 * count : 5 * count], entry[5 * count :]
            done = [
                [*action, terms.REASONS[code]]
                for action, code in zip(actions, reasons, strict=True)
            ]
            first, *consulted = note.split(b"\n")
            decision = json.loads(first) if first else None
            steps.append({"t": now, "hash": chain.head, "actions": done, "decision": decision})
            for line in map(json.loads, consulted):
                if "action_notes" in line:
                    steps[-1] |= line
                else:
                    steps[-1].setdefault("llm_decisions", []).append(line)
        return steps

    def positions(self) -> Array:
        """Each agent's row and column on its site's floor."""
        places: Array = self.layout.grid.places[self.agents["cell"]].astype(np.int16)
        return places

    def specimens(self) -> Array:
        """Return the specimens that have arrived so far."""
        return np.concatenate([site.specimens[: site.arrived] for site in self.sites])
