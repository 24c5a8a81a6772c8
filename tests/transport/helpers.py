"""Raw-socket peers, background calls and sample values. Nothing here uses the transport's code."""

import concurrent.futures
import contextlib
import socket
import struct
import threading
import time

import numpy as np

PATIENCE = 30  # This many seconds turn a hang into a failure. No passing test waits so long.
STREAMED = 2**19 + 3  # This length makes several chunks, with a short last one.
BEYOND_SOCKET_BUFFERS = 2**22


def word(number):
    return struct.pack("<I", number)


def frame(values):
    return word(len(values)) + np.asarray(values, "<f4").tobytes()


def floats(*values):
    return np.array(values, np.float32)


def from_bits(*patterns):
    return np.array(patterns, np.uint32).view(np.float32)


def sample(count, seed=0):
    """Return random values whose scale depends on the seed, so a wrong order of addition shows."""
    return np.random.default_rng(seed).standard_normal(count, np.float32) * 10 ** (seed % 4)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    assert np.array_equal(actual.view(np.uint32), expected.view(np.uint32))


class Background:
    """Runs a call on a daemon thread."""

    def __init__(self, function, *args, **kwargs):
        self._future = concurrent.futures.Future()
        self.thread = threading.Thread(target=self._run, args=(function, args, kwargs), daemon=True)
        self.thread.start()

    def _run(self, function, args, kwargs):
        try:
            self._future.set_result(function(*args, **kwargs))
        except BaseException as error:
            self._future.set_exception(error)

    def result(self, patience=PATIENCE):
        self.thread.join(patience)
        assert self._future.done(), "the call hangs"
        return self._future.result()


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.002)
    return outcome


def allreduce_together(transports, arrays):
    calls = [
        Background(transport.allreduce_sum, array)
        for transport, array in zip(transports, arrays, strict=True)
    ]
    for call in calls:
        call.result()


def connect(address):
    """Connect a raw socket as soon as someone listens."""
    host, _, port = address.rpartition(":")

    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((host.strip("[]"), int(port)), PATIENCE)

    sock = wait_until(attempt)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def call(address, first_bytes=b""):
    """Connect a raw socket, write `first_bytes`, and return the socket."""
    sock = connect(address)
    try:
        sock.sendall(first_bytes)
    except OSError:
        sock.close()
        raise
    return sock


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        piece = sock.recv(size - len(data))
        assert piece, f"the stream ended after {len(data)} of {size} bytes"
        data += piece
    return bytes(data)


def read_to_end(sock):
    """Return all that arrives until the other side closes or resets the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := sock.recv(2**20):
            data += piece
    return bytes(data)


def write_and_half_close(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def expect_frame(sock, values):
    expected = frame(values)
    # Compare outside the assert, since pytest is too slow to show a difference this long.
    matches = read_exactly(sock, len(expected)) == expected
    assert matches, "the frame differs from the one expected"


def reset(sock):
    """Close with a reset, and not with an orderly end of the stream."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def dribble(sock, data, pause=0.001):
    """Write a byte at a time, until done or cut off."""
    with contextlib.suppress(OSError):
        for byte in data:
            sock.sendall(bytes([byte]))
            time.sleep(pause)
