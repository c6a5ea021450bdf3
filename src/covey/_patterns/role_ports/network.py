"""Role ports as a dynamic Bayesian network, fitted to recorded runs.

P(run) = P(S0) * product of P(O|S) P(R|S,O) P(A|R,O) P(S'|S,A). A state here is a state's name
with its features, and the observation shows both, so P(O|S) is 1 and O has the state's label.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import msgspec

from covey._errors import UsageError
from covey._runtime import Result

K = TypeVar("K")

VISIT_KEY = "role_ports"
AUTOMATIC = "(automatic)"
# A run that fails with no action taken, as when no member answers, takes this step.
_NO_ACTION, _FAILED = "(none)", "(failed)"


class Visit(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the pattern records on reaching a state. `finished` is set in the last state alone."""

    state: str
    came_by: str = ""
    role: str = ""
    finished: bool | None = None


class Step(msgspec.Struct, frozen=True):
    """One step of a run, with the three factors of its probability."""

    number: int
    state: str
    role: str
    action: str
    next_state: str
    role_chance: float
    action_chance: float
    transition_chance: float

    @property
    def chance(self) -> float:
        """The product of the three."""
        return self.role_chance * self.action_chance * self.transition_chance


class Explanation(msgspec.Struct, frozen=True):
    """A run's likelihood. The natural log is minus infinity if no fitted run took some step."""

    log_likelihood: float
    least_likely: Step | None
    steps: list[Step]


class Outlook(NamedTuple):
    """From a state: the chance of completing, and the mean steps until the run ends either way."""

    chance_of_finishing: float
    expected_steps: float


def walk_of(result: Result) -> list[Visit]:
    """List the states that a run went through.

    Args:
        result: The run.

    Returns:
        Those of its own pattern, in order. Those of groups inside it are left out.
    """
    events = result.trace.events  # a journal lists a pattern's events in the order it made them
    visits = [
        msgspec.convert(event.detail("value"), Visit)
        for event in events
        if event.kind == "state_update"
        and event.actor_id == events[0].actor_id
        and event.detail("key").endswith(f".{VISIT_KEY}")
    ]
    failed = result.error is not None and result.error.code not in ("UNFINISHED", "CANCELLED")
    if failed and visits and visits[-1].finished is None:
        visits.append(Visit(_FAILED, _NO_ACTION, finished=False))
    return visits


class Network:
    """Maximum-likelihood tables. Each maps what is given to the probabilities of what follows.

    `roles` is by state, `actions` by (role, observation), and `transitions` by (state, action).
    """

    def __init__(self, walks: Iterable[list[Visit]]) -> None:
        kept = [walk for walk in walks if walk]
        if not kept:
            raise UsageError("None of these runs took a step of the RolePorts pattern.")
        pairs = [pair for walk in kept for pair in itertools.pairwise(walk)]
        self.runs = len(kept)
        self.starts = _shares((None, walk[0].state) for walk in kept)[None]
        self.roles = _shares((now.state, now.role) for now, _ in pairs)
        self.actions = _shares(((now.role, now.state), then.came_by) for now, then in pairs)
        self.transitions = _shares(((now.state, then.came_by), then.state) for now, then in pairs)
        self._ends = {w[-1].state: w[-1].finished for w in kept if w[-1].finished is not None}

    def explain(self, result: Result) -> Explanation:
        """Work out how likely a run is under the tables.

        Args:
            result: The run. It need not be among those fitted.

        Returns:
            Its log-likelihood, and the factors of each step.

        Raises:
            UsageError: The run took no step of this pattern.
        """
        walk = walk_of(result)
        if not walk:
            raise UsageError(f'Run "{result.run_id}" took no step of the RolePorts pattern.')
        steps = [
            Step(
                *(number, now.state, now.role, then.came_by, then.state),
                role_chance=self.roles.get(now.state, {}).get(now.role, 0),
                action_chance=self.actions.get((now.role, now.state), {}).get(then.came_by, 0),
                transition_chance=self.transitions.get((now.state, then.came_by), {}).get(
                    then.state, 0
                ),
            )
            for number, (now, then) in enumerate(itertools.pairwise(walk), 1)
        ]
        chances = [self.starts.get(walk[0].state, 0), *(step.chance for step in steps)]
        total = sum(map(math.log, chances)) if all(chances) else -math.inf
        return Explanation(total, min(steps, key=lambda step: step.chance, default=None), steps)

    def outlook(self) -> dict[str, Outlook]:
        """Solve the absorbing Markov chain.

        Returns:
            The outlook from each state from which some run has ended.
        """
        chain = self._chain()
        # Each row is one equation of (I - Q) x = b, with b for finishing and for counting steps.
        rows = [
            [
                *((state == other) - onward.get(other, 0.0) for other in chain),
                sum(chance for to, chance in onward.items() if self._ends.get(to)),
                1.0,
            ]
            for state, onward in chain.items()
        ]
        # I - Q is diagonally dominant, so elimination needs no pivoting.
        for n in range(len(rows)):
            rows[n] = pivot = [value / rows[n][n] for value in rows[n]]
            for row in rows:
                if row is not pivot and (factor := row[n]):
                    row[:] = [value - factor * p for value, p in zip(row, pivot, strict=True)]
        return {state: Outlook(*row[-2:]) for state, row in zip(chain, rows, strict=True)}

    def _chain(self) -> dict[str, dict[str, float]]:
        """P(S'|S), with roles and actions summed out."""
        chain: dict[str, defaultdict[str, float]] = {s: defaultdict(float) for s in self.roles}
        for (role, state), actions in self.actions.items():
            for action, chance in actions.items():
                for to, onward in self.transitions[state, action].items():
                    chain[state][to] += self.roles[state][role] * chance * onward
        # Nothing is known of states that only unfinished runs reached, so they are left out.
        known = set(self._ends)
        while more := {s for s in chain if s not in known and not known.isdisjoint(chain[s])}:
            known |= more
        kept = {s: {to: p for to, p in chain[s].items() if to in known} for s in chain}
        return {
            state: {to: chance / sum(onward.values()) for to, chance in onward.items()}
            for state, onward in kept.items()
            if onward
        }


def _shares(observed: Iterable[tuple[K, str]]) -> dict[K, dict[str, float]]:
    counts: defaultdict[K, Counter[str]] = defaultdict(Counter)
    for given, outcome in observed:
        counts[given][outcome] += 1
    return {
        given: {outcome: count / seen.total() for outcome, count in seen.most_common()}
        for given, seen in counts.items()
    }
