"""One round of the all-reduce, on each side of the star.

An array of up to one chunk travels whole, in one write and usually one read. A longer one is
streamed: the first sums go back while later values are still on their way in.
"""

import abc
import contextlib
import select
from collections.abc import Sequence
from select import POLLIN, POLLOUT

import numpy as np

from tcpreduce import sockets
from tcpreduce.arithmetic import ieee_arithmetic
from tcpreduce.arrays import has_wire_layout
from tcpreduce.buffers import CHUNK, CHUNK_SIZE, Frame, allocate
from tcpreduce.connection import FRAME_START, Connection
from tcpreduce.deadline import TICK_MS, Deadline
from tcpreduce.wire import (
    ELEMENT,
    ELEMENT_SIZE,
    WORD_SIZE,
    Floats,
    encode_word,
    length_mismatch,
    payload_of,
)


class Reducer(abc.ABC):
    """Picks a round's buffers, so that the caller's array changes only once all went well."""

    def __init__(self, peers: Sequence[Connection]) -> None:
        self._peers = peers
        self._inbox = Frame()
        self._outbox = Frame()
        self._scratch: Floats = np.empty(0, ELEMENT)

    def reduce(self, source: Floats, target: Floats, expendable: bool, deadline: Deadline) -> None:
        """Sum `source` into `target`, which a failure may leave half written if `expendable`."""
        for peer in self._peers:
            peer.sent = peer.received = FRAME_START
        if not self._peers:
            result = source
        elif source.size <= CHUNK:
            if source.shape != self._outbox.values.shape:
                self._inbox.resize(source.shape, source.size)
                self._outbox.resize(source.shape, source.size)
            result = self._reduce_whole(source, deadline)
        else:
            result = target if expendable and has_wire_layout(target) else self._stage(source)
            if not has_wire_layout(source) or np.may_share_memory(source, result):
                result[...] = source
                source = result
            self._reduce_streaming(source.ravel(), result.ravel(), deadline)
        target[...] = result  # free when they are the same array

    def release_memory(self) -> None:
        self._scratch = np.empty(0, ELEMENT)

    def _stage(self, like: Floats) -> Floats:
        # Kept between rounds: faulting in fresh pages costs more than the sum.
        scratch = self._scratch
        if scratch.size < like.size:
            scratch = self._scratch = allocate(like.size)
        return scratch[: like.size].reshape(like.shape)

    @abc.abstractmethod
    def _reduce_whole(self, source: Floats, deadline: Deadline) -> Floats:
        """Return the sum, held in the inbox or the outbox, which have the shape of `source`."""

    @abc.abstractmethod
    def _reduce_streaming(self, source: Floats, result: Floats, deadline: Deadline) -> None:
        """Both arrays are flat and have the wire's layout. They may be the same array."""


class CoordinatorReducer(Reducer):
    """Adds the workers' frames in rank order, and sends each of them the sum."""

    _count: int

    def _reduce_whole(self, source: Floats, deadline: Deadline) -> Floats:
        self._count = source.size
        deadline.on_tick = self._inspect
        inbox, outbox = self._inbox, self._outbox
        with ieee_arithmetic():
            for worker in self._peers:
                worker.read_matching(inbox.raw, inbox.header, deadline)
                source = np.add(source, inbox.values, outbox.values)
        for worker in self._peers:
            worker.write(outbox.raw[worker.sent - FRAME_START :], deadline)
        return outbox.values

    def _reduce_streaming(self, source: Floats, result: Floats, deadline: Deadline) -> None:
        self._count = source.size
        deadline.on_tick = self._inspect
        header = encode_word(source.size)
        for worker in self._peers:
            worker.read_matching(memoryview(bytearray(WORD_SIZE)), header, deadline)
        for worker in self._peers:
            if worker.sent < 0:
                worker.write(header[worker.sent :], deadline)

        payload = payload_of(result)
        summed = payload[:0]
        with ieee_arithmetic():
            for start in range(0, source.size, CHUNK):
                partial, total = source[start : start + CHUNK], result[start : start + CHUNK]
                addend = self._inbox.chunk[: total.size]
                space = payload_of(addend)
                for worker in self._peers:
                    self._read_while_sending(worker, space, summed, deadline)
                    partial = np.add(partial, addend, total)
                summed = payload[: len(summed) + total.nbytes]
                for worker in self._peers:
                    worker.push(summed[worker.sent :])

        for worker in self._peers:
            while worker.sent < len(payload):
                deadline.check(worker)
                self._send_some(payload, None)

    def _read_while_sending(
        self, worker: Connection, space: memoryview, summed: memoryview, deadline: Deadline
    ) -> None:
        # Never blocks on a write, because a worker may not read until its whole frame is out.
        while space:
            deadline.check(worker)
            size = worker.pull(space)
            space = space[size:]
            if not size:
                self._send_some(summed, worker)

    def _send_some(self, summed: memoryview, awaited: Connection | None) -> None:
        """Wait up to a tick until `awaited` can be read or a worker takes more of the sum."""
        behind = {w.sock.fileno(): w for w in self._peers if w.sent < len(summed)}
        poller = select.poll()
        for descriptor in behind:
            poller.register(descriptor, POLLOUT)
        if awaited:
            poller.register(awaited.sock, POLLIN | POLLOUT * (awaited.sent < len(summed)))
        for descriptor, events in poller.poll(TICK_MS):
            if events != POLLIN and (worker := behind.get(descriptor)):
                worker.push(summed[worker.sent :])

    def _inspect(self, awaited: object) -> None:
        """While one worker keeps the round waiting, look for a failure among the others."""
        header, size = encode_word(self._count), self._count * ELEMENT_SIZE
        for worker in self._peers:
            if worker is awaited or worker.sent == size:
                continue
            theirs = worker.peek_header() if worker.received == FRAME_START else header
            if len(theirs) == WORD_SIZE and theirs != header:
                raise length_mismatch(header, theirs, worker)
            # A dead worker looks half-closed, or the end of its stream is stuck behind a long
            # frame. Sent the header early, it gives itself away with a reset.
            suspect = worker.has_ended(size) or self._count > CHUNK
            if suspect and theirs == header and worker.sent < 0 < size:
                worker.push(header[worker.sent :])


class WorkerReducer(Reducer):
    """Sends its frame to the coordinator, and takes the sum in return."""

    def _reduce_whole(self, source: Floats, deadline: Deadline) -> Floats:
        coordinator, inbox, outbox = self._peers[0], self._inbox, self._outbox
        outbox.values[...] = source
        coordinator.write(outbox.raw, deadline)
        coordinator.read_matching(inbox.raw, inbox.header, deadline)
        return inbox.values

    def _reduce_streaming(self, source: Floats, result: Floats, deadline: Deadline) -> None:
        coordinator = self._peers[0]
        header = encode_word(source.size)
        outgoing, incoming = payload_of(source), payload_of(result)
        coordinator.write(header, deadline)
        # If this process dies now, the news must not queue behind the rest of its frame.
        self._reset_on_close(True)
        poller = select.poll()
        while (sent := coordinator.sent) < len(outgoing):
            deadline.check(coordinator)
            # Reading stays behind writing, since the two may share one buffer.
            may_read = coordinator.received < sent
            poller.register(coordinator.sock, POLLOUT | POLLIN * may_read)
            for _, events in poller.poll(TICK_MS):
                if events != POLLOUT and may_read:
                    self._pull_sum(header, incoming[:sent])
                if events != POLLIN:
                    coordinator.push(outgoing[sent : sent + CHUNK_SIZE])
        while coordinator.received < len(incoming):
            deadline.check(coordinator)
            if coordinator.poll_readable(TICK_MS):
                self._pull_sum(header, incoming)
        self._reset_on_close(False)

    def _pull_sum(self, header: bytes, payload: memoryview) -> None:
        coordinator, theirs = self._peers[0], self._inbox.raw[:WORD_SIZE]
        if coordinator.received >= 0:
            coordinator.pull(payload[coordinator.received :])
            return
        coordinator.pull(theirs[coordinator.received :])
        if coordinator.received == 0 and theirs != header:
            raise length_mismatch(header, theirs, coordinator)

    def _reset_on_close(self, enabled: bool) -> None:
        with contextlib.suppress(OSError):  # a broken socket is for a read or write to report
            sockets.reset_on_close(self._peers[0].sock, enabled)
