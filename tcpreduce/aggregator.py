"""Gradient aggregation on top of a transport."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tcpreduce.arithmetic import ieee_arithmetic
from tcpreduce.arrays import writable_floats
from tcpreduce.buffers import allocate
from tcpreduce.transport import TcpTransport, check_fits_frame
from tcpreduce.wire import Floats

Gradients: TypeAlias = Iterable[ArrayLike] | Mapping[Any, ArrayLike]


class TcpAllReduceAggregator:
    """Reduces a model's gradients in one round. The caller still owns the transport.

    Arrays travel end to end in one frame: a list's in its order, a dict's sorted by key. Only
    the total length is on the wire, so every rank must bring the same shapes and keys.
    """

    def __init__(self, transport: TcpTransport) -> None:
        self._transport = transport

    def allreduce_sum(self, data: ArrayLike) -> None:
        """Replace one array with its sum over all ranks."""
        self._transport.allreduce_sum(data)

    def sum(self, gradients: Gradients) -> None:
        """Replace each array with its sum over all ranks. If this raises, none has changed."""
        self._reduce(gradients, divisor=1)

    def average(self, gradients: Gradients) -> None:
        """As `sum`, divided by the world size."""
        world_size = self._transport.world_size
        if world_size is None:
            raise ValueError("an average needs the world size; pass world_size to worker()")
        self._reduce(gradients, divisor=world_size)

    def _reduce(self, gradients: Gradients, divisor: int) -> None:
        arrays = _writable_arrays(gradients)
        count = sum(array.size for array in arrays)
        # The all-reduce checks too, but only after the packed copy has been paid for.
        check_fits_frame(self._transport, count, "the set of gradients")
        packed = allocate(count).view(np.float32)
        slots = []
        start = 0
        for array in arrays:
            slots.append(packed[start : start + array.size].reshape(array.shape))
            slots[-1][...] = array
            start += array.size
        self._transport.allreduce_sum(packed, out=packed)
        if divisor > 1:
            with ieee_arithmetic():
                packed /= np.float32(divisor)
        for array, slot in zip(arrays, slots, strict=True):
            array[...] = slot


def _writable_arrays(gradients: Gradients) -> list[Floats]:
    labelled: Iterable[tuple[object, object]]
    if isinstance(gradients, Mapping):
        # Ranks may have filled their dicts in different orders.
        labelled = [(key, gradients[key]) for key in sorted(gradients)]
    elif hasattr(gradients, "shape"):
        raise TypeError("expected a list or dict of arrays; for one array, use allreduce_sum")
    else:
        labelled = enumerate(gradients)
    arrays = []
    for label, gradient in labelled:
        try:
            arrays.append(writable_floats(gradient))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"gradient {label!r}: {error}") from error
    return arrays
