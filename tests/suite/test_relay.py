"""The relay passes on exactly what it is given, unless it is told otherwise."""

import socket
import struct
from contextlib import ExitStack, suppress

import pytest

from conformance.network.relay import BUFFER_BYTES, Relay
from conformance.network.timers import Timers
from conformance.system.loop import Loop
from conformance.system.pool import Pool

PATIENCE = 60


class RelayBench:
    """A client and a server, with the relay between them."""

    def __init__(self, stack):
        self.loop, self.timers = Loop(PATIENCE, Pool()), Timers()
        stack.callback(self.loop.close)
        self.loop.alarms.append(self.timers.run_due)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            onward = socket.create_connection(listener.getsockname())
            self.relay = Relay(self.loop, self.timers, onward)
            stack.callback(self.relay.reset)
            self.server = stack.enter_context(listener.accept()[0])
        self.client = stack.enter_context(socket.create_connection(("127.0.0.1", self.relay.port)))
        self.client.setblocking(False)
        self.server.setblocking(False)

    def read(self, end, size=None):
        """Read `size` bytes, or to the end. Return them, then how the stream ended if it did."""
        data, endings = bytearray(), []

        def is_done():
            try:
                piece = end.recv(2**20)
                data.extend(piece)
                if not piece:
                    endings.append("close")
            except BlockingIOError:
                pass
            except ConnectionResetError:
                endings.append("reset")
            return endings or len(data) == size

        assert self.loop.poll(PATIENCE, is_done)
        return bytes(data), *endings


@pytest.fixture
def bench():
    with ExitStack() as stack:
        yield RelayBench(stack)


def test_a_half_close_leaves_the_other_direction_open(bench):
    bench.client.sendall(b"question")
    bench.client.shutdown(socket.SHUT_WR)
    assert bench.read(bench.server) == (b"question", "close")
    bench.server.sendall(b"answer")
    bench.server.close()
    assert bench.read(bench.client) == (b"answer", "close")
    assert (bench.relay.is_open, bench.relay.was_broken) == (False, False)


def test_a_reset_is_passed_on_as_a_reset(bench):
    bench.client.sendall(b"last words")
    assert bench.read(bench.server, 10) == (b"last words",)
    bench.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    bench.client.close()
    assert bench.read(bench.server) == (b"", "reset")


def test_a_reset_at_a_byte_reaches_both_ends(bench):
    bench.relay.down.at(0, bench.relay.reset)
    bench.server.sendall(b"lost")
    assert [bench.read(bench.client), bench.read(bench.server)] == [(b"", "reset")] * 2


def test_a_cut_ends_the_stream_at_its_byte(bench):
    bench.relay.up.at(3, lambda: bench.relay.cut(bench.relay.up))
    bench.client.sendall(b"abcdef")
    assert bench.read(bench.server) == (b"abc", "close")
    assert bench.read(bench.client) == (b"", "reset")


def test_paced_bytes_go_out_piece_by_piece(bench):
    bench.loop.alarms.clear()
    bench.relay.up.pace(2, 1e-9, times=2)
    bench.client.sendall(b"abcdefg")
    for piece in (b"ab", b"cd", b"efg"):
        assert bench.read(bench.server, len(piece)) == (piece,)
        bench.loop.pause(0.002)
        bench.timers.run_due()


def test_a_hold_stops_one_direction_until_it_is_lifted(bench):
    bench.loop.alarms.clear()
    bench.relay.up.hold(0)
    bench.client.sendall(b"up")
    bench.server.sendall(b"down")
    assert bench.read(bench.client, 4) == (b"down",)
    assert bench.relay.up.delivered == 0
    bench.timers.run_due()
    assert bench.read(bench.server, 2) == (b"up",)


def test_a_reader_that_waits_holds_up_the_writer_and_loses_nothing(bench):
    flow, block = bench.relay.up, bytes(range(256)) * 4096
    written, seen, held = bytearray(), bytearray(), []

    def record(piece):
        seen.extend(piece)
        held.append(len(seen) - flow.delivered)

    flow.inspect = record
    for _ in range(200):
        with suppress(BlockingIOError):
            written += block[: bench.client.send(block)]
        bench.loop.pause(0)
    assert max(held) == BUFFER_BYTES
    bench.client.close()
    assert bench.read(bench.server) == (written, "close")
