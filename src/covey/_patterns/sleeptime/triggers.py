"""The five conditions. Each keeps a little state, so that it fires once for one cause."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from covey._errors import UsageError, require_choice, require_number, require_seconds, suggest
from covey._runtime import ANY, as_text, digest
from covey._threads import in_thread

PRIORITIES = ("critical", "high", "medium", "low")

_KEYS = {
    "time_elapsed": ("duration",),
    "pattern_detected": ("pattern_name",),
    "threshold_exceeded": ("metric", "threshold"),
    "constellation_activity": ("message_threshold", "time_threshold"),
    "custom": ("evaluator",),
}
_QUOTED_CHARS = 500

Matcher = str | Callable[[str], Any]


@dataclasses.dataclass(frozen=True)
class Check:
    """What is known at one check. A custom evaluator is given this."""

    now: float
    last_activity: float
    messages: Sequence[str]
    """Those that came since the last check."""
    metrics: Mapping[str, float]
    deps: Any = None


class Firing(msgspec.Struct, frozen=True):
    trigger: str
    priority: str
    reason: str


@dataclasses.dataclass
class Trigger:
    name: str
    priority: str
    kind: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, given: Any) -> "Trigger":
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            raise UsageError("each trigger is a table with a name and a condition.")
        try:
            _allow(given, ("name", "priority", "condition"))
            priority = str(given.get("priority", "medium")).casefold()
            require_choice("priority", priority, PRIORITIES)
            return cls(given["name"], priority, *_condition(given.get("condition")))
        except UsageError as error:
            raise UsageError(f'trigger "{given["name"]}": {error}') from None

    def fired(self, reason: str) -> Firing:
        return Firing(self.name, self.priority, reason)

    def detect(self, matcher: Matcher, message: str) -> Firing | None:
        found = re.search(matcher, message, re.I) if isinstance(matcher, str) else matcher(message)
        name = self.settings["pattern_name"]
        quoted = message[:_QUOTED_CHARS]
        return self.fired(f'a message fits the pattern "{name}": {quoted!r}') if found else None

    async def assess(
        self, check: Check, kept: dict[str, Any], evaluators: Mapping[str, Callable[..., Any]]
    ) -> Firing | None:
        """`kept` is this trigger's state between checks, and is changed in place."""
        if self.kind == "constellation_activity":
            return self._assess_activity(check, kept)
        cause, reason = await self._cause(check, evaluators)
        is_new, kept["cause"] = cause is not None and cause != kept.get("cause"), cause
        return self.fired(reason) if is_new else None

    async def _cause(
        self, check: Check, evaluators: Mapping[str, Callable[..., Any]]
    ) -> tuple[Any, str]:
        """What makes the condition hold, or `None` if it does not, and that in words."""
        settings = self.settings
        if self.kind == "time_elapsed":
            quiet = check.now - check.last_activity
            cause = check.last_activity if quiet >= settings["duration"] else None
            span = f"{quiet / 60:.0f} minutes" if quiet >= 120 else f"{quiet:.0f} seconds"
            return cause, f"there has been no activity for {span}"
        if self.kind == "threshold_exceeded":
            metric, threshold = settings["metric"], settings["threshold"]
            value = check.metrics.get(metric, threshold)
            return value > threshold or None, f"{metric} is {value:g}, above {threshold:g}"
        verdict = await in_thread(lambda: evaluators[settings["evaluator"]](check), self.name)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
        if not verdict:
            return None, ""
        said = ANY.dump(verdict)
        reason = f"{settings['evaluator']} says so" if said is True else as_text(said)
        return digest(reason), reason

    def _assess_activity(self, check: Check, kept: dict[str, Any]) -> Firing | None:
        count = kept["count"] = kept.get("count", 0) + len(check.messages)
        waited = check.now - kept.setdefault("since", check.now)
        many = count >= self.settings.get("message_threshold", float("inf"))
        long = count and waited >= self.settings.get("time_threshold", float("inf"))
        if not (many or long):
            return None
        kept.update(count=0, since=check.now)
        return self.fired(f"{count} message{'s' * (count != 1)} came in {waited / 60:.0f} minutes")


def _allow(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            raise UsageError(f'no key "{key}". {suggest(key, known)}')


def _condition(given: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(given, Mapping):
        raise UsageError(
            'add a condition, such as condition = { type = "time_elapsed", duration = 5400 }.'
        )
    settings = dict(given)
    kind = settings.pop("type", "")
    kind = "threshold_exceeded" if kind == "metric_threshold" else kind
    require_choice("the condition's type", kind, _KEYS)
    _allow(settings, _KEYS[kind])
    missing = [key for key in _KEYS[kind] if key not in settings]
    if missing and not (kind == "constellation_activity" and settings):
        raise UsageError(f"its condition needs {' and '.join(missing)}.")
    for key, value in settings.items():
        if key in ("duration", "time_threshold"):
            require_seconds(key, value)
        elif key == "message_threshold":
            require_number(key, value, least=1, whole=True)
        elif key == "threshold":
            require_number(key, value, least=float("-inf"))
        elif not isinstance(value, str):
            raise UsageError(f"{key} must be a name, but is {value!r}.")
    return kind, settings


class TriggerSet:
    """A group's triggers, the most urgent first, and the patterns and evaluators that they name."""

    def __init__(self, given: Sequence[Mapping[str, Any]]) -> None:
        self.all = sorted(map(Trigger.of, given), key=lambda t: PRIORITIES.index(t.priority))
        if len({trigger.name for trigger in self.all}) < len(self.all):
            raise UsageError("two triggers have one name. Rename one.")
        self.patterns: dict[str, Matcher] = {}
        self.evaluators: dict[str, Callable[[Check], Any]] = {}

    def require_registered(self) -> None:
        tables: list[tuple[str, str, Mapping[str, object]]] = [
            ("pattern_name", "patterns", self.patterns),
            ("evaluator", "evaluators", self.evaluators),
        ]
        for trigger in self.all:
            for key, table, known in tables:
                if (name := trigger.settings.get(key)) and name not in known:
                    raise UsageError(
                        f'trigger "{trigger.name}": "{name}" is not among the {table}. '
                        f'{suggest(name, known)} Register it, or write {key} = "module:function".'
                    )

    def require_metric(self, name: str) -> None:
        """An evaluator may read any metric. Without one, a misspelt name would never fire."""
        known = [t.settings["metric"] for t in self.all if "metric" in t.settings]
        if name not in known and all(trigger.kind != "custom" for trigger in self.all):
            raise UsageError(f'no trigger reads the metric "{name}". {suggest(name, known)}')

    def detect(self, trigger: Trigger, message: str) -> Firing | None:
        return trigger.detect(self.patterns[trigger.settings["pattern_name"]], message)
