"""Packs several gradients into one array for a round, and unpacks the sums."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np

from tcpreduce.arithmetic import ieee_arithmetic
from tcpreduce.buffers import allocate
from tcpreduce.errors import TransportError
from tcpreduce.overlap import can_hold, overlapping_groups
from tcpreduce.wire import Floats

_set_item: Callable[..., None] = operator.setitem


class Packing:
    """The gradients of one call. They change only in the last step of `unpack`, all at once."""

    def __init__(self, labels: Sequence[object], arrays: list[Floats], divisor: int) -> None:
        self.labels = labels
        self.arrays = arrays
        self.count = sum([array.size for array in arrays])
        self._divisor = divisor
        self._slots: list[Floats] = []

    def pack(self) -> Floats:
        packed = allocate(self.count).view(np.float32)
        start = 0
        for array in self.arrays:
            end = start + array.size
            slot = packed[start:end]
            start = end
            if array.ndim != 1:
                slot = slot.reshape(array.shape)
            slot[...] = array
            self._slots.append(slot)
        return packed

    def unpack(self, packed: Floats) -> None:
        if self._divisor > 1:
            with ieee_arithmetic():
                packed /= np.float32(self._divisor)
        for group in overlapping_groups(self.arrays):
            self._check_results_fit(group)
        # The loop runs inside one C call, where no signal handler can stop it halfway.
        deque(map(_set_item, self.arrays, repeat(...), self._slots), maxlen=0)

    def _check_results_fit(self, group: list[int]) -> None:
        """Raise if gradients that share memory would need different sums in the same place.

        That happens if the other ranks do not share memory between the same gradients.
        """
        with ieee_arithmetic():
            if can_hold([self.arrays[i] for i in group], [self._slots[i] for i in group]):
                return
        names = ", ".join(repr(self.labels[i]) for i in sorted(group))
        raise TransportError(
            f"gradients {names} share memory on this rank, but their sums differ there; "
            "tie the same gradients on every rank"
        )
