"""Detects the failure of any worker while the coordinator waits for another."""

import select
from collections.abc import Sequence

from tcpreduce.buffers import CHUNK
from tcpreduce.connection import FRAME_START, Connection
from tcpreduce.deadline import Deadline
from tcpreduce.sockets import ENDED
from tcpreduce.wire import ELEMENT_SIZE, WORD_SIZE, encode_word, length_mismatch


class Watch:
    """Inspects the workers on each tick. It skips those with no socket event, to stay cheap."""

    def __init__(self, workers: Sequence[Connection]) -> None:
        self._workers = workers
        self._by_descriptor = {worker.sock.fileno(): worker for worker in workers}

    def start_round(self, count: int, reply_count: int, deadline: Deadline) -> None:
        """Watch a round in which each worker sends `count` elements and gets `reply_count`."""
        for worker in self._workers:
            worker.sent = worker.received = FRAME_START
        self._count, self._reply_count = count, reply_count
        self._poller: select.poll | None = None  # Most rounds end before a tick needs the poller.
        deadline.on_tick = self._check

    def _check(self, awaited: object) -> None:
        if not self._poller:
            self._poller = select.poll()
            for descriptor in self._by_descriptor:
                self._poller.register(descriptor, select.POLLIN | ENDED)
        for descriptor, _ in self._poller.poll(0):
            worker = self._by_descriptor[descriptor]
            if worker.sent == self._reply_count * ELEMENT_SIZE:
                self._poller.unregister(descriptor)
            elif worker is not awaited:
                self._poller.modify(descriptor, self._inspect(worker))

    def _inspect(self, worker: Connection) -> int:
        """Raise if the worker has failed. Otherwise return the events to poll for next."""
        header = encode_word(self._count)
        their_header = worker.peek_header() if worker.received == FRAME_START else header
        if len(their_header) == WORD_SIZE and their_header != header:
            raise length_mismatch(header, their_header, worker)
        has_ended = worker.has_ended(self._count * ELEMENT_SIZE)
        if their_header != header:
            return select.POLLIN | ENDED
        # A dead worker looks like one that has half-closed, or the end of its stream is stuck
        # behind a long frame. So send the start of the reply early: a dead worker's kernel answers
        # with a reset.
        if (has_ended or self._count > CHUNK) and worker.sent == FRAME_START:
            reply = encode_word(self._reply_count)
            # An empty reply is only its header, so hold a byte back to leave the frame unfinished.
            worker.push(reply if self._reply_count else reply[:-1])
        return select.POLLHUP if has_ended else ENDED
