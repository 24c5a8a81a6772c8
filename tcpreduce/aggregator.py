"""Gradient aggregation on top of a transport."""

from collections import deque
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike

from tcpreduce import layout
from tcpreduce.arithmetic import ieee_arithmetic
from tcpreduce.arrays import readable_floats, writable_floats
from tcpreduce.buffers import allocate
from tcpreduce.errors import TransportError
from tcpreduce.gradients import Gradients, in_order
from tcpreduce.transport import TcpTransport, check_fits_frame, check_same_layout
from tcpreduce.wire import Floats


class TcpAllReduceAggregator:
    """Reduces a model's gradients in one round. The caller still owns the transport.

    Arrays travel end to end in one frame: a list's in its order, a dict's sorted by key. Only
    the total length is on the wire, so every rank must bring the same shapes and keys: see
    `check_layout`.
    """

    def __init__(self, transport: TcpTransport) -> None:
        self._transport = transport

    def allreduce_sum(self, data: ArrayLike) -> None:
        """Replace one array with its sum over all ranks."""
        self._transport.allreduce_sum(data)

    def sum(self, gradients: Gradients) -> None:
        """Replace each array with its sum over all ranks. If the round fails, none has changed."""
        self._reduce(gradients, divisor=1)

    def average(self, gradients: Gradients) -> None:
        """As `sum`, divided by the world size."""
        world_size = self._transport.world_size
        if world_size is None:
            raise ValueError("an average needs the world size; pass world_size to worker()")
        self._reduce(gradients, divisor=world_size)

    def check_layout(self, gradients: Gradients) -> None:
        """Raise TransportError on every rank unless all have the same keys and shapes."""
        check_same_layout(self._transport, layout.describe(in_order(gradients, readable_floats)))

    def _reduce(self, gradients: Gradients, divisor: int) -> None:
        arrays = [array for _, array in in_order(gradients, writable_floats)]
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
        try:
            self._transport.allreduce_sum(packed, out=packed)
            if divisor > 1:
                with ieee_arithmetic():
                    packed /= np.float32(divisor)
            _copy_all(arrays, slots)
        except TransportError:
            raise
        except BaseException:
            # The others may have their sums, so a retry here would meet their next round.
            self._transport.close()
            raise


def _copy_all(targets: list[Floats], sources: list[Floats]) -> None:
    # The loop runs inside one C call, where no signal handler can stop it halfway.
    deque(map(np.ndarray.__setitem__, targets, repeat(...), sources), maxlen=0)
