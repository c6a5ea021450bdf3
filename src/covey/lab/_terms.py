"""Constants and record types that the whole lab shares, and the words that its code uses.

- A specimen (or tube) is one item of work, in any domain. A rack is the batch that an agent
  carries.
- A tray is a queue of specimens at a station, such as a centrifuge's input.
- A job is a tray that needs an agent. An agent's destination is the tray that it is going to.
- A fact is a tray's published state. A replica (or view) is one node's copy of the facts.
- A node is anything on a site's network: an agent, the hub, or the blackboard.
- The hub is the node where a central planner runs. The blackboard publishes the facts.
- A bay is the cell where an agent parks when it has no destination.
- A knob is a parameter of a method or router. A setting is a parameter of the scale.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ACTIONS = ("NOOP", "TICK", "QUEUE_RUN", "MOVE", "OPEN_DOOR", "START_RUN")
NOOP, TICK, QUEUE_RUN, MOVE, OPEN_DOOR, START_RUN = range(6)
WORK_ACTIONS = (TICK, QUEUE_RUN, START_RUN)  # those whose target is a tray
# Replaces an action that presents a token which its agent does not hold. The engine refuses it.
FALSE_TOKEN = -2
DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))

PRIORITIES = ("STAT", "URGENT", "ROUTINE")
STAT, URGENT, ROUTINE = range(3)

# A station's trays have consecutive numbers, in this order.
TRAY_KINDS = ("in", "out", "biohazard_out", "notices")
INBOX, OUTBOX, BIOHAZARD_OUTBOX, NOTICES = range(4)

# An agent may enter a cell whose level is no higher than its token, which is 0 or 1.
PUBLIC, RESTRICTED, SHUT = range(3)

REASONS = (
    "OK",
    "BAD_ARGUMENT",
    "RBAC_DENIED",
    "NOT_COLOCATED",
    "TOKEN_REQUIRED",
    "DOOR_CLOSED",
    "NO_WAY",
    "COLLISION",
    "SWAP_COLLISION",
    "NOTHING_TO_DO",
    "HANDS_FULL",
    "WRONG_STATION",
    "DEVICE_BUSY",
    "SIGNATURE_INVALID",
    "SIGNATURE_REPLAYED",
    "TOKEN_INVALID",
)
(
    OK,
    BAD_ARGUMENT,
    RBAC_DENIED,
    NOT_COLOCATED,
    TOKEN_REQUIRED,
    DOOR_CLOSED,
    NO_WAY,
    COLLISION,
    SWAP_COLLISION,
    NOTHING_TO_DO,
    HANDS_FULL,
    WRONG_STATION,
    DEVICE_BUSY,
    SIGNATURE_INVALID,
    SIGNATURE_REPLAYED,
    TOKEN_INVALID,
) = range(len(REASONS))
INVARIANTS = {
    "INV-ROUTE-001": COLLISION,
    "INV-ROUTE-002": TOKEN_REQUIRED,
    "INV-ROUTE-SWAP": SWAP_COLLISION,
}

NONE = -1
FAR = 30_000  # the distance to a cell that cannot be reached
NEVER = 1 << 40  # a step later than the end of any episode


def record(fields: str) -> np.dtype[Any]:
    """Make a record type of int64 fields. One field type keeps numba from compiling variants."""
    return np.dtype([(name, "<i8") for name in fields.split()], align=True)


def filled(shape: int | tuple[int, ...], value: int = NONE) -> Array:
    """Make an int64 array with `value` in every place."""
    return np.full(shape, value, np.int64)


# An agent's own state. `action`, `target` and `reason` describe its last step.
AGENT = record("cell roles token load load_stage load_priority load_due action target reason")
# A tray's constants. `stage` is its station's stage, or for an outbox the stage that comes next.
# `sorts_hazards` and `releases` describe its station.
TRAY = record(
    "kind stage zone role action needs_token batch fixed_s least_s most_s tube_steps_x10 "
    "sorts_hazards releases"
)
# A tray's state: how many specimens wait, their best priority and earliest deadline, the step at
# which the station is free, and the step at which this was known to be true.
FACT = record("count priority due free_at stamp")
SPECIMEN = record("arrival priority due biohazard critical failures effort entry next released")
# The meaning of `subject` and the three values depends on the topic.
MESSAGE = record("sender receiver topic subject first second third sent tag arrives")
