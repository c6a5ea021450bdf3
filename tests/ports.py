"""Ports for servers on loopback. The benchmarks use it too, so it imports nothing heavy."""

import contextlib
import os
import socket


def free_port():
    """A port that stays free until a server that is slow to start takes it.

    It is below those that the system gives out by itself. Its UDP twin is held until this process
    ends, which tells other test processes that it is spoken for.
    """
    for port in range(20_000 + os.getpid() % 10_000, 32_768):
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as claim:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            claim.detach()
            return port
    raise AssertionError("no port is free")
