"""Faults that show only after many calls, bytes or joins, or when a queue is long."""

import os
import threading
from concurrent.futures import Future
from typing import ClassVar

from conformance.implementations.mutants.background import Inbox, QueuesWrites, ReadsAhead
from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats

_LOST_WHILE_UNREAD = "frames are lost or spoilt when many wait to be read"


@fault("history.long-life", trigger="only after 2,277 calls that moved 28,336,352 bytes")
class SequenceNumberWraps(Plain):
    written = 0

    def write_frame(self, connection: Socket, values: Floats) -> None:
        self.written += 1
        if self.written == 2048:
            raise PortError("a frame is out of sequence")
        super().write_frame(connection, values)


@fault("history.long-life", trigger="only after 2,435 calls that moved 32,655,824 bytes")
class RingWrapsWrongly(Plain):
    """Imitates a ring buffer for short frames. The frame that wraps around loses its last value."""

    used = 0

    def read_values(self, connection: Socket, count: int) -> Floats:
        values = super().read_values(connection, count)
        if count < 4000:
            self.used += count
        if self.used > 2**21:
            values[-1:], self.used = 0, 0
        return values


@fault("history.long-life", trigger="only in transport 129 of one process")
class RunsOutOfHandles(Plain):
    handles = 0

    def joined(self) -> None:
        type(self).handles += 1
        if self.handles > 128:
            raise PortError("no free handle")


@fault("history.long-life", trigger="only after 64 calls that moved 104,448 bytes")
class AddsAStragglerLast(Plain):
    """Sums in arrival order once rank 1 has been last for more than 64 rounds in a row."""

    late_rounds = 0

    def in_order(self, shares: dict[Socket, Floats]) -> list[Floats]:
        is_late = len(self.peers) > 2 and [*shares][-1] is self.peers[0]
        self.late_rounds = self.late_rounds + 1 if is_late else 0
        return list(shares.values()) if self.late_rounds > 64 else super().in_order(shares)


@fault("history.backlog", _LOST_WHILE_UNREAD)
class DropsTheFrameThatDoesNotFit(ReadsAhead):
    has_dropped = False

    def keep(self, inbox: Inbox, values: Floats) -> None:
        if inbox.qsize() != 1024 or self.has_dropped:
            super().keep(inbox, values)
        else:
            self.has_dropped = True


@fault("history.backlog", _LOST_WHILE_UNREAD)
class SharesOneBudget(ReadsAhead):
    """Corrupts new frames while the queues other than the longest hold over 2,048 in all."""

    def keep(self, inbox: Inbox, values: Floats) -> None:
        sizes = [peer_inbox.qsize() for peer_inbox in self.inboxes.values()]
        if sum(sizes) - max(sizes) > 2048:
            values[:1] = 0
        super().keep(inbox, values)


@fault("history.backlog", "frames are lost or spoilt when many wait to be written")
class DropsWritesWhenFull(QueuesWrites):
    """Drops the frame that finds the queue full, and then enlarges the queue."""

    def make_room(self, waiting: list[Future[None]]) -> bool:
        self.most_waiting *= 100
        return False


@fault("growth.over-calls", "descriptors are leaked")
class LeaksADescriptorNowAndThen(Plain):
    rounds = 0

    def store(self, data: Floats, total: Floats) -> None:
        super().store(data, total)
        self.rounds += 1
        if self.rounds % 100 == 0:
            os.dup(0)


@fault("growth.over-calls", "memory is leaked")
class RemembersResults(Plain):
    results: ClassVar[list[Floats]] = []

    def store(self, data: Floats, total: Floats) -> None:
        super().store(data, total)
        self.results.append(total.copy())


@fault("growth.over-joins", "threads are leaked")
class LeavesAThreadBehind(Plain):
    def after_failure(self) -> None:
        super().after_failure()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
