"""The public aggregator, which sums or averages a model's gradients over a transport."""

from numpy.typing import ArrayLike

from tcpreduce.arrays import readable_floats, writable_floats
from tcpreduce.gradients import Gradients, in_order
from tcpreduce.layout import Layout
from tcpreduce.packing import Packing
from tcpreduce.transport import TcpTransport, check_same_layout, reduce_gradients

_NO_GRADIENTS = (
    "got no gradients; a generator or other iterator is empty after its first use, so keep its "
    "arrays in a list or dict; for a round with no values, call transport.barrier()"
)


class TcpAllReduceAggregator:
    """Sums or averages all of a model's gradients in one round.

    The gradients are a list or a dict of float32 arrays. They are concatenated into one frame, in
    list order or sorted by key. Only the total length is sent, so every rank must pass the same
    keys and shapes; `check_layout` verifies that. Every rank must call the same methods in the same
    order.
    """

    def __init__(self, transport: TcpTransport) -> None:
        """Wrap a joined transport. The caller still has to close the transport."""
        self._transport = transport

    def allreduce_sum(self, data: ArrayLike) -> None:
        """Replace one array with its sum over all ranks."""
        self._transport.allreduce_sum(data)

    def sum(self, gradients: Gradients) -> None:
        """Replace each array with its sum over all ranks. If the round fails, no array changes."""
        self._reduce(gradients, divisor=1)

    def average(self, gradients: Gradients) -> None:
        """Replace each array with its mean over all ranks. If the round fails, no array changes.

        A worker must have been created with `world_size`, or this raises ValueError.
        """
        world_size = self._transport.world_size
        if world_size is None:
            raise ValueError("an average needs the world size; pass world_size to worker()")
        self._reduce(gradients, divisor=world_size)

    def check_layout(self, gradients: Gradients) -> None:
        """Raise TransportError on every rank unless all have the same keys, shapes and world size.

        No array changes. After this call, `sum` and `average` repeat the check whenever their keys
        or shapes differ from those last agreed on for the same total length.
        """
        layout = Layout.of(*in_order(gradients, readable_floats))
        if not layout.shapes:
            # Take part in the check first, so that the other ranks learn what is missing.
            check_same_layout(self._transport, layout)
            raise ValueError(_NO_GRADIENTS)
        check_same_layout(self._transport, layout)

    def _reduce(self, gradients: Gradients, divisor: int) -> None:
        labels, arrays = in_order(gradients, writable_floats)
        if not arrays:
            raise ValueError(_NO_GRADIENTS)
        reduce_gradients(self._transport, Packing(labels, arrays, divisor))
