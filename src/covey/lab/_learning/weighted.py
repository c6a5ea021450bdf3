"""A central dispatcher that scores each pair of job and agent by weights found by evolution."""

from hashlib import sha256
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np

from covey._errors import UsageError
from covey._files import read_text
from covey._trace.graph import canonical
from covey.lab import _terms as terms
from covey.lab._methods.centralized_planner import CentralizedPlanner
from covey.lab._policy import BUILT_IN
from covey.lab._site import Site
from covey.lab._terms import FAR, Array

GENES = ("bias", "walk", "fullness", "priority", "age", "stage", "runs_device")
SHIPPED = BUILT_IN.with_name("studies") / "evolved.json"
_STEPS = 50  # the unit of walks and of time past a deadline
_MAX_BYTES = 100_000


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    generation: int
    weights: dict[str, float]
    sha256: str = ""

    def sealed(self) -> Self:
        """This checkpoint, with the hash of its content."""
        digest = sha256(canonical([self.generation, self.weights])).hexdigest()
        return msgspec.structs.replace(self, sha256=digest)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint. Raises UsageError if it is malformed, or does not match its hash."""
    try:
        found = msgspec.json.decode(read_text(path, max_bytes=_MAX_BYTES), type=Checkpoint)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path}: is not a checkpoint of covey lab train: {error}.") from None
    if found != found.sealed() or set(found.weights) != set(GENES):
        raise UsageError(f"{path}: does not match its hash. Restore it, or train again.")
    return found


class Weighted(CentralizedPlanner):
    """Assigns the best-scoring pair first. A job that scores below zero waits, to fill a batch."""

    def __init__(self, site: Site, checkpoint: Checkpoint) -> None:
        super().__init__(site)
        self._weights = np.array([checkpoint.weights[gene] for gene in GENES])

    def plan(self, views: Array) -> None:
        jobs, travel = self.worklist()
        if not (travel < FAR).any():
            return
        site, (bias, walk, *weights) = self.site, self._weights
        facts, trays = self.facts[jobs], site.trays[jobs]
        features = (
            np.minimum(facts["count"] / trays["batch"], 1),
            1 - facts["priority"] / terms.ROUTINE,
            np.tanh((site.now - facts["due"]) / _STEPS / 4) + 1,
            trays["stage"] / max(len(site.layout.stages) - 1, 1),
            trays["action"] == terms.START_RUN,
        )
        worth = bias + np.dot(weights, features)
        scores = np.where(travel < FAR, worth[:, None] + walk * travel / _STEPS, -1)
        while scores.max() >= 0:
            row, agent = np.unravel_index(scores.argmax(), scores.shape)
            self.destinations.trays[agent] = jobs[row]
            scores[row] = scores[:, agent] = -1


class Evolved(Weighted):
    def __init__(self, site: Site, *, checkpoint: str | None = None) -> None:
        found = read_checkpoint(Path(checkpoint or SHIPPED))
        super().__init__(site, found)
        site.learning = lambda: {
            "enabled": True,
            "checkpoint_sha": found.sha256,
            "update_count": found.generation,
        }
