"""The one way to spread work over processes: a local pool, or a Dask cluster."""

import contextlib
import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from covey._errors import CoveyError, UsageError, missing_extra, require_number

Item = TypeVar("Item")
Output = TypeVar("Output")

_DASK_SCHEMES = ("tcp://", "tls://", "ws://", "wss://", "inproc://")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def spread(
    work: Callable[[Item], Output],
    items: Iterable[Item],
    *,
    jobs: int = 1,
    scheduler: str | None = None,
) -> Generator[Output]:
    """Yield `work(item)` for each item, in the items' order however the work was spread.

    `work` is sent with every item and may be a closure. A task costs about 10 ms on Dask, so
    make each item a batch. Only a few are in flight at once, so memory stays flat.
    """
    require_number("jobs", jobs, least=1, whole=True)
    if jobs == 1 and scheduler is None:
        yield from map(work, items)
        return
    import cloudpickle

    try:
        packed = cloudpickle.dumps(work)
    except Exception as error:
        raise UsageError(
            f"The work cannot be sent to another process: {error}. Run it with one job."
        ) from error
    with _cluster(scheduler) if scheduler else _pool(jobs) as (executor, workers):
        waiting = iter(items)
        running: deque[Future[bytes]] = deque()
        try:
            while True:
                for item in itertools.islice(waiting, 4 * workers - len(running)):
                    running.append(executor.submit(_run_packed, packed, cloudpickle.dumps(item)))
                if not running:
                    return
                yield cloudpickle.loads(running.popleft().result())
        except BrokenProcessPool as error:
            raise CoveyError(
                "A worker process died. If this is a script, start the work under "
                '`if __name__ == "__main__":`; otherwise run it with one job to see why.'
            ) from error
        finally:
            for future in running:
                future.cancel()


def _run_packed(work: bytes, item: bytes) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(cloudpickle.loads(work)(cloudpickle.loads(item))))


@contextlib.contextmanager
def _pool(jobs: int) -> Iterator[tuple[Executor, int]]:
    # Forking would copy the parent's threads' locks and its open SQLite connections.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, mp_context=context, initializer=_die_with_parent)
    try:
        yield pool, jobs
    finally:
        pool.shutdown(cancel_futures=True)


def _die_with_parent() -> None:
    """Without this, the workers of a killed command would wait for tasks for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[tuple[Executor, int]]:
    try:
        import distributed
    except ImportError:
        raise missing_extra("dask", "A Dask scheduler") from None
    connect: Any = distributed.Client
    if "://" in address and not address.startswith(_DASK_SCHEMES):
        raise UsageError(f'A Dask scheduler\'s address is like tcp://host:8786, not "{address}".')
    try:
        client = connect(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError:
            raise UsageError(f"The Dask scheduler at {address} has no workers.") from None
        yield client.get_executor(pure=False), sum(client.nthreads().values())
