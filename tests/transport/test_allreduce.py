"""Rounds that succeed."""

import functools
import socket
import tracemalloc

import numpy as np
import pytest

from tcpreduce.buffers import CHUNK
from tests.transport.helpers import (
    BEYOND_SOCKET_BUFFERS,
    STREAMED,
    Background,
    allreduce_together,
    assert_same_bits,
    dribble,
    expect_frame,
    floats,
    frame,
    from_bits,
    read_exactly,
    sample,
    write_and_half_close,
)

both_lengths = pytest.mark.parametrize("count", [3, STREAMED])


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_every_rank_gets_the_sum_in_rank_order(lab, size):
    world = lab.world(size)
    for count in [0, 1, 1000, STREAMED, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 1000, 1000, 0]:
        arrays = [sample(count, seed=rank) for rank in range(size)]
        expected = functools.reduce(np.add, arrays).copy()
        allreduce_together(world, arrays)
        for array in arrays:
            assert_same_bits(array, expected)


def test_order_of_arrival_does_not_change_the_sum(lab):
    coordinator, first, second = lab.scripted_workers(3)
    second.sendall(frame([-1e8]))
    call = Background(coordinator.allreduce_sum, floats(1e8))
    dribble(first, frame([1]))
    call.result()
    expect_frame(second, [0])


@both_lengths
@pytest.mark.filterwarnings("error")
def test_special_values_follow_ieee_754_in_silence(lab, count):
    ours = np.resize(from_bits(0x00000001, 0x80000000, 0x7F7FFFFF, 0x7F800000), (count, 4))
    theirs = ours.copy()
    theirs[:, 3] = -np.inf
    allreduce_together(lab.pair(), [ours, theirs])
    assert_same_bits(theirs[:, :3], np.resize(from_bits(2, 0x80000000, 0x7F800000), (count, 3)))
    assert np.isnan(theirs[:, 3]).all()


def test_a_round_leaves_the_next_frame_in_the_stream(facing):
    transport, peer = facing()
    peer.sendall(frame([1, 2]) + frame([3]))
    data = floats(0, 0)
    transport.allreduce_sum(data)
    assert data.tolist() == [1, 2]
    assert transport.recv(0).tolist() == [3]


@both_lengths
def test_a_frame_may_be_cut_anywhere(facing, count):
    transport, peer = facing()
    stream = frame(sample(count))
    data = np.zeros(count, np.float32)
    call = Background(transport.allreduce_sum, data)
    reading = Background(read_exactly, peer, len(stream))
    dribble(peer, stream[:7])
    peer.sendall(stream[7:-7])
    dribble(peer, stream[-7:])
    call.result()
    reading.result()
    assert_same_bits(data, sample(count))


def test_workers_may_write_a_whole_long_frame_before_they_read(lab):
    coordinator, *workers = lab.scripted_workers(3)
    arrays = [sample(BEYOND_SOCKET_BUFFERS, seed) for seed in range(3)]
    expected = arrays[0] + arrays[1] + arrays[2]
    call = Background(coordinator.allreduce_sum, arrays[0])
    for writing in [Background(workers[i].sendall, frame(arrays[i + 1])) for i in range(2)]:
        writing.result()
    for worker in reversed(workers):
        expect_frame(worker, expected)
    call.result()
    assert_same_bits(arrays[0], expected)


def test_a_coordinator_may_read_a_whole_long_frame_before_it_writes(lab):
    worker, coordinator = lab.scripted_coordinator()
    data, total = sample(BEYOND_SOCKET_BUFFERS, 1), sample(BEYOND_SOCKET_BUFFERS, 2)
    call = Background(worker.allreduce_sum, data)
    expect_frame(coordinator, data)
    coordinator.sendall(frame(total))
    call.result()
    assert_same_bits(data, total)


@both_lengths
def test_a_half_closed_worker_gets_its_result_after_a_straggler(lab, count):
    coordinator, straggler, early = lab.scripted_workers(3)
    ones = np.ones(count, np.float32)
    call = Background(coordinator.allreduce_sum, ones.copy())
    Background(write_and_half_close, early, frame(ones))
    early.recv(1, socket.MSG_PEEK)  # The coordinator is probing whether this worker is alive.
    Background(straggler.sendall, frame(ones))
    expect_frame(early, ones * 3)
    expect_frame(straggler, ones * 3)
    call.result()


@both_lengths
@pytest.mark.parametrize("place", ["apart", "same", "shifted", "strided"])
def test_out_takes_the_sum(lab, count, place):
    def reduce(transport):
        memory = np.zeros(3 * count, np.float32)
        data = memory[:count]
        data[:] = sample(count, transport.rank)
        out = {
            "apart": memory[-count:],
            "same": data,
            "shifted": memory[1 : count + 1],
            "strided": memory[count::2],
        }[place]
        # `broadcast_to` gives a read-only view.
        transport.allreduce_sum(np.broadcast_to(data, count), out=out)
        assert_same_bits(out, sample(count, 0) + sample(count, 1))
        if place in ("apart", "strided"):
            assert_same_bits(data, sample(count, transport.rank))

    for call in [Background(reduce, transport) for transport in lab.pair()]:
        call.result()


def test_out_in_a_world_of_one_is_a_copy(lab):
    out = floats(0, 0)
    lab.world(1)[0].allreduce_sum(floats(1, 2), out=out)
    assert out.tolist() == [1, 2]


@pytest.mark.parametrize(("size", "in_place"), [(2, True), (9, True), (9, False)])
def test_the_coordinator_needs_at_most_one_more_buffer(lab, size, in_place):
    data = np.ones(BEYOND_SOCKET_BUFFERS, np.float32)
    stream, sink = frame(data), bytearray(2**16)

    def play(worker):
        worker.sendall(stream)
        while worker.recv_into(sink):
            pass

    tracemalloc.start()
    try:
        coordinator, *workers = lab.scripted_workers(size)
        plays = [Background(play, worker) for worker in workers]
        coordinator.allreduce_sum(data, out=None if in_place else data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    coordinator.close()
    for playing in plays:
        playing.result()
    assert (data == size).all()
    spare_buffer = data.nbytes if in_place else 0
    assert peak < spare_buffer + 3 * 2**20
