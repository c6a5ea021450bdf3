"""Stages, each working on what the last one made."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from covey._errors import (
    Failure,
    UsageError,
    require_choice,
    require_flags,
    require_number,
    require_seconds,
    suggest,
)
from covey._patterns.common import combined, require_member
from covey._runtime import Context, Member, Response
from covey._stored_names import stored_as

OnFailure = Literal["abort", "skip", "retry", "fallback"]


@dataclasses.dataclass
class _Stage:
    agent: str
    timeout: float | None
    on_failure: OnFailure
    max_attempts: int
    fallback: str | None

    def __post_init__(self) -> None:
        require_choice("on_failure", self.on_failure, get_args(OnFailure))
        require_number("max_attempts", self.max_attempts, least=1, whole=True)
        if self.timeout is not None:
            require_seconds("a stage's timeout", self.timeout)
        if self.on_failure == "fallback" and not self.fallback:
            raise UsageError('on_failure = "fallback" needs fallback = "a member\'s name".')
        self.members = [self.agent]
        if self.on_failure == "fallback" and self.fallback:
            self.members.append(self.fallback)

    def attempts(self) -> Iterable[str]:
        """Who is asked, until one succeeds."""
        if self.on_failure == "retry":
            return (self.agent for _ in range(self.max_attempts))
        return self.members


@stored_as("Pipeline")
@dataclasses.dataclass
class Pipeline:
    """Each stage gets the last stage's output, and can see the original as `ctx.message`.

    Args:
        stages: Each is a member's name, or a table with `agent` and its own `timeout`,
            `on_failure`, `max_attempts` or `fallback`.
        parallel_stages: Start all at once, on the original message.
        stage_timeout: Seconds for a stage, in place of `Limits.turn_timeout`.
        on_failure: When a stage fails: "abort", "skip", "retry" or "fallback".
        max_attempts: The most tries at a stage, under "retry".
        fallback: The member that is asked under "fallback".

    Raises:
        UsageError: An argument is wrong.

    Examples:
        >>> pattern = Pipeline(["triage", {"agent": "billing", "on_failure": "retry"}])
    """

    stages: Sequence[str | Mapping[str, Any]]
    _: dataclasses.KW_ONLY
    parallel_stages: bool = False
    stage_timeout: float | None = None
    on_failure: OnFailure = "abort"
    max_attempts: int = 3
    fallback: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.stages, str) or not (isinstance(self.stages, Sequence) and self.stages):
            raise UsageError("stages must be a list of at least one member's name.")
        self._stages = [self._stage(given) for given in self.stages]
        require_flags(self, "parallel_stages")
        retried = any(stage.on_failure == "retry" for stage in self._stages)
        for stage in self._stages:
            own_count = stage.max_attempts != self.max_attempts and stage.on_failure != "retry"
            if own_count or (self.max_attempts != Pipeline.max_attempts and not retried):
                raise UsageError('max_attempts applies only with on_failure = "retry".')
            unused = stage.on_failure != "fallback" and stage.fallback != self.fallback
            if unused or (self.fallback and all(s.on_failure != "fallback" for s in self._stages)):
                raise UsageError('A fallback is asked only with on_failure = "fallback".')

    def _stage(self, given: str | Mapping[str, Any]) -> _Stage:
        own = dict(given) if isinstance(given, Mapping) else {"agent": given}
        stage = {
            "agent": None,
            "timeout": self.stage_timeout,
            "on_failure": self.on_failure,
            "max_attempts": self.max_attempts,
            "fallback": self.fallback,
        }
        for key in own:
            if key not in stage:
                raise UsageError(f'A stage has no key "{key}". {suggest(key, stage)}')
        if not isinstance(own.get("agent"), str):
            raise UsageError(f"A stage needs a member's name, but one is {given!r}.")
        return _Stage(**{**stage, **own})

    def validate(self, members: Sequence[Member]) -> None:
        """Check the pattern against its group, when the group is created.

        Args:
            members: The group's members.

        Raises:
            UsageError: A stage is not a member.
        """
        for stage in self._stages:
            for name in stage.members:
                require_member(name, members)

    async def run(self, ctx: Context, message: str) -> Response | str:
        """Run the stages.

        Args:
            ctx: The group's context.
            message: What the group was asked.

        Returns:
            The last stage's answer, or with `parallel_stages` all of theirs.

        Raises:
            Failure: A stage failed, and `on_failure` did not recover.
        """
        if self.parallel_stages:
            stages = (self._run_stage(ctx, n, message, []) for n in range(len(self._stages)))
            return combined(await ctx.gather(*stages))
        last: list[Response] = []
        for number in range(len(self._stages)):
            outcome = await self._run_stage(ctx, number, last[0].text if last else message, last)
            if isinstance(outcome, Response):
                last = [outcome]
        return combined(last or [outcome])

    async def _run_stage(
        self, ctx: Context, number: int, message: str, seen: list[Response]
    ) -> Response | Failure:
        stage = self._stages[number]
        for member in stage.attempts():
            try:
                return await ctx.ask(
                    member, message, task=f"stage {number + 1}", timeout=stage.timeout, seen=seen
                )
            except Failure as error:
                failure = error
        if stage.on_failure != "skip":
            raise failure
        return failure
