"""While one worker keeps the coordinator waiting, look for a failure among the others."""

import select
from collections.abc import Sequence

from tcpreduce.buffers import CHUNK
from tcpreduce.connection import FRAME_START, Connection
from tcpreduce.deadline import Deadline
from tcpreduce.sockets import ENDED
from tcpreduce.wire import ELEMENT_SIZE, WORD_SIZE, encode_word, length_mismatch


class Watch:
    """Looks only at workers that have news, so that a long wait in a large world stays cheap."""

    def __init__(self, workers: Sequence[Connection]) -> None:
        self._workers = workers
        self._by_descriptor = {worker.sock.fileno(): worker for worker in workers}

    def start_round(self, count: int, reply_count: int, deadline: Deadline) -> None:
        """Every worker now owes a frame of `count` elements, and is owed one of `reply_count`."""
        for worker in self._workers:
            worker.sent = worker.received = FRAME_START
        self._count, self._reply_count = count, reply_count
        self._poller: select.poll | None = None  # most rounds are over before the first tick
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
        """Raise if the worker has failed. Otherwise return the events that would be news."""
        header = encode_word(self._count)
        theirs = worker.peek_header() if worker.received == FRAME_START else header
        if len(theirs) == WORD_SIZE and theirs != header:
            raise length_mismatch(header, theirs, worker)
        has_ended = worker.has_ended(self._count * ELEMENT_SIZE)
        if theirs != header:
            return select.POLLIN | ENDED
        # A dead worker looks half-closed, or the end of its stream is stuck behind a long
        # frame. Sent the start of its reply early, it gives itself away with a reset.
        if (has_ended or self._count > CHUNK) and worker.sent == FRAME_START:
            reply = encode_word(self._reply_count)
            worker.push(reply if self._reply_count else reply[:-1])  # never a whole frame
        return select.POLLHUP if has_ended else ENDED
