"""Ranks that may disagree on which gradient is which."""

import numpy as np
import pytest

from tcpreduce import TcpAllReduceAggregator, TransportError, TransportTimeoutError
from tests.transport.helpers import Background, allreduce_together, floats, read_to_end, word


class Tensor:
    """Hashed by identity, as a framework's tensors are."""

    def __init__(self, value):
        self.array = floats(value)

    def __array__(self, *_, **__):
        return self.array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __lt__(self, other):
        return self.array[0] < other.array[0]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def start_checks(world, models):
    return [Background(TcpAllReduceAggregator(t).check_layout, models[t.rank]) for t in world]


@pytest.mark.parametrize("method", ["sum", "average", "check_layout"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (set, "got a set"),
        (frozenset, "got a set"),
        (lambda tensors: iter(set(tensors)), "got a set"),
        (lambda tensors: {it: it.array for it in tensors}, "a tensor as a key"),
        (lambda _: {object(): zeros(1), object(): zeros(1)}, "must sort the same way"),
        (lambda _: {"a": zeros(1), 1: zeros(1)}, "must sort the same way"),
        (lambda _: {frozenset("a"): zeros(1), frozenset("b"): zeros(1)}, "have no order"),
        (lambda _: {float("nan"): zeros(1), 1.0: zeros(1)}, "have no order"),
    ],
)
def test_gradients_with_no_shared_order_are_refused(lab, method, make, message):
    world = lab.pair()
    with pytest.raises(TypeError, match=message):
        getattr(TcpAllReduceAggregator(world[0]), method)(make([Tensor(1), Tensor(2)]))
    allreduce_together(world, arrays := [floats(1), floats(2)])
    assert arrays == [3, 3]


@pytest.mark.parametrize(
    "make", [list, tuple, iter, lambda it: dict.fromkeys(it).keys(), lambda it: dict(enumerate(it))]
)
def test_ordered_containers_are_summed(lab, make):
    models = [[Tensor(1), Tensor(100)], [Tensor(1), Tensor(100)]]
    calls = [Background(TcpAllReduceAggregator(t).sum, make(models[t.rank])) for t in lab.pair()]
    for call, model in zip(calls, models, strict=True):
        call.result()
        assert [it.array[0] for it in model] == [2, 200]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, []),
        ({"a": zeros(2, 3), "größe\n\0": zeros()}, {"größe\n\0": zeros(), "a": zeros(3, 2).T}),
        ({(0, "w"): zeros(1)}, {(np.int64(0), np.str_("w")): zeros(1)}),
        ([floats(1)], [np.frombuffer(bytes(4), np.float32)]),
        2 * [{f"layer.{number}.weight": zeros(1) for number in range(20_000)}],
    ],
)
def test_the_same_layout_passes_and_the_world_goes_on(lab, ours, theirs):
    world = lab.world(3, max_elements=1)
    assert [call.result() for call in start_checks(world, [ours, ours, theirs])] == [None] * 3
    allreduce_together(world, arrays := [floats(1) for _ in world])
    assert arrays == [3, 3, 3]


def test_a_world_of_one_agrees_with_itself(lab):
    assert TcpAllReduceAggregator(*lab.world(1)).check_layout([zeros(2)]) is None


@pytest.mark.parametrize("odd_rank", [1, 2])
@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        (
            {"x.bias": zeros(1)},
            {"y.bias": zeros(1)},
            "only rank 0 has 'x.bias' of shape (1,); only rank # has 'y.bias' of shape (1,)",
        ),
        (
            [zeros(2, 3)],
            [zeros(3, 2)],
            "only rank 0 has 0 of shape (2, 3); only rank # has 0 of shape (3, 2)",
        ),
        ([zeros(1)], [zeros(1), zeros(0)], "only rank # has 1 of shape (0,)"),
        (
            {1: zeros()},
            {"1": zeros()},
            "only rank 0 has 1 of shape (); only rank # has '1' of shape ()",
        ),
        (
            dict.fromkeys("abcde", zeros()),
            {},
            "only rank 0 has 'a' of shape (), 'b' of shape (), 'c' of shape () and 2 more",
        ),
    ],
)
def test_a_difference_is_the_same_error_on_every_rank(lab, odd_rank, ours, theirs, difference):
    world = lab.world(3)
    message = f"ranks 0 and # disagree on their gradients: {difference}".replace("#", str(odd_rank))
    for call in start_checks(world, [theirs if rank == odd_rank else ours for rank in range(3)]):
        with pytest.raises(TransportError) as caught:
            call.result()
        assert str(caught.value) == message
    for transport in world:
        with pytest.raises(TransportError, match="earlier error: ranks 0 and"):
            transport.allreduce_sum(floats(1))


@pytest.mark.parametrize("checker", [0, 1])
@pytest.mark.parametrize(
    ("other", "arguments"),
    [("allreduce_sum", [zeros(2)]), ("broadcast", [zeros(3)]), ("barrier", [])],
)
def test_a_rank_that_skips_the_check_makes_it_fail(lab, checker, other, arguments):
    world = lab.pair()
    skipping = Background(getattr(world[1 - checker], other), *arguments)
    with pytest.raises(TransportError):
        Background(TcpAllReduceAggregator(world[checker]).check_layout, [zeros(2)]).result()
    skipping.thread.join()
    assert not any(array.any() for array in arguments)


def test_a_silent_peer_is_named_at_the_deadline(facing):
    transport, _ = facing(timeout=0.05)
    with pytest.raises(TransportTimeoutError, match=f"rank {1 - transport.rank}"):
        TcpAllReduceAggregator(transport).check_layout([zeros(1)])


def test_the_bytes_of_a_check(facing):
    transport, peer = facing()
    from_coordinator = word(7) + b"layout\n'bias' of shape (2,)\0" + word(0)
    from_worker = word(0) * 2
    peer.sendall(from_coordinator if transport.rank else from_worker)
    with transport:
        TcpAllReduceAggregator(transport).check_layout({"bias": zeros(2)})
    assert read_to_end(peer) == (from_worker if transport.rank else from_coordinator)
