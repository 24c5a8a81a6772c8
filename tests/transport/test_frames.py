"""`send` and `recv`, against raw sockets."""

import socket
import tracemalloc

import numpy as np
import pytest

from tcpreduce import FrameTooLargeError, PeerClosedError, PeerIndexError, TransportError
from tests.transport.helpers import (
    BEYOND_SOCKET_BUFFERS,
    STREAMED,
    Background,
    assert_same_bits,
    dribble,
    expect_frame,
    floats,
    frame,
    from_bits,
    read_to_end,
    sample,
    word,
    write_and_half_close,
)


def test_frames_are_the_only_bytes_written(facing):
    transport, peer = facing()
    transport.send(0, [1, 2.5, -3])
    transport.send(0, [])
    transport.close()
    assert read_to_end(peer) == bytes.fromhex("03000000 0000803f 00002040 000040c0 00000000")


def test_every_bit_survives(lab):
    coordinator, worker = lab.pair()
    values = from_bits(0x80000000, 0x00000001, 0x7FC01234, 0x7F800001, 0xFFA00000, 0xFF800000)
    worker.send(0, values[::-1])
    assert_same_bits(coordinator.recv(0), values[::-1])


def test_a_frame_may_arrive_a_byte_at_a_time(facing):
    transport, peer = facing()
    Background(dribble, peer, frame([1, 2.5, -3]))
    assert transport.recv(0).tolist() == [1, 2.5, -3]


def test_a_write_may_end_one_frame_and_hold_the_next(facing):
    transport, peer = facing()
    stream = frame([1, 2]) + frame([]) + frame([3])
    peer.sendall(stream[:6])
    first = Background(transport.recv, 0)
    peer.sendall(stream[6:])
    received = [first.result(), transport.recv(0), transport.recv(0)]
    assert [array.tolist() for array in received] == [[1, 2], [], [3]]


def test_a_long_frame_comes_back_as_an_array_of_its_own(facing):
    transport, peer = facing()
    Background(peer.sendall, frame(sample(STREAMED, 1)) + frame(sample(STREAMED, 2)))
    first, second = transport.recv(0), transport.recv(0)
    assert_same_bits(first, sample(STREAMED, 1))
    assert_same_bits(second, sample(STREAMED, 2))
    assert first.flags.writeable


def test_the_array_may_be_reused_once_a_long_send_returns(facing):
    transport, peer = facing()
    values = sample(BEYOND_SOCKET_BUFFERS)

    def send_twice(buffer):
        transport.send(0, buffer)
        buffer *= 2
        transport.send(0, buffer)
        buffer[:] = 0

    sending = Background(send_twice, values.copy())
    expect_frame(peer, values)
    expect_frame(peer, values * 2)
    sending.result()


def test_close_delivers_what_was_sent_even_with_a_frame_unread(facing):
    transport, peer = facing()
    peer.sendall(frame([1]) + frame([2]))
    transport.recv(0)
    values = sample(BEYOND_SOCKET_BUFFERS)

    def send_and_close():
        transport.send(0, values)
        transport.close()

    leaving = Background(send_and_close)
    expected, received = frame(values), bytearray()
    # Read slowly while the sender runs, so that its buffer is still full when it closes.
    while leaving.thread.is_alive():
        received += peer.recv(2**16)
        leaving.thread.join(0.001)
    assert len(received + read_to_end(peer)) == len(expected)


@pytest.mark.parametrize("cut", [0, 2, 4, 7])
def test_a_stream_that_ends_early_is_an_error(facing, cut):
    transport, peer = facing()
    peer.sendall(frame([1, 2])[:cut])
    peer.shutdown(socket.SHUT_WR)
    where = f" {cut} bytes into a frame" if cut else "$"
    with pytest.raises(PeerClosedError, match=f"rank {1 - transport.rank} closed .*ion{where}"):
        transport.recv(0)


@pytest.mark.parametrize("index", [1, -1, 2**64])
def test_a_bad_peer_index_leaves_the_transport_usable(facing, index):
    transport, peer = facing()
    message = rf"peer index {index} out of range \(have 1 peers\)"
    with pytest.raises(PeerIndexError, match=message):
        transport.send(index, [1])
    with pytest.raises(PeerIndexError, match=message):
        transport.recv(index)
    transport.send(0, [2])
    expect_frame(peer, [2])


@pytest.mark.parametrize("count", [2**28 + 1, 0x40000001, 0x80000000, 0xFFFFFFFF])
def test_a_count_over_the_limit_is_refused_at_the_header(facing, count):
    transport, peer = facing()
    peer.sendall(word(count) + bytes(4))
    with pytest.raises(FrameTooLargeError, match=f"rank . has {count} elements.* {2**28}"):
        transport.recv(0)
    with pytest.raises(TransportError, match="earlier error"):
        transport.recv(0)


def test_the_limit_is_inclusive_and_a_refused_array_does_no_harm(lab):
    coordinator, worker = lab.pair(max_elements=2)
    with pytest.raises(FrameTooLargeError, match="3 elements"):
        worker.send(0, [1, 2, 3])
    with pytest.raises(FrameTooLargeError, match="3 elements"):
        worker.allreduce_sum(floats(1, 2, 3))
    worker.send(0, [1, 2])
    assert coordinator.recv(0).tolist() == [1, 2]


def test_an_oversized_array_is_refused_before_it_is_copied(lab):
    with pytest.raises(FrameTooLargeError):
        lab.pair()[0].send(0, np.broadcast_to(np.float32(1), 2**50))


def test_memory_follows_the_bytes_that_arrive(facing):
    transport, peer = facing()
    stream = word(2**28) + bytes(2**21)
    Background(write_and_half_close, peer, stream)
    tracemalloc.start()
    try:
        with pytest.raises(PeerClosedError):
            transport.recv(0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(stream) < peak < 4 * len(stream)
