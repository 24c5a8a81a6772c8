"""The public transport, which checks each argument before any I/O and then delegates."""

import enum
import functools
import operator
import os
import socket
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tcpreduce import broadcast, launchers
from tcpreduce.accept import WorkerAcceptor, accept_workers, listen
from tcpreduce.address import Endpoint, format_address
from tcpreduce.allreduce import CoordinatorReducer, WorkerReducer
from tcpreduce.arrays import readable_floats, sendable_floats, writable_floats
from tcpreduce.buffers import Scratch
from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline, check_timeout, log
from tcpreduce.dial import reach_coordinator
from tcpreduce.errors import PeerIndexError, RankError, TransportError
from tcpreduce.layout import Agreement, Layout
from tcpreduce.lifecycle import Lifecycle
from tcpreduce.packing import Packing
from tcpreduce.spin import Spinner, has_a_core_each
from tcpreduce.wire import (
    ELEMENT,
    MAX_COUNT,
    Floats,
    check_count,
    check_worker_rank,
    check_world_size,
)

JOIN_TIMEOUT = 120.0
TIMEOUT = 600.0
MAX_ELEMENTS = 2**28

_NOTHING = np.empty(0, np.float32)


class NodeRole(enum.Enum):
    """Whether a rank is the coordinator (rank 0) or a worker."""

    COORDINATOR = "coordinator"
    WORKER = "worker"


class TcpTransport:
    """One rank's connections to its world. Create it with `coordinator`, `worker` or `from_env`.

    All three take the same limits. `join_timeout` bounds joining and `timeout` bounds each later
    call, in seconds; None means no limit. `max_elements` bounds the length of a frame.

    `allreduce_sum`, `broadcast` and `barrier` are collective: every rank must make the same calls
    in the same order, and no other call on the transport may overlap them.

    A bad argument leaves the transport usable. Any other failure of a running call closes the
    transport, so that its peers fail too instead of waiting. Leaving a `with` block also closes it.
    """

    def __init__(
        self,
        peers: Sequence[Connection],
        rank: int,
        world_size: int | None,
        timeout: float | None,
        max_elements: int,
    ) -> None:
        """Take over joined connections. This is private: use one of the class methods instead."""
        self._peers = peers
        self._rank = rank
        self._world_size = world_size
        self._max_elements = max_elements
        self._lifecycle = Lifecycle(peers, timeout)
        self._agreement = Agreement(peers, rank, world_size)
        self._scratch = Scratch()
        spinner = Spinner() if has_a_core_each(world_size or rank + 1) else None
        reducer = WorkerReducer if rank else CoordinatorReducer
        self._reducer = reducer(peers, self._scratch, spinner)

    @classmethod
    def coordinator(
        cls,
        address: str,
        world_size: int,
        *,
        join_timeout: float | None = JOIN_TIMEOUT,
        timeout: float | None = TIMEOUT,
        max_elements: int = MAX_ELEMENTS,
    ) -> Self:
        """Become rank 0: listen on `address` until all `world_size - 1` workers have joined.

        `address` is `HOST:PORT` or `[IPV6]:PORT`. A world of 1 opens no socket.
        """
        _check_limits(join_timeout, timeout, max_elements)
        world_size = _integer("world_size", world_size)
        check_world_size(world_size)
        workers = accept_workers(address, world_size, Deadline(join_timeout))
        return cls(workers, 0, world_size, timeout, max_elements)

    @classmethod
    def worker(
        cls,
        address: str,
        rank: int,
        world_size: int | None = None,
        *,
        join_timeout: float | None = JOIN_TIMEOUT,
        timeout: float | None = TIMEOUT,
        max_elements: int = MAX_ELEMENTS,
    ) -> Self:
        """Join the coordinator at `address` as `rank`, retrying until the coordinator listens.

        `rank` is 1 or more. `world_size` is optional, but the aggregator's `average` needs it. The
        protocol has no acknowledgement, so if the coordinator rejects this worker, the error comes
        from a later call.
        """
        _check_limits(join_timeout, timeout, max_elements)
        rank = _integer("rank", rank)
        if rank == 0:
            raise RankError("worker rank must be > 0; use coordinator() for rank 0")
        if world_size is not None:
            world_size = _integer("world_size", world_size)
            check_world_size(world_size)
        check_worker_rank(rank, world_size)
        coordinator = reach_coordinator(address, rank, Deadline(join_timeout))
        return cls([coordinator], rank, world_size, timeout, max_elements)

    @classmethod
    def from_env(
        cls,
        *,
        join_timeout: float | None = JOIN_TIMEOUT,
        timeout: float | None = TIMEOUT,
        max_elements: int = MAX_ELEMENTS,
    ) -> Self:
        """Join as the rank that torchrun, mpirun or Slurm gave this process.

        The address is `TCPREDUCE_ADDR`, or else `MASTER_ADDR` with `MASTER_PORT` + 1000. This
        raises TransportError if the launcher's variables are missing or contradictory.
        """
        rank, world_size = launchers.find_rank_and_size(os.environ)
        if launchers.may_lack_srun(os.environ):
            log.warning("%s", launchers.describe(os.environ))
        join = functools.partial(cls.worker, rank=rank) if rank else cls.coordinator
        try:
            return join(
                # A world of one listens nowhere, so it needs no address.
                launchers.find_address(os.environ) if world_size > 1 else "localhost:0",
                world_size=world_size,
                join_timeout=join_timeout,
                timeout=timeout,
                max_elements=max_elements,
            )
        except TransportError as error:
            error.args = (f"{error}; {launchers.describe(os.environ)}",)
            raise

    @property
    def rank(self) -> int:
        """This process's rank: 0 at the coordinator, and 1 or more at a worker."""
        return self._rank

    @property
    def world_size(self) -> int | None:
        """The number of ranks, or None on a worker that was created without `world_size`."""
        return self._world_size

    @property
    def role(self) -> NodeRole:
        """`NodeRole.COORDINATOR` at rank 0, and `NodeRole.WORKER` at every other rank."""
        return NodeRole.WORKER if self._rank else NodeRole.COORDINATOR

    def send(self, peer: int, data: ArrayLike) -> None:
        """Send a float32 array, or a sequence of numbers, to a peer as one frame.

        At the coordinator, peer `i` is rank `i + 1`. A worker's only peer is 0. `data` may be
        reused once this returns.
        """
        connection = self._peer(peer)
        values = sendable_floats(data)
        check_count(values.size, self._max_elements, "the array")
        flat = np.ascontiguousarray(values, ELEMENT).ravel()
        self._lifecycle.run(connection.send_frame, flat, connection.send_turn)

    def recv(self, peer: int) -> Floats:
        """Wait for a peer's next frame, and return it as a new, flat float32 array.

        At the coordinator, peer `i` is rank `i + 1`. A worker's only peer is 0.
        """
        connection = self._peer(peer)
        return self._lifecycle.run(connection.recv_frame, self._max_elements, connection.recv_turn)

    def allreduce_sum(self, data: ArrayLike, *, out: ArrayLike | None = None) -> None:
        """Replace `data`, a float32 array, with its sum over all ranks, added in rank order.

        Every rank must pass the same number of elements. If the round fails, `data` is unchanged.

        With `out`, an array of the same shape, the sum is written there instead. That saves a
        buffer and a copy, but a failure may leave `out` partly written. `out` may be `data` itself.
        """
        if out is None:
            source, reduce = writable_floats(data), self._reducer.reduce
        else:
            source, target = readable_floats(data), writable_floats(out)
            if source.shape != target.shape:
                raise ValueError(f"out has shape {target.shape}, but data has {source.shape}")
            reduce = functools.partial(self._reducer.reduce, out=target)
        if source.size > self._max_elements:
            check_count(source.size, self._max_elements, "the array")
        self._lifecycle.run(reduce, source)

    def broadcast(self, data: ArrayLike) -> None:
        """Replace `data`, a float32 array, with rank 0's array, bit for bit.

        Every rank must pass the same number of elements. If the call fails, `data` is unchanged.
        """
        array = writable_floats(data)
        check_count(array.size, self._max_elements, "the array")
        self._lifecycle.run(self._broadcast, array)

    def barrier(self) -> None:
        """Wait until every rank has called `barrier`."""
        self.allreduce_sum(_NOTHING)

    def close(self) -> None:
        """Close every connection.

        It is safe to call this twice, or from another thread. Blocked calls then raise
        TransportError.
        """
        self._lifecycle.close()
        self._scratch.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TcpTransport rank={self._rank} world_size={self._world_size}>"

    def _broadcast(self, array: Floats, deadline: Deadline) -> None:
        result = array
        if self._rank:
            result = self._scratch.like(array)
            broadcast.request(self._peers[0], deadline)
            broadcast.receive_into(self._peers[0], result, deadline)
        else:
            broadcast.send_on_request(self._peers, array, deadline)
        # This barrier lets no rank succeed unless all ranks have the values.
        self._reducer.reduce(_NOTHING, deadline)
        # This copies nothing at the coordinator, where both are the same array.
        array[...] = result

    def _reduce_gradients(self, packing: Packing, deadline: Deadline) -> None:
        if self._agreement.has_begun:
            self._agreement.check_if_new(Layout.of(packing.labels, packing.arrays), deadline)
        packed = packing.pack()
        self._reducer.reduce(packed, deadline, packed)
        packing.unpack(packed)

    def _peer(self, index: int) -> Connection:
        index = _integer("peer", index)
        if not 0 <= index < len(self._peers):
            raise PeerIndexError(f"peer index {index} out of range (have {len(self._peers)} peers)")
        return self._peers[index]


def loopback_pair(
    *,
    join_timeout: float | None = JOIN_TIMEOUT,
    timeout: float | None = TIMEOUT,
    max_elements: int = MAX_ELEMENTS,
) -> tuple[TcpTransport, TcpTransport]:
    """Return a coordinator and its worker, joined over a free port of 127.0.0.1.

    The keywords are those of `TcpTransport`. A collective call on the pair needs two threads.
    """
    _check_limits(join_timeout, timeout, max_elements)
    deadline = Deadline(join_timeout)
    try:
        listener = listen(Endpoint(socket.AF_INET, ("127.0.0.1", 0)))
    except OSError as error:
        raise TransportError(f"coordinator failed to bind 127.0.0.1:0: {error}") from error
    with listener:
        # The kernel completes the handshake before any accept, so one thread is enough.
        coordinator = reach_coordinator(format_address(*listener.getsockname()), 1, deadline)
        try:
            workers = WorkerAcceptor([listener], 2).accept_all(deadline)
        except BaseException:
            coordinator.close()
            raise
    return (
        TcpTransport(workers, 0, 2, timeout, max_elements),
        TcpTransport([coordinator], 1, 2, timeout, max_elements),
    )


# The aggregator calls the next two functions. As methods, they would add to the public API.
def check_same_layout(transport: TcpTransport, layout: Layout) -> None:
    transport._lifecycle.run(transport._agreement.check, layout)


def reduce_gradients(transport: TcpTransport, packing: Packing) -> None:
    check_count(packing.count, transport._max_elements, "the set of gradients")
    transport._lifecycle.run(transport._reduce_gradients, packing)


def _integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def _check_limits(join_timeout: float | None, timeout: float | None, max_elements: int) -> None:
    check_timeout("join_timeout", join_timeout)
    check_timeout("timeout", timeout)
    if not 0 <= _integer("max_elements", max_elements) <= MAX_COUNT:
        raise ValueError(f"max_elements must be from 0 to {MAX_COUNT}, got {max_elements}")
