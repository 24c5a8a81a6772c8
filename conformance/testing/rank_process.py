"""The keeper's handle on one rank: its process, its messages and its output."""

import os
import signal
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait

from conformance.system.fork_server import ForkServer
from conformance.system.processes import reaper
from conformance.system.reaper import kill_group
from conformance.testing.messages import (
    Channel,
    DiffRequest,
    Order,
    Outcome,
    RankAssignment,
    RankEnding,
    RankReport,
    Ready,
    Records,
)
from conformance.testing.stacks import Stacks

_MOST_BYTES_SHOWN = 2**16


class RankProcess:
    def __init__(
        self, order: Order, assignment: RankAssignment, server: ForkServer, cleanup: ExitStack
    ) -> None:
        self.number = assignment.number
        self.is_ready = self.awaits_release = self.has_exited = False
        self.outcome: Outcome | None = None
        self._records = Records()
        self.output, self._dump = OutputFile(), OutputFile()
        cleanup.enter_context(self.output.file)
        cleanup.enter_context(self._dump.file)
        keeper_end, child_end = socket.socketpair()
        descriptor = keeper_end.detach()
        self._channel = Channel(descriptor, descriptor)
        cleanup.callback(self._channel.close)
        with child_end, open(os.devnull, "rb") as devnull:  # noqa: PTH123
            files = devnull, self.output.file, self.output.file, child_end, self._dump.file
            descriptors = [file.fileno() for file in files]
            self.child = server.fork(order.module, (order.job, assignment), descriptors)
        cleanup.callback(self._dispose)
        reaper().watch_group(self.child.pid)
        self._last_seen = time.monotonic()

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that become readable when `check` has work to do."""
        if self._channel.is_closed:
            return [self.child.sentinel]
        return [self.child.sentinel, self._channel.fileno()]

    def check(self, caller: Channel) -> None:
        """Handle the messages that the rank has sent, and its exit if it has exited."""
        now, status = time.monotonic(), self.child.poll()
        while not self._channel.is_closed and wait([self._channel.fileno()], 0):
            try:
                message = self._channel.receive()
            except (EOFError, OSError):
                self._channel.close()
            else:
                self._take(message, caller)
        if status is None and not self._channel.is_closed:
            self._last_seen = now
        if status is not None:
            self.has_exited = True
            if status or self.outcome is None:
                self._fail(RankEnding.DIED, _describe_exit(status, is_early=self.outcome is None))

    def tell(self, answer: str | None) -> None:
        if not self._channel.is_closed:
            with suppress(OSError):
                self._channel.send(answer)

    def release(self) -> None:
        """Let the rank close its transport and exit. It waits for this after sending an outcome."""
        self.awaits_release = False
        self.tell(None)

    def record_stacks(self) -> None:
        """Record that the keeper stopped this rank, with the stacks that the rank has dumped."""
        self._fail(RankEnding.STILL_RUNNING, "was still running")

    def report(self) -> RankReport:
        assert self.outcome is not None
        return RankReport(self.number, self.outcome, self._records, self.output.tail())

    def _take(self, message: Ready | DiffRequest | Records | Outcome, caller: Channel) -> None:
        if isinstance(message, Ready):
            self.is_ready = True
        elif isinstance(message, DiffRequest):
            caller.send(message)
        elif isinstance(message, Records):
            self._records = message
        else:
            self.outcome, self.awaits_release = message, True

    def _fail(self, ending: RankEnding, summary: str) -> None:
        """Record an ending that the keeper saw, unless the rank's own outcome explains more."""
        if self.outcome is not None:
            if self.outcome.ending is RankEnding.FAILED:
                return
            if self.outcome.ending is RankEnding.LOST_PEER and ending is RankEnding.STILL_RUNNING:
                return
            summary += " after its function had ended"
        stacks = Stacks(self._dump.tail())
        text, is_in_transport = str(stacks), stacks.is_in_transport
        # An exit status arrives late, so a death is dated when the rank was last seen alive. That
        # puts it before the failures that it causes.
        self.outcome = Outcome(ending, self._last_seen, summary, text, text, None, is_in_transport)

    def _dispose(self) -> None:
        kill_group(self.child.pid)
        # The rank may not have made its process group yet.
        self.child.kill()
        self.child.wait()
        reaper().release_group(self.child.pid)


def _describe_exit(status: int, *, is_early: bool) -> str:
    if status >= 0:
        return f"exited{' early,' if is_early else ''} with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


class OutputFile:
    """A temporary file that a rank writes to. A pipe could fill up and block the rank."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._echoed = 0

    def tail(self) -> str:
        size = self._size()
        start = max(0, size - _MOST_BYTES_SHOWN)
        text = _decode(os.pread(self.file.fileno(), size - start, start))
        return f"[{start} earlier bytes are left out]\n{text}" if start else text

    def new_lines(self, prefix: str, *, is_final: bool) -> str:
        """Return the lines since the last call. Hold back an unfinished line unless `is_final`."""
        new = os.pread(self.file.fileno(), max(0, self._size() - self._echoed), self._echoed)
        if not is_final:
            new = new[: new.rfind(b"\n") + 1]
        self._echoed += len(new)
        return "".join(f"{prefix}{line}\n" for line in _decode(new).splitlines())

    def _size(self) -> int:
        return os.fstat(self.file.fileno()).st_size


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")
