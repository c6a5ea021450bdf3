"""The pattern: who is woken by the triggers that fired, and where their message goes."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from covey._errors import Failure, UsageError, require_names, require_seconds
from covey._patterns.common import active, named, require_member
from covey._patterns.sleeptime.triggers import Check, Firing, Matcher, TriggerSet
from covey._runtime import AnyTool, Context, Member, Response, Tool
from covey._stored_names import stored_as
from covey._threads import in_thread

_BRIEF = """You watch in the background, and these triggers have fired, the most urgent first. \
Do what they call for, and reply with a message for the person you watch for."""
# The fact by which a run that the timer started knows what fired.
FACT = "sleeptime"
_HISTORY_KEPT = 50
_WEBHOOK_SECONDS = 20


class Intervention(msgspec.Struct, frozen=True):
    """A proactive message, as a callback or a webhook gets it."""

    group: str
    run_id: str
    agent: str
    text: str
    priority: str
    triggers: list[str]


@stored_as("Sleeptime")
@dataclasses.dataclass
class Sleeptime:
    """Wakes a member when a trigger fires. `group.watch()` or `covey serve` checks the triggers.

    A message sent to this group wakes a member only if it fits a trigger's pattern.

    Args:
        triggers: Tables that say when to wake a member, as in docs/sleeptime.md.
        check_interval: Seconds between checks.
        intervention_agent: The member that is woken. By default, the members in turn.
        notify: Gets the reply: a function, a webhook's URL, or by default the terminal.
        watches: The groups whose messages count as activity. By default, all in the store.
        patterns: Matchers by name, as for `register_pattern`.
        evaluators: Evaluators by name, as for `register_evaluator`.

    Raises:
        UsageError: An argument is wrong.
    """

    triggers: Sequence[Mapping[str, Any]] = ()
    _: dataclasses.KW_ONLY
    check_interval: float = dataclasses.field(default=1200, compare=False)
    intervention_agent: str | None = None
    notify: str | Callable[[Intervention], Any] | None = dataclasses.field(
        default=None, compare=False
    )
    watches: Sequence[str] | None = None
    patterns: Mapping[str, Matcher] | None = None
    evaluators: Mapping[str, Callable[[Check], Any]] | None = None

    def __post_init__(self) -> None:
        require_seconds("check_interval", self.check_interval)
        if not isinstance(self.triggers, list | tuple):
            raise UsageError("triggers is a list of tables. Write its header with two brackets.")
        self._triggers = TriggerSet(self.triggers)
        if self.watches is not None:
            require_names("watches", self.watches)
        self.notify = None if self.notify == "terminal" else self.notify
        is_url = isinstance(self.notify, str) and re.match(r"https?://\S+\Z", self.notify)
        if not (self.notify is None or is_url or callable(self.notify)):
            raise UsageError('notify is "terminal", a function, or a URL that starts with http.')
        for name, matcher in (self.patterns or {}).items():
            self.register_pattern(name, matcher)
        for name, evaluator in (self.evaluators or {}).items():
            self.register_evaluator(name, evaluator)

    def register_pattern(self, name: str, matcher: Matcher) -> None:
        """Name a matcher, for triggers to use.

        Args:
            name: What a trigger calls it.
            matcher: A regular expression, which ignores case, or a function of a message.

        Raises:
            UsageError: `matcher` is async, or an invalid expression.
        """
        if inspect.iscoroutinefunction(matcher):
            raise UsageError(f'the pattern "{name}" cannot be async. Use a custom evaluator.')
        if not callable(matcher):
            try:
                re.compile(matcher)
            except (re.error, TypeError) as error:
                raise UsageError(
                    f'the pattern "{name}" is not a valid regular expression: {error}.'
                ) from None
        self._triggers.patterns[name] = matcher

    def register_evaluator(self, name: str, evaluator: Callable[[Check], Any]) -> None:
        """Name an evaluator, for triggers to use.

        Args:
            name: What a trigger calls it.
            evaluator: Returns the reason to fire, or nothing. Repeating the last reason does not
                fire.

        Raises:
            UsageError: `evaluator` is not a function.
        """
        if not callable(evaluator):
            raise UsageError(f'the evaluator "{name}" must be a function.')
        self._triggers.evaluators[name] = evaluator

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: `intervention_agent` is not a member.
        """
        if self.intervention_agent is not None:
            require_member(self.intervention_agent, members)

    async def run(self, ctx: Context, message: str) -> Response | str:
        """Wake a member, if a trigger fired.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The member's reply, if one was woken.

        Raises:
            Failure: The member failed, or none is active (NO_MEMBER).
        """
        if FACT in ctx.facts and ctx.asker is None:
            fired = msgspec.convert(ctx.facts[FACT]["fired"], list[Firing])
        else:
            self._triggers.require_registered()
            detecting = (t for t in self._triggers.all if t.kind == "pattern_detected")
            fired = [firing for t in detecting if (firing := self._triggers.detect(t, message))]
        if not fired:
            return "No trigger fired."
        member = await self._intervener(ctx)
        names, priority = [firing.trigger for firing in fired], fired[0].priority
        entry = {"time": ctx.now(), "triggers": names, "agent": member.name, "run_id": ctx.run_id}
        await ctx.update_state("trigger_history", lambda old: [*old, entry][-_HISTORY_KEPT:], [])
        listed = "\n".join(f"- {f.trigger} ({f.priority}): {f.reason}" for f in fired)
        asked = f"Triggers fired:\n{listed}"
        answer = await ctx.ask(member, asked, instructions=_BRIEF)
        if self.notify is not None:
            notice = Intervention(ctx.agent, ctx.run_id, member.name, answer.text, priority, names)
            await ctx.call(self._delivery(), notice=notice)
        return answer

    async def _intervener(self, ctx: Context) -> Member:
        """The rotation also stands in for a named agent that is paused."""
        members = active(ctx.members)
        if chosen := named(self.intervention_agent or "", members):
            return chosen
        if not members:
            raise Failure("no member is active", "NO_MEMBER")
        following = await ctx.update_state("current_index", lambda n: (n + 1) % len(members), 0)
        return members[int(following) - 1]

    def _delivery(self) -> AnyTool:
        if callable(self.notify):
            return Tool(self._call_back, name="notify", side_effecting=True)
        return Tool(self._post, name="notify", side_effecting=True, idempotent=True)

    async def _call_back(self, notice: Intervention) -> None:
        callback: Any = self.notify
        if inspect.isawaitable(result := await in_thread(lambda: callback(notice), "notify")):
            await result

    def _post(self, ctx: Context, notice: Intervention) -> None:
        import urllib.request

        headers = {"Content-Type": "application/json", "Idempotency-Key": ctx.idempotency_key}
        request = urllib.request.Request(str(self.notify), msgspec.json.encode(notice), headers)
        urllib.request.urlopen(request, timeout=_WEBHOOK_SECONDS).close()


def triggers_of(pattern: Sleeptime) -> TriggerSet:
    return pattern._triggers  # noqa: SLF001
