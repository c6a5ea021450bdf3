"""Watches reads and writes of state and memory: for the ledger, and for updates that are lost."""

from typing import Any, NamedTuple

from covey._checks.contract import Violation
from covey._importing import is_coveys_own
from covey._runtime import TurnInfo, current_step
from covey._runtime import operations as op
from covey._trace.graph import ToolCall
from covey.sim._ledger import Act, Handover, Shared, Write, origin_of
from covey.sim._loop import TASK_PATH
from covey.sim._repeats import is_same_turn
from covey.sim._world import SimWorld


class _Access(NamedTuple):
    turn: TurnInfo
    branch: str
    tasks: tuple[object, ...]
    # How many writes there had been, if this is a read. `None` if it is a write.
    writes_seen: int | None

    def can_tell(self, later: "_Access") -> bool:
        """A value passes between a branch or task and those it starts, not between siblings."""
        if not (self.branch.startswith(later.branch) or later.branch.startswith(self.branch)):
            return False
        is_same_drive = self.turn is later.turn
        marks = zip(self.tasks, later.tasks, strict=False)
        return not is_same_drive or all(own is other for own, other in marks)


class Updates:
    def __init__(self, world: SimWorld) -> None:
        self._world = world
        self._accesses: dict[tuple[str, Shared], list[_Access]] = {}

    def read(self, turn: TurnInfo, query: op.ReadState | op.ReadBlocks) -> None:
        if isinstance(query, op.ReadState):
            self._read(turn, Shared(query.name, query.group, query.holder))
        else:
            for grant in query.grants:
                self._read(turn, _block(grant, query.place))

    def _read(self, turn: TurnInfo, what: Shared) -> None:
        ledger = self._world.ledger
        writes = ledger.writes.get(what, ())
        self._note(turn, what, len(writes))
        if writes and not is_same_turn(writes[-1].origin.turn, turn):
            ledger.handovers.append(Handover(what, writes[-1], turn))

    def _note(self, turn: TurnInfo, what: Shared, writes_seen: int | None) -> list[_Access]:
        accesses = self._accesses.setdefault((turn.run.id, what), [])
        accesses.append(_Access(turn, current_step()[0], TASK_PATH.get(), writes_seen))
        return accesses

    def wrote_state(self, turn: TurnInfo, write: op.WriteState) -> None:
        if turn.is_pattern and is_coveys_own(type(turn.group.pattern).__module__):
            return  # whose turn it is, and the like: a retry may rightly move that on
        what = Shared(write.name, write.group, write.holder)
        *earlier, own = self._note(turn, what, None)
        if write.expected is not None:
            self._add(turn, what, write.value, after_reading=True)
            return
        in_turn = (a for a in reversed(earlier) if a.turn.key == turn.key and a.can_tell(own))
        # Another member of the run may have read it, and passed the value on.
        source = next(in_turn, earlier[-1] if earlier else own)
        if source.writes_seen is not None:
            self._check_overwrite(turn, what, write.value, source)
        self._add(turn, what, write.value, after_reading=source.writes_seen is not None)

    def _check_overwrite(self, turn: TurnInfo, what: Shared, value: Any, read: _Access) -> None:
        writes, seen = self._world.ledger.writes.get(what, []), read.writes_seen
        for write in writes[seen:]:
            other = write.origin.turn
            if seen and write.value == writes[seen - 1].value:
                continue  # it changed nothing
            if other.run.id == turn.run.id and (read.turn is not turn):
                continue  # only within one turn and drive is it known that the value was held
            whose = "a write" if other.run.id == turn.run.id else "another run's write"
            message = (
                f'{read.turn.actor} read "{what.name}" and {origin_of(turn, 0)} later set it, '
                f"over {whose} that came between. Use ctx.update_state"
            )
            if other.run.id == turn.run.id:
                self._world.violations.append(Violation("lost_update", message))
            else:
                self._world.ledger.overwrites.append(
                    (what, value, Violation("lost_update", message))
                )
            return

    def wrote_block(self, turn: TurnInfo, write: op.WriteBlock) -> None:
        what = _block(write.grant, write.place)
        if write.action == "append":
            call = ToolCall(appends_to(what.name), {"text": write.text})
            self._world.ledger.add(Act(call, (), origin_of(turn, len(self._world.faults.fired))))
        elif not write.old:
            self._add(turn, what, write.text, after_reading=True)

    def _add(self, turn: TurnInfo, what: Shared, value: Any, *, after_reading: bool) -> None:
        write = Write(value, after_reading, origin_of(turn, len(self._world.faults.fired)))
        self._world.ledger.writes.setdefault(what, []).append(write)


def appends_to(label: str) -> str:
    """The name under which the ledger keeps the lines that are added to a block."""
    return f"memory[{label!r}].append"


def _block(grant: Any, place: str) -> Shared:
    return Shared(grant.label, f"memory {grant.holder}", place if grant.per_conversation else "")
