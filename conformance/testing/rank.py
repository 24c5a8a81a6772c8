"""The life of one rank: take on the test's set-up, join, call the function, report and exit.

Once the test's patches are in force, this module calls only what they cannot reach.
"""

import io
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from inspect import isasyncgen, isawaitable, isgenerator
from pickle import loads
from typing import Any

import pytest

from conformance.system import shutdown
from conformance.system.unpatched import LibraryPatches, posix, time
from conformance.testing import internals, parcel, stacks
from conformance.testing.error_outcome import outcome_of
from conformance.testing.messages import (
    Channel,
    DiffRequest,
    Outcome,
    RankAssignment,
    RankEnding,
    Ready,
    Records,
    ShownWarning,
)
from conformance.testing.pickling import pack
from conformance.testing.rank_coverage import RankCoverage
from conformance.testing.shapes import is_examined
from conformance.testing.surroundings import RankJob, Surroundings
from tcpreduce import PeerClosedError, TcpTransport, TransportError

# What coverage.py and the rendering of a traceback call.
_PATCHES = LibraryPatches(
    *("builtins", "linecache", "os", "pathlib", "posixpath", "random", "socket", "threading"),
    *("tokenize", "traceback"),
)


def main(orders: tuple[bytes, RankAssignment], channel: int, stack_file: int) -> None:
    stacks.dump_on_signals(stack_file)
    # Unbuffered, so that a rank that is killed loses nothing.
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    surroundings, job = loads(orders[0])
    _Rank(surroundings, job, orders[1], _KeeperChannel(channel, orders[1].number)).live()


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


class _Rank:
    def __init__(
        self,
        surroundings: Surroundings,
        job: RankJob,
        place: RankAssignment,
        keeper: "_KeeperChannel",
    ) -> None:
        self._surroundings, self._job, self._place, self._keeper = surroundings, job, place, keeper
        self._mishaps = _Mishaps()
        self._mock_calls: Callable[[Any], list[Any]] = lambda _: []
        surroundings.enter(place)
        internals.explain_with(keeper.explain)
        self._measurement = RankCoverage(job.coverage)

    def live(self) -> None:
        pid = posix.getpid()
        with ExitStack() as joined:
            try:
                outcome = _returned(self._call(joined.enter_context(self._join())))
            except BaseException as error:
                if posix.getpid() != pid:
                    raise
                outcome = self._outcome_of(error)
            # A process that the function forked does not speak for the rank.
            if posix.getpid() != pid:
                return
            self._mishaps.has_function_ended = True
            if outcome.ending is not RankEnding.RETURNED:
                # It may be stopped before it can exit.
                shutdown.flush_files()
                self._send_records()
            # Before the transport closes, so that the keeper hears of a cause before its effects.
            self._keeper.ask(outcome)
        shutdown.finish_work()
        self._send_records()
        errors = [*parcel.refusals, *self._mishaps.errors]
        if errors and outcome.ending is not RankEnding.FAILED:
            self._keeper.ask(self._outcome_of(errors[0]))
        shutdown.drop_modules([name for name in self._surroundings.sources if is_examined(name)])
        shutdown.leave()

    def _join(self) -> TcpTransport:
        # The keeper has the only deadline, and shows the stacks when it passes.
        number, size, address = self._place.number, self._place.size, self._place.address
        if number:
            return TcpTransport.worker(address, number, size, join_timeout=None, timeout=None)
        return TcpTransport.coordinator(address, size, join_timeout=None, timeout=None)

    def _call(self, transport: TcpTransport) -> object:
        # A worker has joined as soon as it connects, and must not end before the others are in.
        transport.barrier()
        # What the imports warn of, the caller has already been told.
        warnings.simplefilter("ignore")
        call, put_in_force, calls = parcel.unpack_parcel(self._job.parcel)
        self._mock_calls = calls.new_calls
        self._surroundings.filter_warnings()
        self._mishaps.install()
        put_in_force()
        self._keeper.tell(Ready())
        value = call.function(transport, *call.args, **call.kwargs)
        if isawaitable(value) or isgenerator(value) or isasyncgen(value):
            raise TypeError(f"the function returned {value!r}, whose body a rank does not run")
        for error in (*parcel.refusals, *self._mishaps.errors):
            raise error
        return value

    def _outcome_of(self, error: BaseException) -> Outcome:
        failed_at = time.monotonic()
        with warnings.catch_warnings(action="ignore"):
            with suppress(Exception):
                return outcome_of(error, failed_at, self._job.preferences)
            # This is the second choice, since other threads lose the patches for that long too.
            with _PATCHES.lifted():
                return outcome_of(error, failed_at, self._job.preferences)

    def _send_records(self) -> None:
        covered = {}
        if self._measurement.is_running:
            with _PATCHES.lifted():
                covered = self._measurement.so_far()
        self._keeper.tell(Records(self._mishaps.warnings, covered, self._mock_calls(pack)))


def _returned(value: object) -> Outcome:
    now = time.monotonic()
    try:
        return Outcome(RankEnding.RETURNED, now, "returned", payload=pack(value))
    except Exception as error:
        problem = f"returned a {type(value).__name__} that cannot cross to the parent: {error}"
        return Outcome(RankEnding.FAILED, now, problem)


class _KeeperChannel:
    def __init__(self, descriptor: int, number: int) -> None:
        self._channel = Channel(descriptor, descriptor)
        self._number = number
        self._lock = threading.Lock()
        # A child that held it open would delay the news of our death.
        posix.register_at_fork(after_in_child=self._channel.close)

    def tell(self, message: Ready | Records) -> None:
        with self._lock:
            self._channel.send(message)

    def ask(self, message: DiffRequest | Outcome) -> Any:
        with self._lock:
            self._channel.send(message)
            return self._channel.receive()

    def explain(self, operator: str, left: object, right: object) -> str | None:
        """With None, the assert shows its operands but no diff."""
        if not self._channel.is_closed:
            with suppress(Exception):
                diff: str | None = self.ask(
                    DiffRequest(self._number, operator, pack((left, right)))
                )
                return diff
        return None


class _Mishaps:
    """Keeps the warnings, and the exceptions that nobody can catch."""

    def __init__(self) -> None:
        self.warnings: list[ShownWarning] = []
        self.errors: list[BaseException] = []
        self.has_function_ended = False

    def install(self) -> None:
        warnings.showwarning = self._keep
        threading.excepthook = self._thread_failed
        sys.unraisablehook = self._unraisable
        # Last, so that a user's own filter for this warning wins.
        category = pytest.PytestUnhandledThreadExceptionWarning
        warnings.filterwarnings("error", category=category, append=True)

    def _keep(self, message: object, category: type[Warning], *place: Any, **_: Any) -> None:
        with suppress(Exception):
            self.warnings.append(ShownWarning(str(message), pack(category), *place[:2]))

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        # A daemon thread that waits for a peer is woken when either of the two ranks ends.
        waking = TransportError if self.has_function_ended else PeerClosedError
        is_woken = isinstance(failure.exc_value, waking)
        if failure.exc_type is SystemExit or (
            is_woken and getattr(failure.thread, "daemon", False)
        ):
            return
        self._warn(pytest.PytestUnhandledThreadExceptionWarning, failure)

    def _unraisable(self, failure: Any) -> None:
        """An exit handler's exception is a failure. A finalizer's is a warning, as in pytest."""
        if "atexit" not in (failure.err_msg or ""):
            self._warn(pytest.PytestUnraisableExceptionWarning, failure)
        elif failure.exc_type is not SystemExit:
            self.errors.append(failure.exc_value)

    def _warn(self, category: type[Warning], failure: Any) -> None:
        lines = traceback.format_exception(failure.exc_value)
        try:
            warnings.warn(category("".join([lines[-1], "\n", *lines])), stacklevel=1)
        except category as error:
            # Its text has the traceback already.
            error.__suppress_context__ = True
            self.errors.append(error)
