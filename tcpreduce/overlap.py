"""Finds out whether arrays share memory, and whether that would corrupt a result."""

import ctypes
import itertools
import mmap
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tcpreduce.wire import Floats

_as_char: Callable[..., ctypes.c_char] = ctypes.c_char.from_buffer


def overlaps_partly(first: Floats, second: Floats) -> bool:
    """True if two arrays of one shape may share memory, other than element for element."""
    if first is second:
        return False
    if np.may_share_memory(first, second):
        return first.strides != second.strides or _address(first) != _address(second)
    # One file can be mapped at two addresses.
    return _is_mapped(first) and _is_mapped(second)


def overlapping_groups(arrays: Sequence[Floats]) -> list[list[int]]:
    """Return groups of the positions of arrays that may share memory with each other."""
    if len({id(array) for array in arrays if array.flags.owndata}) == len(arrays):
        return []
    starts, ends = _spans(arrays)
    if all(map(operator.le, sorted(ends), sorted(starts)[1:])):
        return []
    groups: dict[int, list[int]] = {}
    first = group_end = 0
    for start, end, position in sorted(zip(starts, ends, itertools.count())):
        if start < group_end:
            groups.setdefault(first, [first]).append(position)
        else:
            first = position
        if end > group_end:
            group_end = end
    return list(groups.values())


def can_hold(arrays: Sequence[Floats], values: Sequence[Floats]) -> bool:
    """True if writing `values` to `arrays` would leave each array with its own values.

    The arrays are not changed: the writes are tried on stand-ins that overlap in the same way.
    """
    first = arrays[0]
    if all(array.shape == first.shape and not overlaps_partly(array, first) for array in arrays):
        return all(_are_equal(values[0], other) for other in values[1:])
    starts, ends = _spans(arrays)
    lowest = min(starts)
    memory = np.empty(max(ends) - lowest, np.uint8)
    stand_ins: list[Floats] = [
        np.ndarray(array.shape, array.dtype, memory, _address(array) - lowest, array.strides)
        for array in arrays
    ]
    for stand_in, value in zip(stand_ins, values, strict=True):
        stand_in[...] = value
    return all(map(_are_equal, stand_ins, values))


def _are_equal(first: Floats, second: Floats) -> bool:
    # The same additions may give different NaNs at different places in an array.
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)


def _spans(arrays: Sequence[Floats]) -> tuple[Sequence[int], Sequence[int]]:
    """Return the addresses at which the arrays start, and the addresses at which they end."""
    try:
        # This is five times as fast as asking numpy for the addresses.
        starts = list(map(ctypes.addressof, map(_as_char, arrays)))
    except (TypeError, ValueError):  # An array is strided or empty.
        spans = list(map(_span, arrays))
        return [start for start, _ in spans], [end for _, end in spans]
    return starts, list(map(operator.add, starts, [array.nbytes for array in arrays]))


def _span(array: Floats) -> tuple[int, int]:
    if not array.size:
        return 0, 0
    start = end = _address(array)
    for stride, length in zip(array.strides, array.shape, strict=True):
        start += min(stride, 0) * (length - 1)
        end += max(stride, 0) * (length - 1)
    return start, end + array.itemsize


def _address(array: Floats) -> int:
    return array.ctypes.data


def _is_mapped(array: Floats) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)
