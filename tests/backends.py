"""The back ends that one suite of pattern tests runs on: SQLite, PostgreSQL and Temporal."""

import asyncio
import itertools
import os
import shutil
import subprocess
import time

import pytest
from ports import free_port
from postgres_server import PostgresServer, find_programs
from support import wait_until

import covey
from covey._runtime import temporal_address as temporal_address_of
from covey.testing import VirtualClock

_queues = itertools.count()


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    program = shutil.which("temporal")
    if program is None:
        pytest.skip("needs the `temporal` command on the PATH: see CONTRIBUTING.md")
    port = free_port()
    settings = [
        "frontend.enableServerVersionCheck=false",
        # By default, a timer lasts a second at least, and so does a workflow that continues as new.
        'history.timerProcessorMaxTimeShift="5ms"',
        'history.workflowIdReuseMinimalInterval="0s"',
    ]
    command = [
        program,
        "server",
        "start-dev",
        "--headless",
        "--ip",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += [word for setting in settings for word in ("--dynamic-config-value", setting)]
    environment = {**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    log = (tmp_path_factory.mktemp("temporal") / "log").open("w")
    with log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:

        def is_up():
            check = [program, "operator", "namespace", "describe", "-n", "default"]
            time.sleep(0.2)
            return not subprocess.run(
                [*check, "--address", f"127.0.0.1:{port}"], capture_output=True
            ).returncode

        try:
            wait_until(is_up)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def _own_postgres():
    if find_programs() is None:
        pytest.skip("needs PostgreSQL's `initdb` on the PATH: see CONTRIBUTING.md")
    server = PostgresServer("fsync=off")
    yield server
    server.close()


postgres = pytest.fixture(scope="session", name="postgres")(_own_postgres)
# For a test that stops the server.
own_postgres = pytest.fixture(name="own_postgres")(_own_postgres)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """An empty store of each kind that processes can share."""
    if request.param == "sqlite":
        return tmp_path / "state.db"
    return request.getfixturevalue("postgres").empty_store()


class Embedded:
    """`second` is the unit in which tests count waits."""

    second = 1
    elapsed = None

    def __init__(self, store):
        self.place = {"store": store}

    def group(self, pattern, members, **options):
        return covey.Group("g", pattern, members, **self.place, **options)

    def run(self, group, call):
        clock = VirtualClock()
        try:
            return clock.run(call)
        finally:
            self.elapsed = clock.elapsed

    def answer(self, pattern, members, message="go", **options):
        group = self.group(pattern, members, **options)
        return self.run(group, group.run(message))

    def took(self, seconds):
        return self.elapsed == seconds


class OnTemporal(Embedded):
    second = 0.1

    def __init__(self, address):
        self.place = {"temporal": f"{address}/default/test-{os.getpid()}-{next(_queues)}"}

    def run(self, group, call):
        from covey._temporal.worker import working

        async def with_a_worker():
            async with working(temporal_address_of(group), [group]):
                started = time.monotonic()
                try:
                    return await call
                finally:
                    self.elapsed = time.monotonic() - started

        return asyncio.run(with_a_worker())

    def took(self, seconds):
        """Real time can only promise that it was no quicker."""
        return self.elapsed >= seconds * self.second


@pytest.fixture(params=["embedded", "postgres", "temporal"])
def on(request, tmp_path):
    if request.param == "embedded":
        return Embedded(tmp_path / "state.db")
    if request.param == "postgres":
        return Embedded(request.getfixturevalue("postgres").empty_store())
    return OnTemporal(request.getfixturevalue("temporal_address"))
