"""Decides when a call may use a transport's connections, and closes them safely."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline
from tcpreduce.errors import TransportError
from tcpreduce.turn import Turn

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class Lifecycle:
    """Runs calls, and ends every connection once a call has failed.

    A signal handler may raise anywhere, even in the clean-up after another exception, so safety
    must not depend on clean-up. A call therefore claims its streams before it moves a byte. It
    releases them only when it has succeeded, or when the transport is marked as ended.

    Ending has two steps. First the streams are ended, which tells the peers, and running calls are
    cancelled. The last call to return then closes the sockets, because a descriptor that is closed
    under a running thread could be reused for another file.
    """

    def __init__(self, connections: Sequence[Connection], timeout: float | None) -> None:
        self._connections = connections
        self._timeout = timeout
        self._running: dict[Deadline, Turn | None] = {}
        # Deadlines are reused, because making one would slow a small round.
        self._spare_deadlines: list[Deadline] = []
        # This is the first error, or a message if something else ended the transport.
        self._ended_by: BaseException | str | None = None
        # The lock is reentrant because a signal handler may call close().
        self._lock = threading.RLock()
        _lifecycles.add(self)

    def run(
        self,
        call: Callable[[Argument, Deadline], Result],
        argument: Argument,
        turn: Turn | None = None,
    ) -> Result:
        """Return `call(argument, deadline)`.

        A call that uses one direction of one connection waits for its `turn` there. A call with no
        turn is collective, and must not overlap any other call.

        After this returns, the caller must not call a function or loop, because Python runs signal
        handlers at those points. A handler's exception would then make a finished call look failed
        while the transport stays usable.
        """
        try:
            deadline = self._spare_deadlines.pop()
            deadline.restart()
        except IndexError:
            deadline = Deadline(self._timeout)
        running = self._running
        try:
            # Each call registers itself before it looks for others, so no overlap goes unseen.
            running[deadline] = turn
            if self._ended_by is None and (len(running) == 1 or all(running.copy().values())):
                if turn is None:
                    result = call(argument, deadline)
                else:
                    turn.take(deadline)
                    result = call(argument, deadline)
                    # After an error the turn stays taken, or the next call would start inside a
                    # frame.
                    turn.give_up()
                del running[deadline]
                self._spare_deadlines += (deadline,)
                if self._ended_by is not None:
                    self._wind_down()
                return result
            del running[deadline]
        except BaseException as error:
            if self._ended_by is None:
                self._ended_by = error
            running.pop(deadline, None)
            self._wind_down()
            # A later TransportError only reflects the shutdown, so `_refuse` reports the first
            # cause in its place.
            if self._ended_by is error or not isinstance(error, TransportError):
                raise
        self._refuse()

    def close(self) -> None:
        if self._ended_by is None:
            self._ended_by = "the transport is closed"
        self._wind_down()

    def disown(self) -> None:
        """In a forked child, forget the connections without touching the parent's streams."""
        self._lock = threading.RLock()
        self._connections = ()
        self._ended_by = "the transport belongs to the process that this one was forked from"

    def _refuse(self) -> NoReturn:
        """Raise the error for a call that overlaps another, or that finds the transport ended."""
        cause = self._ended_by
        if cause is None:
            raise TransportError(
                "a collective call needs exclusive use of the transport, but another thread is "
                "using it or an earlier call was cut short"
            )
        self._wind_down()
        if isinstance(cause, str):
            raise TransportError(cause) from None
        text = str(cause) if isinstance(cause, TransportError) else repr(cause)
        raise TransportError(f"the transport was closed by an earlier error: {text}") from cause

    def _wind_down(self) -> None:
        """End the streams, cancel the running calls, and close the sockets if none is running.

        Every later call repeats this, in case a signal interrupted it.
        """
        with self._lock:
            for connection in self._connections:
                connection.end_stream()
            for deadline in self._running.copy():
                deadline.is_cancelled = True
            if not self._running:
                for connection in self._connections:
                    connection.close()
                self._connections = ()


def _disown_all() -> None:
    for lifecycle in list(_lifecycles):
        lifecycle.disown()


_lifecycles: weakref.WeakSet[Lifecycle] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
