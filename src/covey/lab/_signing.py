"""Signs actions and messages with a SipHash-2-4 tag under the sender's own key.

To stop replays, the step is signed too, and only the current step is accepted. Ed25519 is optional,
because a public-key signature takes about a hundred times as long as the step that it protects.
"""

from hashlib import sha256
from typing import Any

import numpy as np

from covey.lab._compiled import compiled, helper
from covey.lab._terms import SIGNATURE_INVALID, SIGNATURE_REPLAYED, Array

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


class KeyedTags:
    """Signs and verifies with SipHash. Row i of `signed` belongs to `agents[i]`."""

    def __init__(self, keys: Array) -> None:
        self._keys = keys

    def sign(self, signed: Array, agents: Array, now: int) -> None:
        _sign(signed, agents, self._keys, now)

    def verify(self, signed: Array, agents: Array, now: int, reasons: Array) -> None:
        _verify(signed, agents, self._keys, now, reasons)


class Ed25519:
    """Signs and verifies with Ed25519. Signatures are kept in a list, and a row holds the index."""

    def __init__(self, keys: Array) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._private = [
            Ed25519PrivateKey.from_private_bytes(sha256(key.tobytes()).digest()) for key in keys
        ]
        self._public = [key.public_key() for key in self._private]
        self._signatures = [b""]

    def sign(self, signed: Array, agents: Array, now: int) -> None:
        for row, agent in zip(signed, agents, strict=True):
            row[SIGNED_AT], row[TAG] = now, len(self._signatures)
            self._signatures.append(self._private[agent].sign(row[:TAG].tobytes()))

    def verify(self, signed: Array, agents: Array, now: int, reasons: Array) -> None:
        from cryptography.exceptions import InvalidSignature

        for place, (row, agent) in enumerate(zip(signed, agents, strict=True)):
            signature = self._signatures[row[TAG] % len(self._signatures)]
            try:
                self._public[agent].verify(signature, row[:TAG].tobytes())
            except InvalidSignature:
                reasons[place] = SIGNATURE_INVALID
            else:
                if row[SIGNED_AT] != now:
                    reasons[place] = SIGNATURE_REPLAYED


@compiled
def _sign(signed: Array, agents: Array, keys: Array, now: int) -> None:
    for place in range(len(signed)):
        row = signed[place]
        row[SIGNED_AT] = now
        row[TAG] = tag_of(keys[agents[place]], (row[ACTION], row[TARGET], now))


@compiled
def _verify(signed: Array, agents: Array, keys: Array, now: int, reasons: Array) -> None:
    for place in range(len(signed)):
        row = signed[place]
        if row[TAG] != tag_of(keys[agents[place]], (row[ACTION], row[TARGET], row[SIGNED_AT])):
            reasons[place] = SIGNATURE_INVALID
        elif row[SIGNED_AT] != now:
            reasons[place] = SIGNATURE_REPLAYED
