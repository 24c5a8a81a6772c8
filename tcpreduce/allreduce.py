"""One round of the all-reduce, at the coordinator and at a worker.

An array of up to `CHUNK` elements travels whole, in one write and usually one read. A longer array
is streamed: the first sums go back while later values still arrive.
"""

import abc
import contextlib
import select
from collections.abc import Sequence
from select import POLLIN, POLLOUT

from tcpreduce import sockets
from tcpreduce.arithmetic import Adder
from tcpreduce.arrays import has_wire_layout
from tcpreduce.buffers import CHUNK, CHUNK_SIZE, FrameBuffer, Scratch
from tcpreduce.connection import FRAME_START, Connection, write_to_all
from tcpreduce.deadline import TICK_MS, Deadline
from tcpreduce.overlap import overlaps_partly
from tcpreduce.spin import Spinner
from tcpreduce.watch import Watch
from tcpreduce.wire import (
    ELEMENT_SIZE,
    WORD_SIZE,
    Floats,
    encode_word,
    length_mismatch,
    payload_of,
)


class Reducer(abc.ABC):
    """Runs rounds, choosing buffers so that the caller's array changes only after success."""

    def __init__(
        self, peers: Sequence[Connection], scratch: Scratch, spinner: Spinner | None
    ) -> None:
        self._peers = peers
        self._scratch = scratch
        self._spinner = spinner
        self._inbox = FrameBuffer()
        self._outbox = FrameBuffer()

    def reduce(self, source: Floats, deadline: Deadline, out: Floats | None = None) -> None:
        """Sum `source` in place, or into `out`, which a failure may leave half written."""
        if not self._peers:
            # Assignment in numpy goes wrong between some arrays that overlap.
            result = source.copy() if out is not None and overlaps_partly(source, out) else source
        elif source.shape == self._outbox.shape:
            result = self._reduce_whole(source, deadline)
        elif source.size <= CHUNK:
            self._inbox.resize(source.shape, source.size)
            self._outbox.resize(source.shape, source.size)
            result = self._reduce_whole(source, deadline)
        else:
            if out is None or not has_wire_layout(out) or overlaps_partly(source, out):
                result = self._scratch.like(source)
            else:
                result = out
            values = source
            if not has_wire_layout(source):
                result[...] = source
                values = result
            self._reduce_streaming(values.ravel(), result.ravel(), deadline)
        # This copies nothing if the result is already in place.
        (source if out is None else out)[...] = result

    @abc.abstractmethod
    def _reduce_whole(self, source: Floats, deadline: Deadline) -> Floats:
        """Return the sum, held in the inbox or the outbox, which have the shape of `source`."""

    @abc.abstractmethod
    def _reduce_streaming(self, source: Floats, result: Floats, deadline: Deadline) -> None:
        """Stream the sum of `source` into `result`, which may be the same array.

        Both arrays are flat, contiguous and little-endian.
        """


class CoordinatorReducer(Reducer):
    """Adds the workers' frames in rank order, and sends each of them the sum."""

    def __init__(
        self, peers: Sequence[Connection], scratch: Scratch, spinner: Spinner | None
    ) -> None:
        super().__init__(peers, scratch, spinner)
        self._watch = Watch(peers)
        self._adder = Adder()

    def _reduce_whole(self, source: Floats, deadline: Deadline) -> Floats:
        workers, inbox, outbox = self._peers, self._inbox, self._outbox
        self._watch.start_round(source.size, source.size, deadline)
        add = self._adder.for_this_thread()
        for worker in workers:
            worker.read_whole(inbox, self._spinner, deadline)
            source = add(source, inbox.values, outbox.values)
        write_to_all(workers, outbox.raw, FRAME_START, deadline)
        return outbox.values

    def _reduce_streaming(self, source: Floats, result: Floats, deadline: Deadline) -> None:
        workers = self._peers
        self._watch.start_round(source.size, source.size, deadline)
        header = encode_word(source.size)
        for worker in workers:
            worker.read_matching(memoryview(bytearray(WORD_SIZE)), header, deadline)
        write_to_all(workers, memoryview(header), FRAME_START, deadline)

        payload = payload_of(result)
        add = self._adder.for_this_thread()
        for start in range(0, source.size, CHUNK):
            partial, total = source[start : start + CHUNK], result[start : start + CHUNK]
            addend = self._inbox.chunk[: total.size]
            space = payload_of(addend)
            for worker in workers:
                worker.read(space, deadline)
                partial = add(partial, addend, total)
            # Do not wait to write, because a worker may not read until it has sent its whole frame.
            summed = payload[: (start + total.size) * ELEMENT_SIZE]
            for worker in workers:
                worker.push(summed[worker.sent :])
        write_to_all(workers, payload, 0, deadline)


class WorkerReducer(Reducer):
    """Sends this worker's frame to the coordinator, and receives the sum."""

    def _reduce_whole(self, source: Floats, deadline: Deadline) -> Floats:
        coordinator, inbox, outbox = self._peers[0], self._inbox, self._outbox
        outbox.values[...] = source
        coordinator.sent = coordinator.received = FRAME_START
        if (size := coordinator.push(outbox.raw)) < outbox.size:
            # A coordinator that has failed may end its stream without unblocking this write.
            deadline.on_tick = lambda _: coordinator.has_ended(outbox.values.nbytes)
            coordinator.write(outbox.raw[size:], deadline)
        coordinator.read_whole(inbox, self._spinner, deadline)
        return inbox.values

    def _reduce_streaming(self, source: Floats, result: Floats, deadline: Deadline) -> None:
        coordinator = self._peers[0]
        coordinator.sent = coordinator.received = FRAME_START
        header = encode_word(source.size)
        outgoing, incoming = payload_of(source), payload_of(result)
        coordinator.write(header, deadline)
        # If this process dies, a reset reaches the coordinator at once. An orderly end of the
        # stream would queue behind the unsent part of the frame.
        self._reset_on_close(True)
        poller = select.poll()
        while (sent := coordinator.sent) < len(outgoing):
            deadline.check(coordinator)
            # Reading stays behind writing, since the two may share one buffer.
            may_read = coordinator.received < sent
            poller.register(coordinator.sock, (POLLOUT | POLLIN) if may_read else POLLOUT)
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
        """Read what has arrived of the sum's frame, and check its header once that is complete."""
        coordinator, their_header = self._peers[0], self._inbox.raw[:WORD_SIZE]
        if coordinator.received >= 0:
            coordinator.pull(payload[coordinator.received :])
            return
        coordinator.pull(their_header[coordinator.received :])
        if coordinator.received == 0 and their_header != header:
            raise length_mismatch(header, their_header, coordinator)

    def _reset_on_close(self, enabled: bool) -> None:
        with contextlib.suppress(OSError):  # The next read or write reports a broken socket.
            sockets.reset_on_close(self._peers[0].sock, enabled)
