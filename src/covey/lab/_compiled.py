"""Decorators that compile the hot loops with numba, and helpers that those loops can call."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from covey.lab._terms import Array

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile a function that Python calls.

    It may not allocate arrays. That switches off reference counting, which halves the cost of a
    call.

    numba's cache only notices changes to the function's own file. After you edit a `helper` or a
    constant that another file uses, delete the package's `__pycache__` folders.
    """
    return cast(Function, numba.njit(cache=True, no_cfunc_wrapper=True, _nrt=False)(function))


def helper(function: Function) -> Function:
    """Mark a function that compiled functions call. Like them, it may not allocate arrays."""
    return cast(Function, register_jitable(_nrt=False)(function))


def stream(seed: int, *names: object) -> Array:
    """Make a random generator's state for `draw`. Other names give an independent one."""
    return np.random.SeedSequence([seed, zlib.crc32(repr(names).encode())]).generate_state(
        1, np.uint64
    )


@helper
def draw(rng: Array, below: int) -> int:
    """Return a random integer in `range(below)`, by SplitMix64."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    mixed = (rng[0] ^ (rng[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    number: Any = np.int64(((mixed >> np.uint64(32)) * np.uint64(below)) >> np.uint64(32))
    return number  # type: ignore[no-any-return]


@compiled
def fingerprint(words: Array, before: int) -> int:
    """Hash an array of integers to 63 bits. It detects changes, but is not cryptographic."""
    digest = np.uint64(before)
    for word in words.flat:
        digest = (digest ^ np.uint64(word)) * np.uint64(0x9E3779B97F4A7C15)
        digest ^= digest >> np.uint64(29)
    return int(np.int64(digest >> np.uint64(1)))


@compiled
def count_between(array: Array, least: int, most: int) -> int:
    """Count the values from `least` to `most`. On small arrays this is faster than NumPy."""
    count = 0
    for value in array.flat:
        count += least <= value <= most
    return count


@helper
def chance(rng: Array, probability: float) -> bool:
    return draw(rng, 1 << 30) < probability * (1 << 30)


@helper
def fill(array: Array, value: int) -> None:
    """Set every element. `array[:] = value` takes numba far longer to compile."""
    for index in range(len(array)):
        array[index] = value
