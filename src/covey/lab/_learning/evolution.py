"""Evolves the dispatcher's weights by selection, recombination and mutation."""

import functools
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from covey._files import write_atomically
from covey._parallel import spread
from covey.lab._episode import Episode
from covey.lab._learning.weighted import GENES, Checkpoint, Weighted
from covey.lab._metrics import measure
from covey.lab._per_site import Planners
from covey.lab._routers.base import MakeRouter
from covey.lab._scenario import Scenario
from covey.lab._terms import Array

_MUTATION_RATE, _MUTATION_SIZE = 0.4, 0.3
_PARENT_SHARE = 0.25


def evolve(
    scenario: Scenario,
    make_router: MakeRouter,
    out: Path,
    *,
    seed: int,
    generations: int,
    population: int,
    episodes: int,
    held_out: int,
    jobs: int,
    on_progress: Callable[[int], None],
) -> Path:
    """Evolve the weights, and return the path of the best checkpoint.

    Every genome runs the same `episodes` seeds, so that none is selected for getting easy ones. The
    winner may still be overfitted to them. So each generation's champion also runs `held_out` seeds
    that selection never sees, and the champion that does best on those is kept.
    """
    rng, log = np.random.default_rng(seed), list[dict[str, Any]]()
    genomes = rng.normal(size=(population, len(GENES))).round(4)
    drawn = rng.integers(1 << 32, 1 << 40, episodes + held_out).tolist()
    seeds, unseen = drawn[:episodes], drawn[episodes:]
    fitness_of, held_out_fitness_of = (
        _Fitness(functools.partial(_throughput, scenario, make_router), each, jobs)
        for each in (seeds, unseen)
    )
    champions: list[Checkpoint] = []
    for generation in range(generations):
        sealed = [_checkpoint(generation, genome) for genome in genomes]
        fitness = fitness_of(sealed)
        fittest = np.argsort(np.negative(fitness), kind="stable").tolist()
        parents = fittest[: max(2, round(_PARENT_SHARE * population))]
        champions.append(sealed[parents[0]])
        judged = held_out_fitness_of(champions)
        best = champions[judged.index(max(judged))]
        children = [_child(genomes, parents, rng) for _ in range(population - len(parents))]
        log.append(
            {
                "generation": generation,
                "seeds": seeds,
                "genomes": [each.weights for each in sealed],
                "fitness": fitness,
                "selected": parents,
                "checkpoint_sha": champions[-1].sha256,
                "held_out_seeds": unseen,
                "held_out_fitness": judged[-1],
                "best_sha": best.sha256,
                "children": [story for _, story in children],
            }
        )
        _save(champions[-1], out / "checkpoints" / f"generation_{generation:03}.json")
        write_atomically(out / "mutation_log.jsonl", msgspec.json.Encoder().encode_lines(log))
        _save(best, out / "best.json")
        genomes = np.array([*genomes[parents], *(genome for genome, _ in children)])
        on_progress(generation + 1)
    return out / "best.json"


class _Fitness:
    """Mean throughput on fixed seeds. Episodes are deterministic, so each genome runs only once."""

    def __init__(
        self, play: Callable[[tuple[Checkpoint, int]], int], seeds: list[int], jobs: int
    ) -> None:
        self._play, self._seeds, self._jobs = play, seeds, jobs
        self._known: dict[tuple[float, ...], float] = {}

    def __call__(self, checkpoints: list[Checkpoint]) -> list[float]:
        genomes = [tuple(each.weights.values()) for each in checkpoints]
        new = {
            g: each for g, each in zip(genomes, checkpoints, strict=True) if g not in self._known
        }
        episodes = itertools.product(new.values(), self._seeds)
        played = iter(list(spread(self._play, episodes, jobs=self._jobs)))
        for genome in new:
            self._known[genome] = statistics.fmean(itertools.islice(played, len(self._seeds)))
        return [self._known[genome] for genome in genomes]


def _save(checkpoint: Checkpoint, path: Path) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(checkpoint)) + b"\n")


def _checkpoint(generation: int, genome: Array) -> Checkpoint:
    weights = dict(zip(GENES, genome.tolist(), strict=True))
    return Checkpoint(generation=generation, weights=weights).sealed()


def _throughput(
    scenario: Scenario, make_router: MakeRouter, episode: tuple[Checkpoint, int]
) -> int:
    checkpoint, seed = episode
    method = Planners(functools.partial(Weighted, checkpoint=checkpoint), make_router)
    return int(measure(Episode(scenario.world(seed), method).run())["throughput"])


def _child(
    genomes: Array, parents: list[int], rng: np.random.Generator
) -> tuple[Array, dict[str, Any]]:
    """Each gene comes from one of two parents, and may then change."""
    pair = rng.choice(parents, 2, replace=False)
    givers = rng.choice(pair, len(GENES))
    mutated = rng.random(len(GENES)) < _MUTATION_RATE
    changes = (mutated * rng.normal(0, _MUTATION_SIZE, len(GENES))).round(4)
    story = {
        "inherited_from": dict(zip(GENES, givers.tolist(), strict=True)),
        "mutations": {g: by for g, by in zip(GENES, changes.tolist(), strict=True) if by},
    }
    return (genomes[givers, np.arange(len(GENES))] + changes).round(4), story
