"""`broadcast` and `barrier`."""

import socket

import numpy as np
import pytest

from tcpreduce import (
    FrameTooLargeError,
    LengthMismatchError,
    PeerClosedError,
    TcpTransport,
    TransportError,
    TransportTimeoutError,
    deadline,
)
from tests.transport.helpers import (
    BEYOND_SOCKET_BUFFERS,
    STREAMED,
    Background,
    allreduce_together,
    assert_same_bits,
    expect_frame,
    floats,
    frame,
    from_bits,
    read_exactly,
    read_to_end,
    sample,
    wait_until,
    word,
)

EMPTY = frame([])
both_calls = pytest.mark.parametrize(
    "call",
    [TcpTransport.barrier, lambda transport: transport.broadcast(floats(1))],
    ids=["barrier", "broadcast"],
)


def broadcast_together(world, arrays):
    for call in [
        Background(transport.broadcast, array)
        for transport, array in zip(world, arrays, strict=True)
    ]:
        call.result()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("count", [0, 3, BEYOND_SOCKET_BUFFERS])
def test_every_rank_gets_the_values_of_rank_0(lab, size, count):
    world = lab.world(size)
    arrays = [sample(count, rank) for rank in range(size)]
    broadcast_together(world, arrays)
    for array in arrays:
        assert_same_bits(array, sample(count, 0))
    ones = [floats(1) for _ in world]
    allreduce_together(world, ones)
    assert ones == [size] * size


def test_bits_that_a_sum_with_zeros_would_change_are_kept(lab):
    # The values are -0, two NaNs and a subnormal.
    bits = from_bits(0x8000_0000, 0x7F80_0001, 0xFFC1_2345, 1)
    arrays = [bits.copy(), np.ones(4, np.float32)]
    broadcast_together(lab.pair(), arrays)
    assert_same_bits(arrays[1], bits)


def test_strides_may_differ_between_ranks(lab):
    whole = np.zeros((3, 4), np.float32)
    broadcast_together(lab.pair(), [sample(6).reshape(2, 3).T, whole[:, ::2]])
    assert_same_bits(whole[:, ::2], sample(6).reshape(2, 3).T)
    assert not whole[:, 1::2].any()


def test_the_bytes_of_a_broadcast_and_a_barrier(facing):
    transport, peer = facing()
    from_coordinator, from_worker = frame([7, 8]) + EMPTY + EMPTY, EMPTY * 3
    peer.sendall(from_coordinator if transport.rank else from_worker)
    with transport:
        data = floats(0, 0) if transport.rank else floats(7, 8)
        transport.broadcast(data)
        transport.barrier()
    assert data.tolist() == [7, 8]
    assert read_to_end(peer) == (from_worker if transport.rank else from_coordinator)


@pytest.mark.parametrize("cut", [0, 2, 9, -5, -4, -1])
def test_a_broadcast_that_is_cut_short_leaves_the_array_unchanged(lab, cut):
    worker, coordinator = lab.scripted_coordinator()
    data = sample(STREAMED)
    call = Background(worker.broadcast, data)
    coordinator.sendall((frame(sample(STREAMED, 1)) + EMPTY)[:cut])
    coordinator.shutdown(socket.SHUT_WR)
    with pytest.raises(PeerClosedError, match="rank 0"):
        call.result()
    assert_same_bits(data, sample(STREAMED))


@pytest.mark.parametrize(("count", "odd"), [(3, 2), (3, 4), (0, 1), (BEYOND_SOCKET_BUFFERS, 0)])
def test_one_rank_with_another_length_fails_all_and_changes_nothing(lab, count, odd):
    counts = [count, count, odd]
    arrays = [sample(length, rank) for rank, length in enumerate(counts)]
    calls = [Background(transport.broadcast, arrays[transport.rank]) for transport in lab.world(3)]
    with pytest.raises(LengthMismatchError, match=f"expected {odd}, got {count} from rank 0"):
        calls[2].result()
    for call, blamed in zip(calls, ["rank 2", "rank 0"], strict=False):
        with pytest.raises(PeerClosedError, match=blamed):
            call.result()
    for rank, length in enumerate(counts):
        assert_same_bits(arrays[rank], sample(length, rank))


@pytest.mark.parametrize("broadcaster", [0, 1])
def test_a_broadcast_is_never_taken_for_a_sum(lab, broadcaster):
    world, arrays = lab.pair(), [floats(1, 2), floats(3, 4)]
    calls = [
        Background(
            transport.broadcast if transport.rank == broadcaster else transport.allreduce_sum,
            arrays[transport.rank],
        )
        for transport in world
    ]
    with pytest.raises(LengthMismatchError, match="broadcast and check_layout start with 0"):
        calls[0].result()
    with pytest.raises(PeerClosedError):
        calls[1].result()
    assert [array.tolist() for array in arrays] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (np.ones(1), TypeError),
        ([1.0], TypeError),
        (np.frombuffer(bytes(4), np.float32), ValueError),
        (floats(1, 2), FrameTooLargeError),
    ],
)
def test_a_bad_array_is_refused_and_the_transport_stays_usable(lab, data, error):
    world = lab.pair(max_elements=1)
    for transport in world:
        with pytest.raises(error):
            transport.broadcast(data)
    arrays = [floats(5), floats(0)]
    broadcast_together(world, arrays)
    assert arrays[1] == 5


def test_a_barrier_lets_nobody_through_until_the_last_rank_comes(lab, caplog, monkeypatch):
    coordinator, late, early = lab.scripted_workers(3)
    monkeypatch.setattr(deadline, "REPORT_INTERVAL", 0.01)
    early.sendall(EMPTY)
    early.shutdown(socket.SHUT_WR)  # A half-close makes the coordinator probe this worker.
    call = Background(coordinator.barrier)
    wait_until(lambda: "still waiting for rank 1" in caplog.text)
    assert len(early.recv(4, socket.MSG_PEEK)) == 3
    late.sendall(EMPTY)
    call.result()
    coordinator.close()
    assert read_to_end(early) == read_to_end(late) == EMPTY


@both_calls
def test_a_silent_peer_is_named_at_the_deadline(facing, call):
    transport, _ = facing(timeout=0.05)
    with pytest.raises(TransportTimeoutError, match=f"rank {1 - transport.rank}"):
        call(transport)
    with pytest.raises(TransportError, match="earlier error"):
        call(transport)


@both_calls
@pytest.mark.parametrize("final_report", [b"", EMPTY])
def test_a_death_is_noticed_while_a_lower_rank_is_silent(lab, call, final_report):
    coordinator, _silent, culprit = lab.scripted_workers(3)
    culprit.sendall(final_report)
    culprit.close()
    with pytest.raises(PeerClosedError, match="rank 2"):
        Background(call, coordinator).result()


def test_a_worker_that_does_not_read_holds_up_no_other(lab):
    coordinator, *workers = lab.scripted_workers(3)
    values = sample(BEYOND_SOCKET_BUFFERS)
    call = Background(coordinator.broadcast, values)
    for worker in workers:
        worker.sendall(EMPTY * 2)
    for worker in reversed(workers):
        expect_frame(worker, values)
    call.result()
    assert [read_exactly(worker, 4) for worker in workers] == [word(0)] * 2
