"""Fixtures that build worlds of real transports and raw sockets."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap

import pytest

from tcpreduce import TcpTransport, loopback_pair
from tests.transport.helpers import PATIENCE, Background, call, read_exactly, word


class Lab:
    """Builds worlds on one reserved port, and closes everything after the test."""

    def __init__(self, stack):
        self.keep = stack.enter_context
        self._stack = stack
        # A socket that is bound but not listening keeps the port from other tests, and still lets
        # the coordinator bind it. Only Linux allows both at once.
        placeholder = self.keep(socket.socket())
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        self.port = placeholder.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        if sys.platform != "linux":
            placeholder.close()

    def start_coordinator(self, world_size, address=None, **options):
        address = address or self.address
        return Background(
            lambda: self.keep(TcpTransport.coordinator(address, world_size, **options))
        )

    def worker(self, rank, world_size=None, address=None, **options):
        return self.keep(TcpTransport.worker(address or self.address, rank, world_size, **options))

    def caller(self, first_bytes=b""):
        """Connect a raw socket to the lab's port, and write `first_bytes`."""
        return self.keep(call(self.address, first_bytes))

    def pair(self, **options):
        return [self.keep(transport) for transport in loopback_pair(**options)]

    def world(self, size, **options):
        """Return a real transport for every rank. The workers join in reverse order of rank."""
        joining = self.start_coordinator(size, **options)
        workers = [self.worker(rank, size, **options) for rank in range(size - 1, 0, -1)]
        return [joining.result(), *reversed(workers)]

    def scripted_workers(self, world_size, **options):
        """Return a real coordinator, followed by a raw socket for each worker."""
        joining = self.start_coordinator(world_size, **options)
        workers = [self.caller(word(rank)) for rank in range(1, world_size)]
        return joining.result(), *workers

    def scripted_coordinator(self, **options):
        """Return a real worker of rank 1, and the raw socket that plays its coordinator."""
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            worker = self.worker(1, **options)
            sock = self.keep(listener.accept()[0])
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        assert read_exactly(sock, 4) == b"\x01\0\0\0"
        return worker, sock

    def start(self, *command, **environment):
        process = self.keep(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"TCPREDUCE_ADDR": self.address} | environment,
            )
        )
        self._stack.callback(process.kill)
        return process

    def start_python(self, code, launcher=(), **environment):
        """Run code in a new interpreter, for another release or under a launcher.

        For any other test that needs a process, use the `ranks` marker.
        """
        prelude = "import numpy as np; from tcpreduce import *\n"
        code = prelude + textwrap.dedent(code)
        return self.start(*launcher, sys.executable, "-uc", code, **environment)

    @staticmethod
    def output_of(process):
        output, _ = process.communicate(timeout=2 * PATIENCE)
        assert process.returncode == 0
        return output.strip()


@pytest.fixture
def lab():
    with contextlib.ExitStack() as stack:
        yield Lab(stack)


@pytest.fixture
def address(lab):
    """The lab's address, for a `ranks` test, whose processes cannot receive the lab itself."""
    return lab.address


@pytest.fixture(params=["coordinator", "worker"])
def facing(request, lab):
    """A function that returns a transport and a raw socket as its only peer, in each role."""
    if request.param == "coordinator":
        return lambda **options: lab.scripted_workers(2, **options)
    return lab.scripted_coordinator


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
