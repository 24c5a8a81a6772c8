"""When a transport's connections may be used, and who closes them."""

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
    """Runs calls, and ends every connection once one of them has failed.

    A signal handler may raise anywhere, even in the clean-up after another exception. So safety
    does not depend on any clean-up: a call blocks the streams that it uses before its first byte,
    and unblocks them only when it has succeeded or the transport is marked as ended.

    Ending has two steps. First the streams are ended, which tells the peers, and running calls
    are cancelled. Closing the sockets is left to the last call out, because a descriptor closed
    under a running thread could be reused for some other file.
    """

    def __init__(self, connections: Sequence[Connection], timeout: float | None) -> None:
        self._connections = connections
        self._timeout = timeout
        self._running: dict[Deadline, Turn | None] = {}
        self._spare_deadlines: list[Deadline] = []  # a new one would slow a small round
        self._ended_by: BaseException | str | None = None  # the first error, or another reason
        self._lock = threading.RLock()  # reentrant: a signal handler may call close()
        _lifecycles.add(self)

    def run(
        self,
        call: Callable[[Argument, Deadline], Result],
        argument: Argument,
        turn: Turn | None = None,
    ) -> Result:
        """Return `call(argument, deadline)`.

        A call that uses one direction of one connection waits for its `turn` there. A call with
        no turn is collective, and may overlap no other.

        Python runs signal handlers only around calls and in loops. Callers must do neither after
        this returns, so that an exception never leaves a finished call on a usable transport.
        """
        try:
            deadline = self._spare_deadlines.pop()
            deadline.restart()
        except IndexError:
            deadline = Deadline(self._timeout)
        running = self._running
        try:
            # Each call signs in before it looks for others, so no overlap goes unseen.
            running[deadline] = turn
            if self._ended_by is None and (len(running) == 1 or all(running.copy().values())):
                if turn is None:
                    result = call(argument, deadline)
                else:
                    turn.take(deadline)
                    result = call(argument, deadline)
                    turn.give_up()  # not after an error: the next call would start inside a frame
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
            # A later TransportError only reflects the shutdown. The peer is not to blame.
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
        cause = self._ended_by
        if cause is None:
            raise TransportError(
                "a collective call needs the transport alone, but another thread is using it "
                "or an earlier call was cut short"
            )
        self._wind_down()
        if isinstance(cause, str):
            raise TransportError(cause) from None
        text = str(cause) if isinstance(cause, TransportError) else repr(cause)
        raise TransportError(f"the transport was closed by an earlier error: {text}") from cause

    def _wind_down(self) -> None:
        """Take both steps of ending. Every later call repeats this, in case it was interrupted."""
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
