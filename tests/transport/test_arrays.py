"""Each kind of array or tensor gives the right result, or an error that names the cause."""

import array

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tests.transport.helpers import Background, allreduce_together, assert_same_bits, floats, sample


class Tensor:
    """Shares its memory through `__array__`, as a CPU tensor does."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values[...]


class CopyingTensor(Tensor):
    def __array__(self, dtype=None, copy=None):
        return self.values.copy()


class DeviceTensor(Tensor):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("it lives on cuda:0")


class DlpackTensor:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


VIEWS = {
    "every-other": lambda matrix: matrix[::2],
    "columns": lambda matrix: matrix[:, ::2],
    "transposed": lambda matrix: matrix.T,
    "reversed": lambda matrix: matrix[::-1, ::-1],
    "new-axis": lambda matrix: matrix[:, None, 1:],
    "scalar": lambda matrix: matrix[1, 1, ...],
    "empty": lambda matrix: matrix[:0],
}


@pytest.mark.parametrize("side", [5, 601])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_reduced_in_place_in_row_major_order(lab, side, view):
    pair = lab.pair()
    for strided, contiguous in (pair, reversed(pair)):
        whole = sample(side * side).reshape(side, side)
        other = sample(view(whole).size, 1).reshape(view(whole).shape)
        expected = whole.copy()
        view(expected)[...] += other
        allreduce_together([strided, contiguous], [view(whole), other])
        assert_same_bits(whole, expected)
        assert_same_bits(other, view(expected))


@pytest.mark.parametrize("count", [3, 2**18])
def test_an_unaligned_array_is_reduced(lab, count):
    arrays = [np.frombuffer(bytearray(1 + 4 * count), np.float32, offset=1) for _ in range(2)]
    arrays[0][:] = arrays[1][:] = sample(count)
    allreduce_together(lab.pair(), arrays)
    assert_same_bits(arrays[0], sample(count) * 2)


def test_objects_that_share_their_memory_take_the_result(lab):
    tensor, buffer = Tensor(floats(1, 2)), array.array("f", [10, 20])
    allreduce_together(lab.pair(), [tensor, buffer])
    assert tensor.values.tolist() == buffer.tolist() == [11, 22]


@pytest.mark.parametrize(
    ("data", "error", "advice"),
    [
        ([1.0, 2.0], TypeError, "got list; make one with numpy.array"),
        (None, TypeError, "got NoneType"),
        (np.ones(2), TypeError, "got float64; convert"),
        (np.ones(2, np.int32), TypeError, "got int32"),
        (np.ones(2, np.dtype("f4").newbyteorder()), TypeError, "convert"),
        (np.ma.masked_array(floats(1, 2), [0, 1]), TypeError, "mask"),
        (np.float32(1), TypeError, "copy"),
        (CopyingTensor(floats(1, 2)), TypeError, "copy"),
        (DeviceTensor(floats(1, 2)), TypeError, "on the CPU .*cuda:0"),
        (np.frombuffer(bytes(8), np.float32), ValueError, "read-only"),
        (as_strided(floats(1), (3,), (0,)), ValueError, "overlap"),
        (as_strided(floats(1, 2, 3), (2, 2), (4, 4)), ValueError, "overlap"),
        (as_strided(floats(1, 2), (2,), (2,)), ValueError, "overlap"),
    ],
)
def test_what_cannot_take_a_sum_is_refused_before_any_io(lab, data, error, advice):
    coordinator, worker = lab.pair()
    with pytest.raises(error, match=advice):
        worker.allreduce_sum(data)
    worker.send(0, [9])
    assert coordinator.recv(0).tolist() == [9]


def test_out_must_have_the_shape_of_the_data(lab):
    with pytest.raises(ValueError, match=r"out has shape \(1,\), but data has \(2,\)"):
        lab.pair()[0].allreduce_sum(floats(1, 2), out=floats(0))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ((1, 0.1), floats(1, 0.1)),
        (range(3), floats(0, 1, 2)),
        (np.broadcast_to(np.float32(2), 3), floats(2, 2, 2)),
        (floats(1, 2, 3, 4).reshape(2, 2).T, floats(1, 3, 2, 4)),
        (np.float32(5), floats(5)),
        (CopyingTensor(floats(1, 2)), floats(1, 2)),
        (DlpackTensor(floats(3, 4)), floats(3, 4)),
    ],
)
def test_send_takes_anything_that_reads_as_float32(lab, data, expected):
    coordinator, worker = lab.pair()
    receiving = Background(coordinator.recv, 0)
    worker.send(0, data)
    assert_same_bits(receiving.result(), expected)


@pytest.mark.parametrize(
    ("data", "error", "advice"),
    [
        (np.ones(2), TypeError, "got float64"),
        ([np.ones(2)], TypeError, "flat sequence"),
        (["1.0"], TypeError, "real numbers"),
        ([None], TypeError, "real numbers"),
        ([1j], TypeError, "real numbers"),
        (b"abcd", TypeError, "got uint8"),
        ([1e39], ValueError, "too large for float32"),
    ],
)
def test_send_never_converts_silently(lab, data, error, advice):
    with pytest.raises(error, match=advice):
        lab.pair()[1].send(0, data)
