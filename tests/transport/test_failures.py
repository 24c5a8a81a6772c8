"""Rounds that fail: who finds out, what they are told, and what is left behind."""

import contextlib
import os
import pickle
import signal
import socket
import threading

import numpy as np
import pytest

import tcpreduce
from conformance.testing import RankFailure, run_ranks
from tcpreduce import (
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
    assert_same_bits,
    dribble,
    floats,
    frame,
    read_exactly,
    read_to_end,
    reset,
    sample,
    wait_until,
    word,
)

both_lengths = pytest.mark.parametrize("count", [3, STREAMED])


def expect_failure(transport, count, error, message):
    """Start a round that must fail and leave its array unchanged."""

    def run():
        data = sample(count)
        with pytest.raises(error, match=message):
            transport.allreduce_sum(data)
        assert_same_bits(data, sample(count))

    return Background(run)


@pytest.mark.parametrize("count", [0, 3, STREAMED])
@pytest.mark.parametrize("their_count", [2, 4, 0x40000003, 0xFFFFFFFF])
def test_a_mismatch_is_reported_at_the_header(facing, count, their_count):
    transport, peer = facing()
    peer.sendall(word(their_count))
    message = f"length mismatch: expected {count}, got {their_count} from rank {1 - transport.rank}"
    expect_failure(transport, count, LengthMismatchError, message).result()


@both_lengths
def test_a_mismatch_fails_every_rank_and_every_later_round(lab, count):
    world = lab.world(3)
    for failing in [
        expect_failure(world[0], count, LengthMismatchError, "from rank 2"),
        expect_failure(world[1], count, PeerClosedError, "rank 0"),
        expect_failure(world[2], count - 1, PeerClosedError, "rank 0"),
    ]:
        failing.result()
    with pytest.raises(TransportError, match="earlier error: allreduce length mismatch") as later:
        world[0].allreduce_sum(sample(count))
    assert isinstance(later.value.__cause__, LengthMismatchError)
    for worker in world[1:]:
        expect_failure(worker, count, TransportError, "earlier error").result()


@both_lengths
@pytest.mark.parametrize("cut", [0, 2, 4, -1])
def test_a_stream_that_ends_early_leaves_the_array_unchanged(facing, count, cut):
    transport, peer = facing()
    failing = expect_failure(transport, count, PeerClosedError, f"rank {1 - transport.rank}")
    Background(read_to_end, peer)
    peer.sendall(frame(sample(count, 1))[:cut])
    peer.shutdown(socket.SHUT_WR)
    failing.result()


@both_lengths
def test_a_failed_round_gives_no_worker_a_complete_frame(lab, count):
    coordinator, innocent, culprit = lab.scripted_workers(3)
    stream = frame(sample(count))
    failing = expect_failure(coordinator, count, PeerClosedError, "rank 2")
    Background(innocent.sendall, stream)
    received = Background(read_to_end, innocent)
    culprit.sendall(stream[:-1])
    culprit.shutdown(socket.SHUT_WR)
    failing.result()
    assert len(received.result()) < len(stream)


@pytest.mark.parametrize("count", [0, 3, STREAMED])
def test_a_wrong_count_is_noticed_while_a_lower_rank_is_silent(lab, count):
    coordinator, silent, culprit = lab.scripted_workers(3)
    culprit.sendall(word(7))
    expect_failure(coordinator, count, LengthMismatchError, "got 7 from rank 2").result()
    assert read_to_end(silent) == b""


@both_lengths
@pytest.mark.parametrize("cut", [0, 2, 9, 16])
def test_a_death_is_noticed_while_a_lower_rank_is_silent(lab, count, cut):
    coordinator, _silent, culprit = lab.scripted_workers(3)
    culprit.sendall(frame(sample(count))[:cut])
    culprit.close()
    expect_failure(coordinator, count, PeerClosedError, "rank 2").result()


@both_lengths
def test_a_reset_is_noticed_while_a_lower_rank_is_silent(lab, count):
    coordinator, _silent, culprit = lab.scripted_workers(3)
    reset(culprit)
    expect_failure(coordinator, count, PeerClosedError, "lost the connection to rank 2").result()


def test_a_reset_is_told_from_a_close_in_a_round_that_does_not_spin(lab):
    coordinator, worker = lab.scripted_workers(2)
    coordinator._reducer._spinner = None
    reset(worker)
    expect_failure(coordinator, 3, PeerClosedError, "lost the connection to rank 1.*reset").result()


def test_a_death_behind_a_full_socket_buffer_is_noticed(lab):
    coordinator, _silent, culprit = lab.scripted_workers(3)
    culprit.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        culprit.sendall(frame(sample(BEYOND_SOCKET_BUFFERS)))
    culprit.close()
    expect_failure(coordinator, BEYOND_SOCKET_BUFFERS, PeerClosedError, "rank 2").result()


@pytest.mark.parametrize("count", [3, BEYOND_SOCKET_BUFFERS])
def test_a_killed_worker_is_noticed_while_a_lower_rank_is_stalled(lab, count):
    def die_in_a_round(_, address):
        worker = TcpTransport.worker(address, 2)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        worker.allreduce_sum(np.ones(count, np.float32))

    joining = lab.start_coordinator(3)
    stalled = lab.caller(word(1) + word(count))
    victim = Background(run_ranks, die_in_a_round, 1, lab.address)
    expect_failure(joining.result(), count, PeerClosedError, "rank 2").result()
    with pytest.raises(RankFailure, match="killed by SIGKILL"):
        victim.result()
    assert len(read_to_end(stalled)) <= 4


@both_lengths
def test_a_stalled_rank_is_named_and_the_others_are_released(lab, count):
    joining = lab.start_coordinator(3, timeout=0.2)
    lab.caller(word(1))
    innocent = lab.worker(2)
    released = expect_failure(innocent, count, PeerClosedError, "rank 0")
    message = "after 0.2 s waiting for rank 1"
    expect_failure(joining.result(), count, TransportTimeoutError, message).result()
    released.result()


@pytest.mark.parametrize("call", ["recv", "allreduce_sum"])
def test_a_trickle_does_not_extend_the_deadline(facing, call):
    transport, peer = facing(timeout=0.15)
    Background(dribble, peer, frame(sample(1000)), pause=0.01)
    with pytest.raises(TransportTimeoutError):
        getattr(transport, call)(0 if call == "recv" else sample(1000))


def test_a_send_to_a_peer_that_never_reads_times_out(facing):
    transport, _ = facing(timeout=0.1)
    with pytest.raises(TransportTimeoutError, match=f"rank {1 - transport.rank}"):
        transport.send(0, np.zeros(2 * BEYOND_SOCKET_BUFFERS, np.float32))


def test_a_worker_that_never_reads_its_result_fails_the_round(lab):
    coordinator, worker = lab.scripted_workers(2, timeout=0.5)
    Background(worker.sendall, frame(sample(BEYOND_SOCKET_BUFFERS, 1)))
    expect_failure(coordinator, BEYOND_SOCKET_BUFFERS, TransportTimeoutError, "rank 1").result()


def test_a_long_wait_is_logged(lab, caplog, monkeypatch):
    monkeypatch.setattr(deadline, "REPORT_INTERVAL", 0.01)
    joining = lab.start_coordinator(2)
    wait_until(lambda: "still waiting for rank 1 to join" in caplog.text)
    worker = lab.caller(word(1))
    call = Background(joining.result().allreduce_sum, floats(1))
    wait_until(lambda: "still waiting for rank 1 after" in caplog.text)
    worker.sendall(frame([2]))
    call.result()
    assert read_exactly(worker, 8) == frame([3])


def test_workers_that_are_only_late_are_not_taken_for_dead(lab, caplog, monkeypatch):
    coordinator, *workers = lab.scripted_workers(3)
    monkeypatch.setattr(deadline, "REPORT_INTERVAL", 0.01)
    call = Background(coordinator.allreduce_sum, floats(1))
    # The coordinator logs this warning only after it has inspected the other workers.
    wait_until(lambda: "still waiting for rank 1 after" in caplog.text)
    for worker in workers:
        worker.sendall(frame([2]))
    call.result()
    assert [read_exactly(worker, 8) for worker in workers] == [frame([5])] * 2


@pytest.mark.parametrize("name", [name for name in tcpreduce.__all__ if name.endswith("Error")])
def test_errors_pickle(name):
    kind = getattr(tcpreduce, name)
    copy = pickle.loads(pickle.dumps(kind("rank 3")))
    assert (type(copy), str(copy)) == (kind, "rank 3")
    assert isinstance(copy, TransportError)
    assert isinstance(copy, TimeoutError) == (kind is TransportTimeoutError)
