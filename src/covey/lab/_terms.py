"""The lab's vocabulary: its codes, and the records that its arrays hold.

The engine calls the items of every domain specimens or tubes, and what an agent carries a rack.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ACTIONS = ("NOOP", "TICK", "QUEUE_RUN", "MOVE", "OPEN_DOOR", "START_RUN")
NOOP, TICK, QUEUE_RUN, MOVE, OPEN_DOOR, START_RUN = range(6)
# Stands for an action that cites a token which its agent does not hold. The engine refuses it.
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
FAR = 30_000  # the distance to what cannot be reached
NEVER = 1 << 40


def record(fields: str) -> np.dtype[Any]:
    """Every field is one type, so that each compiled helper is compiled once."""
    return np.dtype([(name, "<i8") for name in fields.split()], align=True)


def filled(shape: int | tuple[int, ...], value: int = NONE) -> Array:
    return np.full(shape, value, np.int64)


# What an agent knows of itself. `action`, `target` and `reason` are about its last step.
AGENT = record("cell roles token load load_stage load_priority load_due action target reason")
# What never changes about a tray. `stage` is its station's, or where an outbox's tubes go next.
# `sorts_hazards` and `releases` are true of its station.
TRAY = record(
    "kind stage zone role action needs_token batch fixed_s least_s most_s tube_steps_x10 "
    "sorts_hazards releases"
)
# What changes: how many tubes wait, the most pressing of them, and when the station is free.
FACT = record("count priority due free_at stamp")
SPECIMEN = record("arrival priority due biohazard critical failures effort entry next released")
# The meaning of `subject` and the three values depends on the topic.
MESSAGE = record("sender receiver topic subject first second third sent tag arrives")
