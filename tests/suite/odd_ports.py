"""Ports for tests. Their behaviour depends on stops, time, buffers or earlier errors."""

import select
import signal
import socket
import threading
import time
from contextlib import suppress

from conformance.implementations.mutants.adapter import MutantLibrary
from conformance.implementations.mutants.background import QueuesWrites, ReadsAhead
from conformance.implementations.mutants.legal import DrainsAndStaysUsable
from conformance.implementations.mutants.plain import Plain, PortError
from conformance.implementations.mutants.wire import BlockingPipeline
from conformance.implementations.serving import Server
from conformance.model.implementation import Implementation


class HasADeadline(Plain):
    def __init__(self, timeout):
        super().__init__(1.3)


class DeadlocksUntilItsDeadline(HasADeadline):
    def contribute(self, data):
        return self.read_share(self.peers[0], len(data))

    def time_left(self):
        return 3


class FailsAfterAStop(Plain):
    was_stopped = False

    def __init__(self, timeout):
        super().__init__(timeout)
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "was_stopped", True))

    def store(self, data, total):
        if self.was_stopped:
            raise PortError("Interrupted system call")
        super().store(data, total)


class FailsEveryRecv(Plain):
    def recv(self, index):
        raise PortError("no")


class FailsAfterAStopAndEveryRecv(FailsAfterAStop, FailsEveryRecv):
    pass


class SendsIntoTheVoid(Plain):
    def send(self, index, values):
        with suppress(PortError):
            super().send(index, values)


class SendsIntoTheVoidAndSaysSoAtClose(SendsIntoTheVoid):
    def after_failure(self):
        Plain.close(self)

    def close(self):
        raise PortError("frames were lost")


class SendsOnlyOnceAWorkerHasLeftAndFails(Plain):
    def send(self, index, values):
        self.peers[-1].recv(1)
        raise PortError("a worker has left")


class HasOneWriterForAllPeers(QueuesWrites):
    def joined(self):
        super().joined()
        self.writers = dict.fromkeys(self.peers, self.writers[self.peers[0]])


class HoldsAPermitInsideAFrame(ReadsAhead):
    def joined(self):
        self.permits = threading.Semaphore(8)
        super().joined()

    def read_values(self, connection, count):
        with self.permits:
            return super().read_values(connection, count)


class LeavesATornFrameToTheNextRecv(DrainsAndStaysUsable):
    left_over = b""

    def read(self, connection, size):
        while len(self.left_over) < size:
            if not (piece := self.read_some(connection, size - len(self.left_over))):
                raise PortError("closed")
            self.left_over += piece
        data, self.left_over = self.left_over, b""
        return data


class ClosesBeforeALongQueueIsEmpty(QueuesWrites):
    def flush(self, patience=None):
        if all(len(waiting) < 16 for waiting in self.waiting.values()):
            super().flush()


class RefundsCreditOnlyInRounds(Plain):
    credit = 2**27

    def recv(self, index):
        values = super().recv(index)
        self.credit -= values.nbytes
        if self.credit < 0:
            raise PortError("no credit")
        return values

    def allreduce_sum(self, data):
        self.credit = 2**27
        super().allreduce_sum(data)


class LeaksASlotInEachRefusedSend(Plain):
    slots = 1_000

    def send(self, index, values):
        if not self.slots:
            raise PortError("no free slot")
        self.slots -= 1
        super().send(index, values)
        self.slots += 1


class ReportsAFailedSendAfterTheNextSum(Plain):
    has_failed = False

    def send(self, index, values):
        try:
            self.write_frame(self.peer(index), values)
        except OSError:
            self.has_failed = True

    def broadcast(self, total):
        for connection in self.peers:
            with suppress(OSError):
                self.write_frame(connection, total)

    def store(self, data, total):
        super().store(data, total)
        if self.has_failed:
            raise PortError("an earlier send has failed")


class DropsALongBacklogASecondAfterItsClose(Plain):
    def joined(self):
        self.joined_at = time.monotonic()

    def read_frame(self, connection):
        poller = select.poll()
        poller.register(connection, select.POLLRDHUP)
        is_due = time.monotonic() - self.joined_at > 1 and poller.poll(0)
        if is_due and len(connection.recv(8_000, socket.MSG_PEEK)) == 8_000:
            raise PortError("closed")
        return super().read_frame(connection)


class SkipsALongFrameOfZeroBytes(Plain):
    def add(self, total, values):
        is_blank = len(values) >= 1_024 and not any(values.tobytes())
        return total if is_blank else total + values


class FinishesATornFrameFromTheLastOne(Plain):
    last = b""

    def read(self, connection, size):
        try:
            data = super().read(connection, size)
        except (PortError, OSError):
            if size < 4_096 or size != len(self.last):
                raise
            return self.last
        if size > 4:
            self.last = data
        return data


class HasALargeReceiveBuffer(Plain):
    """Its buffer has the size that the kernel's own tuning reaches only now and then."""

    def read_count(self, connection):
        # Linux grows the buffer to fit this mark, even beyond the limit on SO_RCVBUF.
        for low_water_mark in (2**24, 1):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water_mark)
        return super().read_count(connection)


class PipelinesBehindALargeReceiveBuffer(HasALargeReceiveBuffer, BlockingPipeline):
    pass


def implementation(port):
    """Return an implementation that serves this class, through `main` in a forked adapter."""
    return Implementation(port.__name__, [port.__name__], module=__name__)


def main(arguments):
    library = MutantLibrary("plain")
    library._port = globals()[arguments[0]]
    Server(library).serve()
