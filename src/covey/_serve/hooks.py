"""Calling a function that the user gave the server."""

import inspect
from collections.abc import Callable
from typing import Any

from covey._runtime import is_async
from covey._threads import in_thread


async def call_hook(hook: Callable[[Any], Any], argument: object) -> Any:
    """One that is not async gets a thread, since a blocked loop would look like a dead server."""
    name = getattr(hook, "__qualname__", type(hook).__name__)
    given = hook(argument) if is_async(hook) else await in_thread(lambda: hook(argument), name)
    return await given if inspect.isawaitable(given) else given
