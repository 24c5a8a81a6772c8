"""Gradient aggregation on top of a transport."""

from numpy.typing import ArrayLike

from tcpreduce.arrays import readable_floats, writable_floats
from tcpreduce.gradients import Gradients, in_order
from tcpreduce.layout import Layout
from tcpreduce.packing import Packing
from tcpreduce.transport import TcpTransport, check_same_layout, reduce_gradients

_NO_GRADIENTS = (
    "got no gradients; a generator or other iterator is empty after its first use, so keep its "
    "arrays in a list or dict"
)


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
        """Raise TransportError on every rank unless all have the same keys, shapes and world size.

        From then on, `sum` and `average` repeat the check whenever their gradients call for it.
        """
        layout = Layout.of(*in_order(gradients, readable_floats))
        if not layout.shapes:
            check_same_layout(self._transport, layout)  # so that the others learn what is missing
            raise ValueError(_NO_GRADIENTS)
        check_same_layout(self._transport, layout)

    def _reduce(self, gradients: Gradients, divisor: int) -> None:
        labels, arrays = in_order(gradients, writable_floats)
        if not arrays:
            raise ValueError(_NO_GRADIENTS)
        reduce_gradients(self._transport, Packing(labels, arrays, divisor))
