"""One rank's process, as its parent sees it."""

import multiprocessing
import os
import pickle
import signal
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from _pytest.assertion import util as assertion_hooks

from conformance.system.fork_server import ForkServer
from conformance.system.processes import reaper
from conformance.system.reaper import kill_group
from conformance.testing.outcome import Comparison, Ending, Job, Outcome, Ready
from conformance.testing.output import Output
from conformance.testing.server import RANK_MODULE
from conformance.testing.stacks import Stacks


class RankProcess:
    def __init__(self, number: int, job: Job, server: ForkServer, cleanup: ExitStack) -> None:
        self.number = number
        self.is_ready = False
        self.outcome: Outcome | None = None
        self.awaits_release = False
        self.output, self._dump = Output(), Output()
        cleanup.enter_context(self.output.file)
        cleanup.enter_context(self._dump.file)
        self._channel, its_channel = multiprocessing.Pipe()
        cleanup.enter_context(closing(self._channel))
        with its_channel, open(os.devnull, "rb") as nothing:  # noqa: PTH123
            files = nothing, self.output.file, self.output.file, its_channel, self._dump.file
            self.child = server.fork(RANK_MODULE, (job, number), [it.fileno() for it in files])
        cleanup.callback(self._dispose)
        reaper().watch_group(self.child.pid)
        self._last_seen = time.monotonic()

    @property
    def news(self) -> list[Any]:
        """What becomes readable when there is something to `check`."""
        return [self.child.sentinel, *([] if self._channel.closed else [self._channel])]

    def check(self) -> None:
        """Answer what the rank has sent, or find that it has died."""
        now, status = time.monotonic(), self.child.poll()
        if not self._channel.closed:
            try:
                while self._channel.poll():
                    self._answer(self._channel.recv())
            except (EOFError, OSError):
                self._channel.close()
            else:
                if status is None:
                    self._last_seen = now
        if self.outcome is None and status is not None:
            # The status comes late. Dated so, a death comes before the failures that it causes.
            self.outcome = self._with_stacks(Ending.DIED, _describe_exit(status))

    def release(self) -> None:
        """Let a rank that has reported close its transport and exit."""
        if self.awaits_release:
            self.awaits_release = False
            with suppress(OSError):
                self._channel.send(None)

    def record_stacks(self) -> None:
        """Once the process has been made to dump them."""
        self.outcome = self._with_stacks(Ending.STILL_RUNNING, "was still running")

    def _answer(self, message: Ready | Comparison | Outcome) -> None:
        if isinstance(message, Ready):
            self.is_ready = True
        elif isinstance(message, Comparison):
            self._channel.send(_explain(message))
        else:
            self.outcome, self.awaits_release = message, True

    def _with_stacks(self, ending: Ending, summary: str) -> Outcome:
        stacks = Stacks(self._dump.tail())
        text, is_in_transport = str(stacks), stacks.is_in_transport
        return Outcome(ending, self._last_seen, summary, text, text, None, is_in_transport)

    def _dispose(self) -> None:
        kill_group(self.child.pid)
        # It may not have made its group yet.
        self.child.kill()
        self.child.wait()
        reaper().release_group(self.child.pid)


def _explain(comparison: Comparison) -> str | None:
    if assertion_hooks._reprcompare is not None:
        with suppress(Exception):
            left, right = pickle.loads(comparison.operands)
            return assertion_hooks._reprcompare(comparison.operator, left, right)
    return None


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited early, with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"
