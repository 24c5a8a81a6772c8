"""When a transport's connections may be used, and who closes them."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline
from tcpreduce.errors import TransportError

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class Lifecycle:
    """Runs calls, and ends every connection once one of them has failed.

    Ending has two steps. First the streams are ended, which tells the peers, and running calls
    are cancelled. Closing the sockets is left to the last call out, because a descriptor closed
    under a running thread could be reused for some other file.
    """

    def __init__(self, connections: Sequence[Connection], timeout: float | None) -> None:
        self._connections = connections
        self._timeout = timeout
        self._running: dict[Deadline, bool] = {}  # whether each call is exclusive
        self._spare_deadlines: list[Deadline] = []  # a new one would slow a small round
        self._ended_because: str | None = None
        self._cause: BaseException | None = None
        self._lock = threading.RLock()  # reentrant: a signal handler may call close()
        _lifecycles.add(self)

    def run(
        self,
        call: Callable[[Argument, Deadline], Result],
        argument: Argument,
        exclusive: bool = False,
    ) -> Result:
        """Return `call(argument, deadline)`. An exclusive call may overlap no other."""
        try:
            deadline = self._spare_deadlines.pop()
            deadline.restart()
        except IndexError:
            deadline = Deadline(self._timeout)
        running = self._running
        try:
            # Each call signs in before it looks for others, so no overlap goes unseen.
            running[deadline] = exclusive
            if self._ended_because is not None:
                raise TransportError(self._ended_because) from self._cause
            if len(running) > 1 and any(running.copy().values()):
                raise TransportError(
                    "another thread is using this transport, and a collective call needs it alone"
                )
            try:
                return call(argument, deadline)
            except BaseException as error:
                reason = f"the transport was closed by an earlier error: {_describe(error)}"
                if not self._end(reason, error) and isinstance(error, TransportError):
                    # This call only saw the shutdown. The peer is not to blame.
                    raise TransportError(self._ended_because) from self._cause
                raise
        finally:
            running.pop(deadline, None)
            self._spare_deadlines.append(deadline)
            if self._ended_because is not None:
                self._close_if_idle()

    def close(self) -> None:
        self._end("the transport is closed", None)
        self._close_if_idle()

    def disown(self) -> None:
        """In a forked child, forget the connections without touching the parent's streams."""
        self._lock = threading.RLock()
        self._connections = ()
        self._ended_because = "the transport belongs to the process that this one was forked from"

    def _end(self, reason: str, cause: BaseException | None) -> bool:
        """End the streams and cancel the calls. Return False if that had already happened."""
        with self._lock:
            if self._ended_because is not None:
                return False
            self._cause, self._ended_because = cause, reason
            for connection in self._connections:
                connection.end_stream()
            for deadline in self._running.copy():
                deadline.is_cancelled = True
            return True

    def _close_if_idle(self) -> None:
        with self._lock:
            if not self._running:
                for connection in self._connections:
                    connection.close()
                self._connections = ()


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, TransportError) else repr(error)


def _disown_all() -> None:
    for lifecycle in list(_lifecycles):
        lifecycle.disown()


_lifecycles: weakref.WeakSet[Lifecycle] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
