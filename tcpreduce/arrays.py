"""Converts a caller's array to a float32 view, or raises an error that says what to do."""

from typing import Any

import numpy as np
from numpy import ndarray

from tcpreduce.wire import ELEMENT, Floats

_FLOAT32 = np.dtype(np.float32)


def readable_floats(data: object) -> Floats:
    """Return a numpy view of a float32 array or tensor."""
    array = data if type(data) is np.ndarray else _view(data)
    if array.dtype != _FLOAT32:
        raise TypeError(
            f"expected float32 values, got {array.dtype}; convert them with .astype(numpy.float32)"
        )
    return array


def writable_floats(data: object) -> Floats:
    """Return a numpy view of a float32 array or tensor. Writing to it changes the original."""
    if type(data) is ndarray and data.dtype is _FLOAT32 and data.flags.carray:
        return data  # This is the fast path, for a plain, contiguous and writable array.
    array = readable_floats(data)
    if array is not data and array.size and not np.may_share_memory(array, _view(data)):
        raise TypeError(
            f"a {type(data).__name__} gives numpy a copy of its values, so it cannot take a "
            "result; pass a numpy array"
        )
    flags = array.flags
    if not flags.writeable:
        raise ValueError("the array is read-only, so it cannot take a result; pass a .copy()")
    if not flags.forc and _may_overlap_itself(array):
        raise ValueError(
            "the array's elements overlap in memory, as after a broadcast, so it cannot take a "
            "result; pass a .copy()"
        )
    return array


def sendable_floats(data: object) -> Floats:
    """Return `readable_floats(data)`, or round a plain sequence of numbers to float32."""
    if not isinstance(data, list | tuple | range):
        return readable_floats(data)
    numbers = np.asarray(data)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise TypeError("expected a flat sequence of real numbers, or a float32 array")
    try:
        with np.errstate(all="ignore", over="raise"):
            return numbers.astype(np.float32)
    except FloatingPointError:
        raise ValueError("a number in the sequence is too large for float32") from None


def has_wire_layout(array: Floats) -> bool:
    """True if the array is contiguous and little-endian, so that it can be sent as it is."""
    return array.flags.c_contiguous and array.dtype == ELEMENT


def _view(data: Any) -> np.ndarray[Any, Any]:
    kind = type(data).__name__
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a frame cannot carry a mask; pass the masked array's .filled(0)")
    try:
        if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
            return np.asarray(data)
        if hasattr(data, "__dlpack__"):
            return np.from_dlpack(data)
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(
            f"numpy cannot view this {kind}; a tensor must be float32, dense, detached and on "
            f"the CPU ({error})"
        ) from error
    try:
        return np.asarray(memoryview(data))
    except TypeError:
        raise TypeError(
            f"expected a float32 array, got {kind}; make one with "
            "numpy.array(values, dtype=numpy.float32)"
        ) from None


def _may_overlap_itself(array: Floats) -> bool:
    """True if elements may share memory. That is never so after plain slicing or transposing."""
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += stride * (length - 1)
    return False
