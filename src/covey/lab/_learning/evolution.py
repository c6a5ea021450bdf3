"""Selection, recombination and mutation of the dispatcher's weights, all from one seed."""

import functools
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
from covey.lab._terms import Array
from covey.lab._trial import Trial

_MUTATION_RATE, _MUTATION_SIZE = 0.4, 0.3
_PARENT_SHARE = 0.25


def evolve(
    trial: Trial,
    out: Path,
    *,
    seed: int,
    generations: int,
    population: int,
    episodes: int,
    jobs: int,
    on_progress: Callable[[int], None],
) -> Path:
    """Each generation plays new seeds, so that no genome survives by luck. Returns the best."""
    rng, log = np.random.default_rng(seed), list[dict[str, Any]]()
    genomes = rng.normal(size=(population, len(GENES))).round(4)
    for generation in range(generations):
        seeds = rng.integers(1 << 32, 1 << 40, episodes).tolist()
        sealed = [_checkpoint(generation, genome) for genome in genomes]
        fitness = list(spread(functools.partial(_fitness, trial, seeds), sealed, jobs=jobs))
        fittest = np.argsort(np.negative(fitness), kind="stable").tolist()
        parents = fittest[: max(2, round(_PARENT_SHARE * population))]
        best = msgspec.json.format(msgspec.json.encode(sealed[parents[0]])) + b"\n"
        children = [_child(genomes, parents, rng) for _ in range(population - len(parents))]
        log.append(
            {
                "generation": generation,
                "seeds": seeds,
                "genomes": [each.weights for each in sealed],
                "fitness": fitness,
                "selected": parents,
                "checkpoint_sha": sealed[parents[0]].sha256,
                "children": [story for _, story in children],
            }
        )
        write_atomically(out / "checkpoints" / f"generation_{generation:03}.json", best)
        write_atomically(out / "mutation_log.jsonl", msgspec.json.Encoder().encode_lines(log))
        write_atomically(out / "best.json", best)
        genomes = np.array([*genomes[parents], *(genome for genome, _ in children)])
        on_progress(generation + 1)
    return out / "best.json"


def _checkpoint(generation: int, genome: Array) -> Checkpoint:
    weights = dict(zip(GENES, genome.tolist(), strict=True))
    return Checkpoint(generation=generation, weights=weights).sealed()


def _fitness(trial: Trial, seeds: list[int], checkpoint: Checkpoint) -> float:
    method = Planners(functools.partial(Weighted, checkpoint=checkpoint))
    played = (measure(Episode(trial.world(seed), method).run()) for seed in seeds)
    return statistics.fmean(metrics["throughput"] for metrics in played)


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
