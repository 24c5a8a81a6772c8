"""`TcpAllReduceAggregator`: sums and averages, and the gradients that it refuses."""

from unittest.mock import Mock

import numpy as np
import pytest

from tcpreduce import FrameTooLargeError, PeerClosedError, TcpAllReduceAggregator, packing
from tests.transport.helpers import (
    STREAMED,
    Background,
    allreduce_together,
    assert_same_bits,
    expect_frame,
    floats,
    frame,
    read_to_end,
    sample,
)


def test_one_array_is_summed(lab):
    arrays = [floats(1, 2), floats(10, 20)]
    allreduce_together(map(TcpAllReduceAggregator, lab.pair()), arrays)
    assert arrays[0].tolist() == arrays[1].tolist() == [11, 22]


def test_a_list_travels_as_one_frame(lab):
    coordinator, worker = lab.scripted_workers(2)
    gradients = [floats(1, 2, 3, 4).reshape(2, 2).T, floats(), floats(5)]
    worker.sendall(frame([10, 20, 30, 40, 50]))
    TcpAllReduceAggregator(coordinator).sum(iter(gradients))
    expect_frame(worker, [11, 23, 32, 44, 55])
    assert [array.tolist() for array in gradients] == [[[11, 23], [32, 44]], [], [55]]


def test_dicts_are_averaged_by_key_whatever_their_order(lab):
    world = lab.world(3)
    models = [{"a": sample(STREAMED, rank), "b": floats(rank)} for rank in range(3)]
    models[1] = dict(reversed(models[1].items()))
    expected = (models[0]["a"] + models[1]["a"] + models[2]["a"]) / 3
    for call in [
        Background(TcpAllReduceAggregator(transport).average, models[transport.rank])
        for transport in world
    ]:
        call.result()
    for model in models:
        assert_same_bits(model["a"], expected)
        assert model["b"] == 1


def test_a_tied_gradient_is_summed_once(lab):
    coordinator, worker = lab.scripted_workers(2)
    worker.sendall(frame([10, 10]))
    tied = floats(1)
    TcpAllReduceAggregator(coordinator).sum([tied, tied])
    assert tied == 11


def test_a_failed_round_changes_no_gradient(lab):
    coordinator, worker = lab.scripted_workers(2)
    gradients = [sample(STREAMED), floats(1)]

    def send_part_and_close():
        worker.sendall(frame(sample(STREAMED + 1))[:-4])
        worker.close()

    Background(send_part_and_close)
    with pytest.raises(PeerClosedError):
        TcpAllReduceAggregator(coordinator).sum(gradients)
    assert_same_bits(gradients[0], sample(STREAMED))


def test_ctrl_c_after_the_round_changes_nothing_and_closes_the_transport(lab, monkeypatch):
    coordinator, worker = lab.scripted_workers(2)
    worker.sendall(frame([10]))
    monkeypatch.setattr(packing, "ieee_arithmetic", Mock(side_effect=KeyboardInterrupt))
    gradient = floats(1)
    with pytest.raises(KeyboardInterrupt):
        TcpAllReduceAggregator(coordinator).average([gradient])
    assert gradient == 1
    assert read_to_end(worker) == frame([11])


def test_an_average_needs_the_world_size(lab):
    worker, _ = lab.scripted_coordinator()
    with pytest.raises(ValueError, match="pass world_size"):
        TcpAllReduceAggregator(worker).average([floats(1)])


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ({"w": floats(1), "bias": np.ones(1)}, TypeError, "gradient 'bias': .*float64"),
        ([floats(1), None], TypeError, "gradient 1: .*NoneType"),
        ([np.frombuffer(bytes(4), np.float32)], ValueError, "gradient 0: .*read-only"),
        ([], ValueError, "got no gradients"),
        ({}, ValueError, "got no gradients"),
        (floats(1, 2), TypeError, "use allreduce_sum"),
        ([floats(1, 2), floats(3, 4)], FrameTooLargeError, "4 elements"),
    ],
)
def test_a_bad_gradient_is_named(lab, gradients, error, message):
    with pytest.raises(error, match=message):
        TcpAllReduceAggregator(lab.pair(max_elements=3)[0]).sum(gradients)


class OneShot:
    """An iterable that is not an iterator, and yet is empty after its first use."""

    def __init__(self, arrays):
        self._arrays = iter(arrays)

    def __iter__(self):
        return self._arrays


@pytest.mark.parametrize("first", ["sum", "check_layout"])
@pytest.mark.parametrize("second", ["sum", "average", "check_layout"])
@pytest.mark.parametrize("make", [iter, lambda arrays: (array for array in arrays), OneShot])
def test_gradients_that_are_used_up_are_refused(lab, make, first, second):
    aggregator, gradients = TcpAllReduceAggregator(*lab.world(1)), make([floats(1)])
    getattr(aggregator, first)(gradients)
    with pytest.raises(ValueError, match="empty after its first use"):
        getattr(aggregator, second)(gradients)
    aggregator.sum([floats(1)])


def test_a_second_try_does_not_sum_the_rest_of_an_iterator(lab):
    aggregator, gradients = TcpAllReduceAggregator(*lab.world(1)), iter([None, floats(1)])
    with pytest.raises(TypeError, match="gradient 0"):
        aggregator.sum(gradients)
    with pytest.raises(ValueError, match="no gradients"):
        aggregator.sum(gradients)


def test_too_many_gradients_are_refused_before_they_are_copied(lab, monkeypatch):
    coordinator, worker = lab.scripted_workers(2, max_elements=3)
    with monkeypatch.context() as patch:
        patch.setattr(packing, "allocate", lambda count: pytest.fail("a copy was made"))
        with pytest.raises(FrameTooLargeError, match=r"^the set of gradients has 4 .* limit of 3"):
            TcpAllReduceAggregator(coordinator).sum([floats(1, 2), floats(3, 4)])
    worker.sendall(frame([10, 20, 30]))
    TcpAllReduceAggregator(coordinator).sum([floats(1, 2), floats(3)])
    expect_frame(worker, [11, 22, 33])
