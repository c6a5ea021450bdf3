"""The engine: every site, stepped together, with one hash-chained log."""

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
from covey.lab._layout import Layout
from covey.lab._site import Site
from covey.lab._tamper import Tamper
from covey.lab._terms import Array


def _newest(decisions: list[dict[str, Any]], now: int) -> bytes:
    made = list(itertools.takewhile(lambda each: each["t"] == now, reversed(decisions)))
    return b"".join(b"\n" + msgspec.json.encode(each) for each in reversed(made))


class World:
    def __init__(self, layout: Layout, seed: int, tamper: Tamper | None = None) -> None:
        require_number("seed", seed, whole=True)
        self.layout, self.scale, self.seed = layout, layout.scale, seed
        total, sites = self.scale.num_agents, self.scale.num_sites
        if sites > total:
            raise UsageError(f"{total} agents cannot staff {sites} sites. Lower num_sites.")
        self.agents = np.zeros(total, terms.AGENT)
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
        self.now = 0
        self.log = HashChain()
        self.action_digest = sha256()
        self.reasons = terms.filled(total, terms.OK)
        self.reason_counts = terms.filled(len(terms.REASONS), 0)
        self.vetoes: Counter[str] = Counter()

    def step(self, actions: Array, note: bytes = b"") -> None:
        """`actions` has a row for each agent: action, target. `note` is logged with them."""
        self.action_digest.update(actions.data)
        signed = np.zeros((len(actions), 4), np.int64)
        signed[:, :2] = actions
        self.reasons = reasons = np.zeros(len(actions), np.int64)
        for site in self.sites:
            if site.decisions:
                note += _newest(site.decisions, self.now)
            site.step(signed[site.span], reasons[site.span])
        self.now += 1
        self.reason_counts += np.bincount(reasons, minlength=len(terms.REASONS))
        done = signed[:, :2].astype("<i2").tobytes()
        self.log.append(done + reasons.astype(np.int8).tobytes() + note)

    def state_hash(self) -> str:
        digest = sha256(self.agents.view(np.uint8).data)
        for site in self.sites:
            digest.update(site.blackboard.log.head.encode())
            digest.update(site.level[self.layout.doors].data)
        return digest.hexdigest()

    def read_log(self) -> list[dict[str, Any]]:
        """Each step's hash, its actions as [action, target, reason code], and its decisions."""
        chain, steps, count = HashChain(), [], len(self.agents)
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
            if consulted:
                steps[-1]["llm_decisions"] = [json.loads(line) for line in consulted]
        return steps

    def positions(self) -> Array:
        """Each agent's row and column on its site's floor."""
        places: Array = self.layout.grid.places[self.agents["cell"]].astype(np.int16)
        return places

    def specimens(self) -> Array:
        """Those that have arrived."""
        return np.concatenate([site.specimens[: site.arrived] for site in self.sites])
