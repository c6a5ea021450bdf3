"""Starting a coroutine at once, so that one which never waits costs no task and no trip round
the loop. Python 3.12's eager tasks do the same, but 3.11 has none, and they make a task each time.
"""

import asyncio
import contextvars
from asyncio import _enter_task, _leave_task
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")

_NOTHING: Any = object()


class _Carrier(Coroutine[Any, Any, Any]):
    """What a spare task runs: the rest of a coroutine, if it is handed one before it starts."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.body: Coroutine[Any, Any, Any] | None = None
        self.context: contextvars.Context
        self.waiting_for = _NOTHING
        self.used = False
        self.task = loop.create_task(self)

    def take_over(
        self, body: Coroutine[Any, Any, Any], context: contextvars.Context, future: Any
    ) -> None:
        """`body` has been run in `context` up to its wait for `future`."""
        if future is not None:  # as a task would, so that others can await it meanwhile
            future._asyncio_future_blocking = False
        self.body, self.context, self.waiting_for = body, context, future

    def send(self, value: Any) -> Any:
        self.used = True
        if self.body is None:
            raise StopIteration
        if self.waiting_for is _NOTHING:
            return self.context.run(self.body.send, value)
        future, self.waiting_for = self.waiting_for, _NOTHING
        if future is not None:
            future._asyncio_future_blocking = True
        return future

    def throw(self, error: Any, *_: Any) -> Any:
        self.used = True
        if self.body is None:
            raise error
        future, self.waiting_for = self.waiting_for, _NOTHING
        if asyncio.isfuture(future):  # cancelled before the task knew what it waits for
            future.cancel()
        return self.context.run(self.body.throw, error)

    def close(self) -> None:
        if self.body is not None:
            self.body.close()

    def __await__(self) -> Generator[Any, None, None]:
        raise TypeError("Only its own task may drive this.")


class Starter:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._spares: list[_Carrier] = []

    def start(self, body: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
        """Run `body` up to its first wait. Gives the task that carries on, unless it is done.

        From its first line it has its own context, and sees that task as the current one.
        """
        loop, spares = self._loop, self._spares
        while spares and spares[-1].used:
            spares.pop()
        carrier = spares.pop() if spares else _Carrier(loop)
        context, task = contextvars.copy_context(), carrier.task
        caller: Any = asyncio.current_task(loop)
        _leave_task(loop, caller)
        _enter_task(loop, task)
        try:
            future = context.run(body.send, None)
        except StopIteration:
            if not task.cancelling():
                spares.append(carrier)
            return None
        finally:
            _leave_task(loop, task)
            _enter_task(loop, caller)
        carrier.take_over(body, context, future)
        return task


def task_if_it_waits(
    loop: asyncio.AbstractEventLoop, body: Coroutine[Any, Any, T]
) -> asyncio.Future[T]:
    """Run `body` up to its first wait. Gives the task that carries on, or else a done future.

    Until then the caller's task is the current one, so `body` must not use `asyncio.timeout`. What
    it raises until then is raised here.
    """
    context = contextvars.copy_context()
    try:
        future = context.run(body.send, None)
    except StopIteration as stop:
        done = loop.create_future()
        done.set_result(stop.value)
        return done
    carrier = _Carrier(loop)
    carrier.take_over(body, context, future)
    return carrier.task
