"""Arrays of any layout that share memory in any way."""

import math
import random

import numpy as np
import pytest

from tcpreduce import TcpAllReduceAggregator, TransportError, allreduce
from tcpreduce.buffers import CHUNK
from tests.transport.helpers import Background, assert_same_bits, floats, sample

SHAPES = [(), (1,), (7,), (16,), (17,), (40,), (40,), (40,), (5, 8), (1, 24), (2, 3, 4), (0, 3)]
ROOM = 400


def random_view(chance, shape, *, may_repeat=False, may_misalign=False):
    """Return a function that views memory in `shape`, with random strides and order of axes."""
    strides, extent = [0] * len(shape), 4
    is_plain = chance.random() < 0.4
    axes = list(reversed(range(len(shape))))
    steps = [1, 1, 2, -1, -2, 0] if may_repeat else [1, 1, 2, -1, -2]
    for axis in axes if is_plain else chance.sample(axes, len(axes)):
        step = 1 if is_plain else chance.choice(steps)
        strides[axis] = step * extent
        extent *= max(1, abs(step) * shape[axis])
    lowest = sum(
        min(0, stride * max(0, length - 1)) for stride, length in zip(strides, shape, strict=True)
    )
    offset = 4 * chance.choice([0, 0, 1, chance.randrange(60), 200]) - lowest
    misalignment = chance.choice([0, 0, 0, 1, 2])
    if may_misalign:
        offset += misalignment
    return lambda memory: np.ndarray(shape, np.float32, memory, offset, strides)


def on_every_rank(world, function):
    others = [Background(function, transport) for transport in world[1:]]
    return [function(world[0]), *(call.result() for call in others)]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_data_and_out_give_the_exact_sum(lab, size, monkeypatch):
    # With short chunks, small arrays are streamed too.
    monkeypatch.setattr(allreduce, "CHUNK", 16)
    monkeypatch.setattr(allreduce, "CHUNK_SIZE", 64)
    chance, plans = random.Random(size), [[] for _ in range(size)]
    for _ in range(400):
        shape, total, arrays = chance.choice(SHAPES), None, []
        for rank in range(size):
            memory = sample(ROOM, rank)
            read = random_view(chance, shape, may_repeat=True)
            write = random_view(chance, shape, may_misalign=True)
            total = read(memory).copy() if total is None else total + read(memory)
            arrays.append((memory, read, write))
        for plan, (memory, read, write) in zip(plans, arrays, strict=True):
            expected = memory.copy()
            write(expected)[...] = total
            plan.append((read(memory), write(memory), memory, expected))

    def reduce_all(transport):
        for data, out, *_ in plans[transport.rank]:
            transport.allreduce_sum(data, out=out)

    on_every_rank(lab.world(size), reduce_all)
    for plan in plans:
        for *_, memory, expected in plan:
            assert_same_bits(memory, expected)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("sharing", ["one buffer", "one file"])
def test_a_long_out_may_overlap_its_data(lab, size, sharing, tmp_path):
    count = CHUNK + 100

    def reduce(transport):
        memory = sample(2 * count)
        if sharing == "one file":
            path = tmp_path / str(transport.rank)
            memory.tofile(path)
            data, out = np.memmap(path, np.float32)[:count], np.memmap(path, np.float32)
        else:
            data, out = memory[::2], memory
        expected, out = np.array(data) * size, out[count // 2 :][:count]
        transport.allreduce_sum(data, out=out)
        assert_same_bits(np.asarray(out), expected)

    on_every_rank(lab.world(size), reduce)


def test_gradients_that_overlap_alike_on_every_rank_are_averaged_once(lab):
    chance = random.Random(0)
    models = [
        [random_view(chance, chance.choice(SHAPES)) for _ in range(chance.randint(1, 5))]
        for _ in range(150)
    ]
    mean = (sample(ROOM, 0) + sample(ROOM, 1)) / 2

    def average_all(transport):
        for views in models:
            if len(views) % 2:
                views = [*views, views[0]]  # The first weight is tied to another.
            memory = sample(ROOM, transport.rank)
            expected = memory.copy()
            for view in views:
                view(expected)[...] = view(mean)
            TcpAllReduceAggregator(transport).average([view(memory) for view in views])
            assert_same_bits(memory, expected)

    on_every_rank(lab.pair(), average_all)


@pytest.mark.parametrize("tied_rank", [0, 1])
@pytest.mark.parametrize(
    "tie",
    [
        lambda memory: [memory, memory],
        lambda memory: [memory, memory[...]],
        lambda memory: [memory, memory[::-1]],
        lambda memory: [memory[:3], memory[2:]],
        lambda memory: [memory[::2], memory[2:3]],
        lambda memory: [memory[1:2], memory[:1], memory],
        lambda memory: [memory.reshape(2, 2), memory.reshape(2, 2).T],
    ],
)
def test_gradients_that_are_tied_on_one_rank_only_are_an_error_there(lab, tied_rank, tie):
    world, memory = lab.pair(), floats(1, 2, 3, 4)
    tied = tie(memory)
    apart = [sample(array.size, seed).reshape(array.shape) for seed, array in enumerate(tied)]
    other = Background(TcpAllReduceAggregator(world[1 - tied_rank]).sum, apart)
    with pytest.raises(TransportError, match=r"gradients 0, 1.* share memory on this rank"):
        TcpAllReduceAggregator(world[tied_rank]).sum(tied)
    other.result()
    assert memory.tolist() == [1, 2, 3, 4]


def test_tied_gradients_may_hold_nan(lab):
    tied = floats(math.nan, 1)
    TcpAllReduceAggregator(*lab.world(1)).sum([tied, tied])
    assert_same_bits(tied, floats(math.nan, 1))
