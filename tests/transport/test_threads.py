"""Several threads that use one transport."""

import numpy as np
import pytest

from tcpreduce import TransportError
from tests.transport.helpers import (
    BEYOND_SOCKET_BUFFERS,
    STREAMED,
    Background,
    assert_same_bits,
    expect_frame,
    floats,
    frame,
    read_to_end,
    sample,
    wait_until,
)


def start_blocked(transport, call, *args):
    """Start a call, and return once it is under way."""
    before = len(transport._lifecycle._running)
    started = Background(call, *args)
    wait_until(lambda: len(transport._lifecycle._running) > before)
    return started


def test_a_pending_recv_does_not_block_a_send(facing):
    transport, peer = facing()
    receiving = start_blocked(transport, transport.recv, 0)
    transport.send(0, [1])
    expect_frame(peer, [1])
    peer.sendall(frame([2]))
    assert receiving.result().tolist() == [2]


def test_frames_of_different_threads_never_interleave(lab):
    coordinator, worker = lab.pair()
    sent = {STREAMED + seed: sample(STREAMED + seed, seed) for seed in range(6)}
    for values in sent.values():
        Background(worker.send, 0, values)
    received = [call.result() for call in [Background(coordinator.recv, 0) for _ in sent]]
    assert sorted(map(len, received)) == list(sent)
    for values in received:
        assert_same_bits(values, sent[len(values)])


def test_nothing_may_overlap_an_allreduce(facing):
    transport, peer = facing()
    data = floats(0)
    reducing = Background(transport.allreduce_sum, data)
    wait_until(lambda: transport._reducer._outbox.values.size)
    for intruder in (lambda: transport.allreduce_sum(floats(7)), lambda: transport.send(0, [7])):
        with pytest.raises(TransportError, match="another thread"):
            intruder()
    peer.sendall(frame([2]))
    reducing.result()
    assert data == 2


def test_an_allreduce_may_not_overlap_a_recv(facing):
    transport, _ = facing()
    start_blocked(transport, transport.recv, 0)
    with pytest.raises(TransportError, match="another thread"):
        transport.allreduce_sum(floats(1))


@pytest.mark.parametrize("call", ["send", "recv", "short allreduce", "long allreduce"])
def test_close_wakes_a_blocked_call(facing, call):
    transport, _ = facing(timeout=None)
    long = np.zeros(2 * BEYOND_SOCKET_BUFFERS, np.float32)
    arguments = {
        "send": (transport.send, 0, long),
        "recv": (transport.recv, 0),
        "short allreduce": (transport.allreduce_sum, floats(1)),
        "long allreduce": (transport.allreduce_sum, long),
    }[call]
    blocked = start_blocked(transport, *arguments)
    transport.close()
    with pytest.raises(TransportError, match=r"^the transport is closed$"):
        blocked.result()
    assert transport._peers[0].sock.fileno() == -1


def test_one_failure_wakes_every_thread_with_its_cause(lab):
    coordinator, healthy, dying = lab.scripted_workers(3, timeout=None)
    waiting = [start_blocked(coordinator, coordinator.recv, 0) for _ in range(2)]
    dying.close()
    for call in [Background(coordinator.recv, 1), *waiting]:
        with pytest.raises(TransportError, match="rank 2 closed the connection"):
            call.result()
    assert read_to_end(healthy) == b""


def test_leaving_a_with_block_closes_for_good(lab):
    coordinator, _ = lab.pair()
    with coordinator:
        pass
    with pytest.raises(TransportError, match="the transport is closed"):
        coordinator.send(0, [1])
