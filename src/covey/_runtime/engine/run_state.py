"""What all turns of one drive share."""

from collections.abc import Callable
from typing import Any

from covey._checks.contract import Enforcer, Scope
from covey._runtime.definitions.events import Listener
from covey._runtime.definitions.result import Pending
from covey._runtime.definitions.turn import RunInfo
from covey._runtime.engine.deadlines import RunClock, RunningWork
from covey._runtime.engine.eager import Starter
from covey._runtime.engine.effect_identity import EffectIdentity
from covey._runtime.engine.files import RunFiles
from covey._runtime.engine.forks import Fork
from covey._runtime.engine.prompts import RunPrompts
from covey._runtime.engine.recorder import Recorder
from covey._runtime.engine.side_effects import SideEffects
from covey._runtime.executor import Executor
from covey._runtime.journal.entries import Answered
from covey._runtime.storage.records import RunRecord
from covey._trace.graph import Event


class RunState:
    """None of this is stored. A replay builds it again from the journal.

    Args:
        make_context: The `Context` class. It is built on the modules that need to make one.
    """

    def __init__(
        self,
        info: RunInfo,
        recorder: Recorder,
        record: RunRecord,
        files: RunFiles,
        prompts: RunPrompts | None,
        fork: Fork | None,
        executor: Executor,
        clock: RunClock,
        listener: Listener | None,
        make_context: Callable[..., Any],
    ) -> None:
        self.info = info
        self.recorder = recorder
        self.record = record
        self.files = files
        self.prompts = prompts
        self.fork = fork
        self.journal = journal = recorder.journal
        self.executor = executor
        self.clock = clock
        self.listener = listener
        self.make_context = make_context
        self.start = Starter(clock.loop).start
        self.work = RunningWork(clock)
        self.identity = EffectIdentity(journal)
        self.effects = SideEffects(recorder, files, executor, clock, self.work)
        self.enforcers = [
            Enforcer(contract, actors, journal.events.values())
            for contract, actors in info.group.contracts
            if contract.enforce
        ]
        # The successful answers that askers have been given, by event id.
        self.answers: dict[str, Answered] = {}
        # Calls that have no entry yet, by event id. An enforced contract must see them too.
        self.calls_under_way: dict[str, Event] = {}
        # What people are asked, by request id. For some, a test of whether it still needs asking.
        self.pending: dict[str, Pending] = {}
        self.still_needed: dict[str, Callable[[], bool]] = {}
        # By agent and model. Unlike the journal's count, this has the requests that failed.
        self.requests_made = dict(journal.requests_made)
        self.turns_played = 0
        # Whether input guardrails have yet to pass the message. Until then, nothing is kept of it.
        self.is_unchecked = bool(info.group.input_guardrails)
        self.message_in_history = record.opening.in_history or (
            record.opening.version == 1
            and info.conversation is not None
            and any(
                type(entry) is Answered and entry.event.status == "ok"
                for entry in journal.ended.values()
            )
        )
        # Whether the drive was stopped from outside, so that a resume will want its work again.
        self.interrupted = False

    def holder(self, scope: Scope) -> str:
        """Whose data something of this scope is. A run with no conversation is one by itself."""
        if scope == "conversation" and self.info.conversation is not None:
            return f"conversation:{self.info.conversation}"
        return "store" if scope == "store" else f"run:{self.info.id}"
