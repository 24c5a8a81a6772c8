"""A rank that is blocked in a write is released when the other side fails or closes."""

import contextlib
import socket

import numpy as np
import pytest

from tcpreduce import PeerClosedError, TransportError, connection
from tcpreduce.buffers import CHUNK
from tests.transport.helpers import (
    BEYOND_SOCKET_BUFFERS,
    Background,
    allreduce_together,
    assert_same_bits,
    sample,
    wait_until,
    word,
)


def fill(sock, first_bytes):
    """Write until the other side's buffer and our own are full."""
    sock.sendall(first_bytes)
    sock.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        while True:
            sock.sendall(bytes(2**20))
    sock.settimeout(None)


def expect_release(sock):
    """Check that a blocked write fails. An unreleased write would outlast `Background`'s wait."""
    with pytest.raises(ConnectionError):
        Background(sock.sendall, bytes(4 * BEYOND_SOCKET_BUFFERS)).result()


@pytest.mark.parametrize("has_sent", [False, True])
def test_a_close_releases_the_peer(facing, has_sent):
    transport, peer = facing()
    if has_sent:
        transport.send(0, sample(2**16))  # This is more than the peer's window holds.
    fill(peer, word(2**28))
    transport.close()
    expect_release(peer)


@pytest.mark.parametrize("call", ["recv", "allreduce_sum"])
def test_one_workers_death_releases_another(lab, call):
    coordinator, dying, writer = lab.scripted_workers(3)
    fill(writer, word(BEYOND_SOCKET_BUFFERS))
    dying.close()
    with pytest.raises(PeerClosedError, match="rank 1"):
        getattr(coordinator, call)(0 if call == "recv" else sample(BEYOND_SOCKET_BUFFERS))
    expect_release(writer)


def test_a_failed_join_releases_a_worker(lab):
    joining = lab.start_coordinator(3)
    writer = lab.caller(word(1))
    fill(writer, word(2**28))
    lab.caller(word(1))
    with pytest.raises(TransportError, match="duplicate"):
        joining.result()
    expect_release(writer)


@pytest.mark.parametrize("count", [CHUNK, BEYOND_SOCKET_BUFFERS])
def test_a_round_fails_when_the_coordinator_only_ends_its_stream(lab, count):
    worker, coordinator = lab.scripted_coordinator()
    worker._peers[0].sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
    data = sample(count)
    call = Background(worker.allreduce_sum, data)
    coordinator.recv(1, socket.MSG_PEEK)
    coordinator.shutdown(socket.SHUT_WR)
    with pytest.raises(PeerClosedError, match="rank 0"):
        call.result()
    assert_same_bits(data, sample(count))


def test_close_wakes_a_send_where_shutdown_does_nothing(facing, monkeypatch):
    """On macOS, `shutdown` does nothing once the peer has ended its stream."""
    transport, peer = facing(timeout=None)
    monkeypatch.setattr(socket.socket, "shutdown", lambda *_: None)
    call = Background(transport.send, 0, np.zeros(2 * BEYOND_SOCKET_BUFFERS, np.float32))
    wait_until(lambda: len(peer.recv(8, socket.MSG_PEEK)) == 8)
    transport.close()
    with pytest.raises(TransportError, match="the transport is closed"):
        call.result()


def test_no_system_call_is_given_more_than_macos_takes(lab, monkeypatch):
    assert connection.MAX_TRANSFER < 2**31
    limit = 2**15
    monkeypatch.setattr(connection, "MAX_TRANSFER", limit)

    def limited(call):
        def checked(sock, data, *flags):
            assert len(data) <= limit
            return call(sock, data, *flags)

        return checked

    for name in ("send", "recv_into"):
        monkeypatch.setattr(socket.socket, name, limited(getattr(socket.socket, name)))
    world = lab.pair()
    for count in (CHUNK, 3 * CHUNK):
        arrays = [sample(count), sample(count, 1)]
        allreduce_together(world, arrays)
        assert_same_bits(arrays[1], sample(count) + sample(count, 1))
        Background(world[0].send, 0, sample(count))
        assert_same_bits(world[1].recv(0), sample(count))
