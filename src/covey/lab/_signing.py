"""Signatures on actions and messages: a SipHash-2-4 tag under the sender's own key.

A public-key signature would cost a hundred times the step that it protects. Here the verifier is
the simulator, which may hold every key, and a forger without the key fails just the same.
"""

from typing import Any

import numpy as np

from covey.lab._compiled import compiled, helper
from covey.lab._terms import NOOP, OK, SIGNATURE_INVALID, SIGNATURE_REPLAYED, Array

# The columns of a signed action.
ACTION, TARGET, SIGNED_AT, TAG = range(4)


@helper
def _turn(word: Any, bits: int) -> Any:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))


@helper
def tag_of(key: Array, words: Any) -> Any:
    """SipHash-2-4 of a tuple of 64-bit words."""
    v0, v1 = key[0] ^ np.uint64(0x736F6D6570736575), key[1] ^ np.uint64(0x646F72616E646F6D)
    v2, v3 = key[0] ^ np.uint64(0x6C7967656E657261), key[1] ^ np.uint64(0x7465646279746573)
    size = len(words)
    for block in range(size + 2):
        last = block > size
        word = np.uint64(words[block] if block < size else 0 if last else (8 * size) << 56)
        v3 ^= word
        if last:
            v2 ^= np.uint64(0xFF)
        for _ in range(4 if last else 2):
            v0, v2 = v0 + v1, v2 + v3
            v1, v3 = _turn(v1, 13) ^ v0, _turn(v3, 16) ^ v2
            v0, v2 = _turn(v0, 32) + v3, v2 + v1
            v1, v3 = _turn(v1, 17) ^ v2, _turn(v3, 21) ^ v0
            v2 = _turn(v2, 32)
        v0 ^= word
    return np.int64(v0 ^ v1 ^ v2 ^ v3)


@compiled
def sign_actions(signed: Array, keys: Array, now: int) -> None:
    for agent in range(len(signed)):
        row = signed[agent]
        row[SIGNED_AT] = now
        row[TAG] = tag_of(keys[agent], (row[ACTION], row[TARGET], now))


@compiled
def verify_actions(signed: Array, keys: Array, now: int, reasons: Array) -> None:
    for agent in range(len(signed)):
        row = signed[agent]
        if row[ACTION] == NOOP:
            reasons[agent] = OK
        elif row[TAG] != tag_of(keys[agent], (row[ACTION], row[TARGET], row[SIGNED_AT])):
            reasons[agent] = SIGNATURE_INVALID
        elif row[SIGNED_AT] != now:
            reasons[agent] = SIGNATURE_REPLAYED
