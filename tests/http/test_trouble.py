"""The server with a store that is locked, full or gone, and with clients that will not leave."""

import contextlib
import resource
import signal
import socket
import sqlite3

import pytest
from support import wait_until


@contextlib.contextmanager
def locked(server):
    store = server.folder / ".covey" / "state.db"
    with contextlib.closing(sqlite3.connect(store, isolation_level=None, timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full(server):
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8192, -1))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (-1, -1))


@pytest.mark.parametrize("trouble", [locked, full])
def test_new_runs_are_refused_and_accepted_ones_go_on_afterwards(serve, trouble):
    if trouble is full and not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux's prlimit")
    server = serve().ready()
    server.start("hold it", run_id="accepted")
    wait_until(lambda: server.noted("hold it"))
    with trouble(server):
        server.release("hold it")
        refused = server.start("new", run_id="new")
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "STORE_ERROR")
        assert server.http.get("/runs/accepted").json()["status"] == "running"
    assert server.ended("accepted")["output"] == "done hold it"
    assert (server.noted("hold it"), server.noted("new")) == (1, 0)
    assert server.start("new", "true", run_id="new").json()["status"] == "completed"


def test_a_deleted_store_accepts_nothing(serve):
    server = serve().ready()
    server.start("first", "true", run_id="first")
    (server.folder / ".covey" / "state.db").unlink()
    for reply in (server.start("first", run_id="first"), server.http.get("/runs/first")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "STORE_ERROR")
    assert server.noted("first") == 1


def test_a_message_to_a_busy_conversation_is_queued_and_survives_a_kill(serve):
    server = serve().ready()
    server.start("hold on", run_id="first", conversation="c")
    queued = server.start("recall", run_id="second", conversation="c")
    assert (queued.status_code, queued.json()["status"]) == (202, "queued")
    server.kill()
    server.spawn().ready().release("hold on")
    assert server.ended("second")["output"] == "hold on|done hold on"


def test_it_stops_though_clients_neither_finish_asking_nor_read(serve):
    server = serve().ready()
    server.start("hold for ever", run_id="r")
    with contextlib.ExitStack() as clients:
        for sent in (
            b"POST /runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
            b"GET /runs/r/events HTTP/1.1\r\nHost: localhost\r\n\r\n",
            b"GET /runs/r?wait=true HTTP/1.1\r\nHost: localhost\r\n\r\n",
            b"GET /gro",
        ):
            address = "127.0.0.1", int(server.port)
            clients.enter_context(socket.create_connection(address)).sendall(sent)
        server.http.get("/groups")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
    assert "Traceback" not in server.printed
