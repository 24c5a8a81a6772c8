"""`check_layout`, and ranks that disagree on their gradients."""

import numpy as np
import pytest

from tcpreduce import (
    TcpAllReduceAggregator,
    TcpTransport,
    TransportError,
    TransportTimeoutError,
    loopback_pair,
)
from tests.transport.helpers import (
    Background,
    allreduce_together,
    floats,
    frame,
    read_to_end,
    word,
)

BIAS = {"bias": floats(0, 0)}
BIAS_LAYOUT = b"layout\ntcpreduce 0.3 or later, and a world of 2\n'bias' of shape (2,)"


class HashableTensor:
    """A tensor that is hashed by identity, as a framework's tensors are."""

    def __init__(self, value):
        self.array = floats(value)

    def __array__(self, *_, **__):
        return self.array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __lt__(self, other):
        return self.array[0] < other.array[0]


class TwoLineKey:
    def __repr__(self):
        return "two\nlines"


def zeros(*shape):
    return np.zeros(shape, np.float32)


def start_checks(world, models):
    return [
        Background(TcpAllReduceAggregator(transport).check_layout, models[transport.rank])
        for transport in world
    ]


@pytest.mark.parametrize("method", ["sum", "average", "check_layout"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (set, "got a set"),
        (frozenset, "got a set"),
        (lambda tensors: iter(set(tensors)), "got a set"),
        (lambda tensors: {tensor: tensor.array for tensor in tensors}, "a tensor as a key"),
        (lambda _: {object(): zeros(1), object(): zeros(1)}, "must sort the same way"),
        (lambda _: {"a": zeros(1), 1: zeros(1)}, "must sort the same way"),
        (lambda _: {frozenset("a"): zeros(1), frozenset("b"): zeros(1)}, "have no order"),
        (lambda _: {float("nan"): zeros(1), 1.0: zeros(1)}, "have no order"),
    ],
)
def test_gradients_with_no_shared_order_are_refused(lab, method, make, message):
    world = lab.pair()
    with pytest.raises(TypeError, match=message):
        getattr(TcpAllReduceAggregator(world[0]), method)(
            make([HashableTensor(1), HashableTensor(2)])
        )
    arrays = [floats(1), floats(2)]
    allreduce_together(world, arrays)
    assert arrays == [3, 3]


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        iter,
        lambda model: dict.fromkeys(model).keys(),
        lambda model: dict(enumerate(model)),
    ],
)
def test_ordered_containers_are_summed(lab, make):
    models = [[HashableTensor(1), HashableTensor(100)], [HashableTensor(1), HashableTensor(100)]]
    calls = [
        Background(TcpAllReduceAggregator(transport).sum, make(models[transport.rank]))
        for transport in lab.pair()
    ]
    for call, model in zip(calls, models, strict=True):
        call.result()
        assert [tensor.array[0] for tensor in model] == [2, 200]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({HashableTensor(1): zeros(1)}, {HashableTensor(2): zeros(1)}),
        ({TwoLineKey(): zeros(1)}, {TwoLineKey(): zeros(1)}),
        ({"a": zeros(2, 3), "größe\n\0": zeros()}, {"größe\n\0": zeros(), "a": zeros(3, 2).T}),
        ({(0, "w"): zeros(1)}, {(np.int64(0), np.str_("w")): zeros(1)}),
        ([floats(1)], [np.frombuffer(bytes(4), np.float32)]),
        2 * [{f"layer.{number}.weight": zeros(1) for number in range(20_000)}],
    ],
)
def test_the_same_layout_passes_and_the_world_goes_on(lab, ours, theirs):
    world = lab.world(3, max_elements=1)
    assert [call.result() for call in start_checks(world, [ours, ours, theirs])] == [None] * 3
    arrays = [floats(1) for _ in world]
    allreduce_together(world, arrays)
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


def test_the_values_of_dicts_that_were_filled_in_different_orders_differ(lab):
    models = [{name: zeros(1) for name in order}.values() for order in ("ab", "ba")]
    for call in start_checks(lab.pair(), models):
        with pytest.raises(TransportError, match="in another order"):
            call.result()


@pytest.mark.parametrize("told", [2, 4])
def test_a_worker_that_was_told_another_world_size_fails_every_rank(lab, told):
    joining = lab.start_coordinator(3)
    workers = [lab.worker(1, told), lab.worker(2)]
    for call in start_checks([joining.result(), *workers], [[zeros(1)]] * 3):
        with pytest.raises(TransportError, match=f"size: it is 3, but rank 1 was told {told}$"):
            call.result()


def test_a_worker_need_not_know_the_world_size(lab):
    joining, worker = lab.start_coordinator(2), lab.worker(1)
    calls = start_checks([joining.result(), worker], [[zeros(1)]] * 2)
    assert [call.result() for call in calls] == [None, None]


OTHER_CALLS = {
    "allreduce_sum": TcpTransport.allreduce_sum,
    "broadcast": TcpTransport.broadcast,
    "barrier": lambda transport, _: transport.barrier(),
    "sum": lambda transport, array: TcpAllReduceAggregator(transport).sum([array]),
    "average": lambda transport, array: TcpAllReduceAggregator(transport).average([array]),
}


@pytest.mark.parametrize("checker", [0, 1])
@pytest.mark.parametrize("other", OTHER_CALLS)
def test_no_other_call_fits_a_check(checker, other):
    # These are the lengths of the check's frames and of its gradient.
    lengths = [0, 1, 2, len(BIAS_LAYOUT) // 4]
    for length in [0] if other == "barrier" else lengths:
        world, array = loopback_pair(), np.ones(length, np.float32)
        with world[0], world[1]:
            checking = Background(TcpAllReduceAggregator(world[checker]).check_layout, BIAS)
            if checker == 1 and length == 0 and other != "broadcast":
                # An empty round has no value to get wrong, so only the next call fails.
                OTHER_CALLS[other](world[0], array)
            with pytest.raises(TransportError):
                OTHER_CALLS[other](world[1 - checker], array)
            with pytest.raises(TransportError):
                checking.result()
        assert (array == 1).all()


def start_steps(world, steps_by_rank):
    """Have each rank check the layout of its first step, and average each later step."""

    def train(transport):
        first, *steps = steps_by_rank[transport.rank]
        TcpAllReduceAggregator(transport).check_layout(first)
        for gradients in steps:
            TcpAllReduceAggregator(transport).average(gradients)

    return [Background(train, transport) for transport in world]


def filled(names, value):
    return {name: floats(value) for name in names}


@pytest.mark.parametrize(
    "plans",
    [
        ("xy x", "xy y"),  # Each rank leaves out a different gradient.
        ("x x", "x y"),
        ("x y", "x x"),
        ("x y x", "x y y"),  # Both layouts have been agreed on before.
        ("x y xy y", "x y xy x"),
    ],
)
def test_gradients_that_come_to_differ_after_a_check_are_never_mixed(lab, plans):
    steps = [[filled(names, rank) for names in plans[rank].split()] for rank in range(2)]
    for rank, call in enumerate(start_steps(lab.pair(), steps)):
        with pytest.raises(TransportError, match=r"disagree|other gradients|rank 0"):
            call.result()
        assert steps[rank][-1] == filled(steps[rank][-1], rank)


def test_gradients_may_change_on_all_ranks_at_once(lab):
    plan = ["abc", "ab", "c", "ab", "bc", "ab"]
    # These are more layouts than a transport remembers.
    many = [range(count) for count in range(1, 70)]
    steps = [[filled(names, rank) for names in [*plan, *many, *plan]] for rank in range(2)]
    for rank, call in enumerate(start_steps(lab.pair(), steps)):
        call.result()
        assert all(gradients == filled(gradients, 0.5) for gradients in steps[rank][1:])


def test_a_silent_peer_is_named_at_the_deadline(facing):
    transport, _ = facing(timeout=0.05)
    with pytest.raises(TransportTimeoutError, match=f"rank {1 - transport.rank}"):
        TcpAllReduceAggregator(transport).check_layout([zeros(1)])


def test_the_bytes_of_a_check_and_of_the_sums_after_it(facing):
    transport, peer = facing()
    same = word(1) + b"ok\0\0"
    sums = frame([0, 0]) * 2  # No further check comes before these sums.
    from_coordinator = word(len(BIAS_LAYOUT) // 4) + BIAS_LAYOUT + same + sums
    from_worker = word(0) + same + sums
    peer.sendall(from_coordinator if transport.rank else from_worker)
    with transport:
        aggregator = TcpAllReduceAggregator(transport)
        aggregator.check_layout(BIAS)
        for _ in range(2):
            aggregator.sum({"bias": zeros(2)})
    assert read_to_end(peer) == (from_worker if transport.rank else from_coordinator)
