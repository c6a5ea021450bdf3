"""Lets a graph's plain functions wait for the bridge: in threads, or in simulation greenlets."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import greenlet

from covey._adopt.bridge import Bridge
from covey._clock import is_virtual
from covey._threads import in_thread

T = TypeVar("T")


class _Pausable(greenlet.greenlet):  # type: ignore[misc]
    """Runs on the loop's thread, and hands each coroutine that it waits for to its parent."""


async def run_blocking(
    _executor: object, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Stands for LangChain's `run_in_executor`.

    The loop's own executor has few threads. Nodes that wait in them for a model would leave none
    for that model's client, and would keep the process from exiting.
    """
    work = functools.partial(function, *args, **kwargs)
    if not is_virtual():
        return await in_thread(work, getattr(function, "__name__", "a node"))
    pausable = _Pausable(work)
    pausable.gr_context = contextvars.copy_context()
    handed = pausable.switch()
    while not pausable.dead:
        try:
            step = functools.partial(pausable.switch, await handed)
        except BaseException as error:
            step = functools.partial(pausable.throw, error)
        pausable.parent = greenlet.getcurrent()
        handed = step()
    result: T = handed
    return result


def wait_for(bridge: Bridge, call: Coroutine[Any, Any, T]) -> T:
    """From a plain function: the result of a call over the bridge."""
    current = greenlet.getcurrent()
    if isinstance(current, _Pausable):
        result: T = current.parent.switch(call)
        return result
    if asyncio._get_running_loop() is bridge.loop:
        call.close()
        bridge.refuse(
            "it called invoke() on the event loop, where nothing can wait. In an async function, "
            "use `await ....ainvoke()`; elsewhere, make that code a node of its own"
        )
    with contextlib.closing(call):  # it never begins, if the loop is shutting down
        return asyncio.run_coroutine_threadsafe(bridge.until_over(call), bridge.loop).result()
