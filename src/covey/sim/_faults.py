"""What can go wrong, and the schedule that says when it does."""

import bisect
import random
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b

import msgspec

from covey._errors import UsageError, require_names, suggest
from covey._runtime import current_step, current_turn

# The names are stable: replay files hold them. What comes before the dot is where a fault strikes.
_STORIES = {
    "model.slow": "{target}'s model takes {seconds} s over its {nth} reply",
    "model.hang": "{target}'s model never answers its {nth} request",
    "model.stall": "{target}'s model stalls in the middle of its {nth} reply",
    "model.429": "{target}'s model answers its {nth} request with HTTP 429{lasting}",
    "model.500": "{target}'s model answers its {nth} request with HTTP 500{lasting}",
    "model.overflow": "{target}'s model refuses its {nth} request as too long for its window",
    "model.cut_off": "the token limit cuts off the {nth} reply of {target}'s model",
    "model.malformed": "{target}'s model sends a malformed {nth} reply",
    "model.invented_tool": "{target}'s model calls a tool that does not exist",
    "model.invented_member": "{target}'s model names a member who does not exist",
    "model.repeated_call": "{target}'s model repeats a call that had succeeded",
    "tool.error": "the {nth} call to {target} fails before it has any effect{lasting}",
    "tool.timeout": "the {nth} call to {target} has its effect, and then times out",
    "tool.slow": "the {nth} call to {target} takes {seconds} s",
    "member.crash": "{target} crashes in its {nth} turn",
    "member.pause": "{target} is paused for {seconds} s in its {nth} turn",
    "member.recover": "{target} is back {seconds} s after its crash",
    "message.delay": "the {nth} message {target} is delayed by {seconds} s",
    "message.drop": "the {nth} message {target} is lost",
    "message.duplicate": "the {nth} message {target} arrives twice",
    "message.reorder": "the {nth} message {target} waits up to {seconds} s to be overtaken",
    "message.partition": "at the {nth} message {target}, the member is cut off for {seconds} s",
    "process.kill_before": "the process is killed just before its {nth} journal write, and resumed",
    "process.kill_after": "the process is killed just after its {nth} journal write, and resumed",
    "store.unavailable": "at its {nth} write, the store is locked or full for {seconds} s",
    "store.write_fails": "the store's {nth} write fails, and the run is resumed",
    "store.takeover": "the driver stalls for {seconds} s at the {nth} write, and is displaced",
    "store.prune": "a prune comes the {nth} time that the run {target!r} stops",
    "person.deny": "the person says no to the {nth} request about {target}",
    "person.late": "the person takes {seconds} s over the {nth} request about {target}",
    "person.twice": "the person answers the {nth} request about {target} twice",
    "person.cancel": "the person cancels the run {target!r} at its {nth} write or wait",
    "schedule.late_start": "the run {target!r} starts {seconds} s after the others",
    "schedule.shuffle": "the branches of {target}'s {nth} fork start in another order",
    "schedule.preempt": "other branches overtake {target} at its {nth} step",
}
FAULTS = tuple(_STORIES)
MISBEHAVIOUR = frozenset(
    ["model.malformed", "model.invented_tool", "model.invented_member", "model.repeated_call"]
)
# After one of these, somebody may rightly wait for what never comes.
SILENCES = frozenset(["tool.timeout", "member.crash", "message.drop", "message.partition"])

# A run that ends on one of these has not given up: it was told to stop.
REFUSALS = frozenset(["person.deny", "person.cancel"])
FAMILIAR = frozenset(["model.500", "model.hang", "tool.error", "member.crash"])
# With `seconds`, each of these lasts that long. Without, it strikes once.
OUTAGES = frozenset(["model.429", "model.500", "tool.error"])

_OWN_PLACE = frozenset(
    ["member.recover", "store.prune", "person.cancel"]
    + [name for name in FAULTS if name.startswith("schedule.")]
)
# About how often each fault strikes in a run that has it on, if not `_USUAL_RATE`. Interleavings
# need many tries. A cancel ends the run, and the store's faults are mostly covey's to absorb.
_RATES = {
    **dict.fromkeys(["schedule.shuffle", "schedule.preempt", "schedule.late_start"], 2.0),
    **dict.fromkeys(["store", "store.prune", "person.cancel"], 0.15),
}
_USUAL_RATE = 0.6
_MOST_IN_A_RUN = 12


def place_of(name: str) -> str:
    return name if name in _OWN_PLACE else name.partition(".")[0]


class Fault(msgspec.Struct, frozen=True, omit_defaults=True):
    """One fault: it strikes the `occurrence`-th chance that `target` gives it, counted from 1.

    Attributes:
        name: One of `FAULTS`.
        target: The member, tool, message or run.
        occurrence: Which chance.
        seconds: How long it lasts, if it lasts.
        variant: Chooses among its forms, such as whether a slow call's effect is early or late.
        step: For a crash or a pause, after how many of the turn's waits. Left out, by `variant`.
    """

    name: str
    target: str
    occurrence: int
    seconds: float = 0
    variant: int = 0
    step: int | None = None

    def __str__(self) -> str:
        n = self.occurrence
        ending = "th" if 10 < n % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
        return _STORIES[self.name].format(
            target=self.target,
            nth=f"{n}{ending}",
            seconds=f"{self.seconds:g}",
            lasting=f", and so does every one for {self.seconds:g} s" if self.seconds else "",
        )


def select(wanted: Sequence[str] | None) -> tuple[str, ...]:
    """The faults that these names, or kinds such as "model", stand for."""
    if wanted is None:
        return FAULTS
    kinds = list(dict.fromkeys(name.partition(".")[0] for name in FAULTS))
    given = require_names("faults", wanted)
    for name in given:
        if name not in FAULTS and name not in kinds:
            raise UsageError(f'No fault "{name}". {suggest(name, [*kinds, *FAULTS])}')
    return tuple(name for name in FAULTS if name in given or name.partition(".")[0] in given)


def complexity(faults: Sequence[Fault]) -> tuple[int, int]:
    """Orders failures for telling: the fewest faults first, and then the most familiar."""
    return len(faults), sum(fault.name not in FAMILIAR for fault in faults)


def unit(seed: int, *place: object) -> float:
    """A number from 0 up to 1 that stays the same when faults elsewhere are taken away."""
    return int.from_bytes(blake2b(f"{seed}{place}".encode(), digest_size=6).digest()) / 2**48


def shuffled(branches: int, variant: int) -> list[int]:
    """The order in which `schedule.shuffle` starts so many branches."""
    return sorted(range(branches), key=lambda n: unit(variant, n))


class FaultSchedule:
    """Gives exactly the faults that it was handed. `fired` holds those that came to matter."""

    # Whether it wants to hear of every wait in a member's turn, through `roll_step`.
    counts_steps = False

    def __init__(self, faults: Iterable[Fault] = ()) -> None:
        self.fired: list[Fault] = []
        # For each of those, the ids of the latest step and of the turn in which it struck.
        self.struck: list[tuple[str, ...]] = []
        # And the member or tool that it struck, if it struck one.
        self.victims: list[str | None] = []
        self.chances: dict[tuple[str, str], int] = {}
        self.stopped = False
        self._planned = {(place_of(f.name), f.target, f.occurrence): f for f in faults}

    def roll(self, place: str, target: str, scale: float = 60, form: str = "") -> Fault | None:
        """The fault that strikes at this chance, if any.

        Args:
            place: The kind of fault that can, or its full name if it has a place to itself.
            target: What it would strike.
            scale: A length of time that matters here, such as the deadline.
            form: What the exhaustive search must know to list the faults that differ here.
        """
        site = place, target
        self.chances[site] = occurrence = self.chances.get(site, 0) + 1
        return None if self.stopped else self._planned.get((place, target, occurrence))

    def roll_step(self, member: str, occurrence: int, scale: float, step: int) -> None:
        """A member's turn has come to a wait at which it could crash or pause."""

    def fire(self, fault: Fault, victim: str | None = None) -> None:
        self.victims.append(victim)
        self.fired.append(fault)
        turn = current_turn()
        self.struck.append((current_step()[2], turn.info.event_id) if turn else ())


class Menu:
    """The faults to draw from, and how many chances each place gave in a run without any."""

    def __init__(self, names: Sequence[str], chances: Mapping[tuple[str, str], int]) -> None:
        self.names: dict[str, list[str]] = {}
        self.chances: dict[str, int] = {}
        for name in names:
            self.names.setdefault(place_of(name), []).append(name)
        for (place, _), count in chances.items():
            self.chances[place] = self.chances.get(place, 0) + count
        # With few faults on the menu, each must come more often.
        self.boost = max(1.0, 8 / max(len(names), 1))


class RandomFaultSchedule(FaultSchedule):
    """Each seed draws its own subset of the menu and its own rates, scaled to the run's length."""

    def __init__(self, seed: int, menu: Menu) -> None:
        super().__init__()
        self._random = random.Random(seed).random
        self._menu = menu
        self._share = 0.15 + 0.6 * self._random()
        self._rates: dict[str, list[float]] = {}

    def roll(self, place: str, target: str, scale: float = 60, form: str = "") -> Fault | None:
        rates = self._rates.get(place)
        if rates is None:
            rates = self._rates[place] = self._draw_rates(place)
        if not rates or self.stopped:  # as it is for most places in most seeds
            return None
        site = place, target
        self.chances[site] = occurrence = self.chances.get(site, 0) + 1
        draw = self._random()
        if draw >= rates[-1] or len(self.fired) >= _MOST_IN_A_RUN:
            return None
        name = self._menu.names[place][bisect.bisect(rates, draw)]
        seconds = float(f"{min(scale, 1e6) * 10 ** (2.3 * self._random() - 2):.2g}")
        if name in OUTAGES and self._random() < 0.5:
            seconds = 0
        return Fault(name, target, occurrence, seconds, int(self._random() * 2**16))

    def _draw_rates(self, place: str) -> list[float]:
        """Running totals, so that one draw picks a fault or none. Empty if none is on."""
        menu, draw = self._menu, self._random
        names = menu.names.get(place, ())
        if place == "member.recover":
            return [draw() for _ in names]
        most = menu.boost * _RATES.get(place, _USUAL_RATE) / menu.chances.get(place, 1)
        share, totals, total = self._share * menu.boost, [], 0.0
        for _ in names:
            if draw() < share:
                total += min(most * draw(), 0.9 / len(names))
            totals.append(total)
        return totals if total else []
