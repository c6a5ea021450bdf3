"""How the hot loops are compiled, and the random numbers that they draw."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from covey.lab._terms import Array

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """A loop that Python calls. It cannot allocate, which halves the cost of passing it arrays.

    numba's cache notices a change to the function's own file only. After editing a `helper` or a
    constant that another file uses, delete the package's `__pycache__` folders.
    """
    return cast(Function, numba.njit(cache=True, no_cfunc_wrapper=True, _nrt=False)(function))


def helper(function: Function) -> Function:
    """A function that compiled loops call. It cannot allocate, so it counts no references."""
    return cast(Function, register_jitable(_nrt=False)(function))


def stream(seed: int, *names: object) -> Array:
    """The state of a generator for `draw`, independent of those with other names."""
    return np.random.SeedSequence([seed, zlib.crc32(repr(names).encode())]).generate_state(
        1, np.uint64
    )


@helper
def draw(rng: Array, below: int) -> int:
    """A whole number from 0 up to `below`, by SplitMix64."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    mixed = (rng[0] ^ (rng[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    number: Any = np.int64(((mixed >> np.uint64(32)) * np.uint64(below)) >> np.uint64(32))
    return number  # type: ignore[no-any-return]


@compiled
def fingerprint(words: Array, before: int) -> int:
    """A 63-bit digest of an array of words. It tells states apart, and is no defence."""
    digest = np.uint64(before)
    for word in words.flat:
        digest = (digest ^ np.uint64(word)) * np.uint64(0x9E3779B97F4A7C15)
        digest ^= digest >> np.uint64(29)
    return int(np.int64(digest >> np.uint64(1)))


@compiled
def count_between(array: Array, least: int, most: int) -> int:
    """On arrays this small, NumPy would spend several times as long on getting started."""
    count = 0
    for value in array.flat:
        count += least <= value <= most
    return count


@helper
def chance(rng: Array, probability: float) -> bool:
    return draw(rng, 1 << 30) < probability * (1 << 30)


@helper
def fill(array: Array, value: int) -> None:
    """Slice assignment takes far longer to compile."""
    for index in range(len(array)):
        array[index] = value
