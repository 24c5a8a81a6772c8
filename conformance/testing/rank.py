"""The main program of a rank: join, repeat the test's set-up, call the function, report and exit.

Once the test's patches are in force, this module must call only functions that they cannot reach.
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

# coverage.py and the formatting of tracebacks call these modules, and may need them unpatched.
_PATCHES = LibraryPatches(
    *("builtins", "linecache", "os", "pathlib", "posixpath", "random", "socket", "threading"),
    *("tokenize", "traceback"),
)


def main(orders: tuple[bytes, RankAssignment], channel: int, stack_file: int) -> None:
    stacks.dump_on_signals(stack_file)
    # The streams are unbuffered, so that a rank that is killed loses no output.
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    packed, assignment = orders
    surroundings, job = loads(packed)
    _Rank(surroundings, job, assignment, _KeeperChannel(channel, assignment.number)).run()


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


class _Rank:
    def __init__(
        self,
        surroundings: Surroundings,
        job: RankJob,
        assignment: RankAssignment,
        keeper: "_KeeperChannel",
    ) -> None:
        self._surroundings, self._job = surroundings, job
        self._assignment, self._keeper = assignment, keeper
        self._problems = _ProblemCollector()
        self._mock_calls: Callable[[Any], list[Any]] = lambda _: []
        surroundings.enter(assignment)
        internals.explain_with(keeper.explain)
        self._measurement = RankCoverage(job.coverage)

    def run(self) -> None:
        pid = posix.getpid()
        with ExitStack() as joined:
            try:
                outcome = _returned(self._call(joined.enter_context(self._join())))
            except BaseException as error:
                if posix.getpid() != pid:
                    raise
                outcome = self._outcome_of(error)
            # A child that the function forked also gets here, and must not report as the rank.
            if posix.getpid() != pid:
                return
            self._problems.has_function_ended = True
            if outcome.ending is not RankEnding.RETURNED:
                # After a failure, the keeper may stop this rank before it can exit.
                shutdown.flush_files()
                self._send_records()
            # Report before the transport closes, so that the keeper learns of a failure before the
            # peers' failures that follow from it.
            self._keeper.ask(outcome)
        shutdown.finish_work()
        self._send_records()
        errors = [*parcel.refusals, *self._problems.errors]
        if errors and outcome.ending is not RankEnding.FAILED:
            self._keeper.ask(self._outcome_of(errors[0]))
        shutdown.drop_modules([name for name in self._surroundings.sources if is_examined(name)])
        shutdown.leave()

    def _join(self) -> TcpTransport:
        # The transport gets no timeouts: the keeper has the deadline, and shows the stacks then.
        address, size = self._assignment.address, self._assignment.size
        if number := self._assignment.number:
            return TcpTransport.worker(address, number, size, join_timeout=None, timeout=None)
        return TcpTransport.coordinator(address, size, join_timeout=None, timeout=None)

    def _call(self, transport: TcpTransport) -> object:
        # A worker's join returns once it connects. It must not end before the others have joined.
        transport.barrier()
        # The caller has already shown the warnings that these imports give.
        warnings.simplefilter("ignore")
        call, put_in_force, calls = parcel.unpack_parcel(self._job.parcel)
        self._mock_calls = calls.new_calls
        self._surroundings.filter_warnings()
        self._problems.install()
        put_in_force()
        self._keeper.tell(Ready())
        value = call.function(transport, *call.args, **call.kwargs)
        if isawaitable(value) or isgenerator(value) or isasyncgen(value):
            raise TypeError(f"the function returned {value!r}, whose body a rank does not run")
        for error in (*parcel.refusals, *self._problems.errors):
            raise error
        return value

    def _outcome_of(self, error: BaseException) -> Outcome:
        failed_at = time.monotonic()
        with warnings.catch_warnings(action="ignore"):
            with suppress(Exception):
                return outcome_of(error, failed_at, self._job.preferences)
            # A patch may have broken the formatting. Lifting the patches is the last resort,
            # because the rank's other threads lose them too.
            with _PATCHES.lifted():
                return outcome_of(error, failed_at, self._job.preferences)

    def _send_records(self) -> None:
        covered = {}
        if self._measurement.is_running:
            with _PATCHES.lifted():
                covered = self._measurement.so_far()
        self._keeper.tell(Records(self._problems.warnings, covered, self._mock_calls(pack)))


def _returned(value: object) -> Outcome:
    now = time.monotonic()
    try:
        return Outcome(RankEnding.RETURNED, now, "returned", payload=pack(value))
    except Exception as error:
        problem = f"returned a {type(value).__name__} that cannot cross back to the caller: {error}"
        return Outcome(RankEnding.FAILED, now, problem)


class _KeeperChannel:
    """A rank's channel to the keeper, which all of the rank's threads may use."""

    def __init__(self, descriptor: int, number: int) -> None:
        self._channel = Channel(descriptor, descriptor)
        self._number = number
        self._lock = threading.Lock()
        # If a forked child kept the channel open, the keeper would learn late of this rank's death.
        posix.register_at_fork(after_in_child=self._channel.close)

    def tell(self, message: Ready | Records) -> None:
        with self._lock:
            self._channel.send(message)

    def ask(self, message: DiffRequest | Outcome) -> Any:
        with self._lock:
            self._channel.send(message)
            return self._channel.receive()

    def explain(self, operator: str, left: object, right: object) -> str | None:
        """Ask the caller for a failed assert's diff. Return None if no diff can be had."""
        if not self._channel.is_closed:
            with suppress(Exception):
                diff: str | None = self.ask(
                    DiffRequest(self._number, operator, pack((left, right)))
                )
                return diff
        return None


class _ProblemCollector:
    """Collects a rank's warnings, and the errors of its threads, finalizers and exit handlers."""

    def __init__(self) -> None:
        self.warnings: list[ShownWarning] = []
        self.errors: list[BaseException] = []
        self.has_function_ended = False

    def install(self) -> None:
        warnings.showwarning = self._keep
        threading.excepthook = self._thread_failed
        sys.unraisablehook = self._unraisable
        # This filter goes last, so that a user's own filter for the warning wins.
        category = pytest.PytestUnhandledThreadExceptionWarning
        warnings.filterwarnings("error", category=category, append=True)

    def _keep(self, message: object, category: type[Warning], *location: Any, **_: Any) -> None:
        with suppress(Exception):
            self.warnings.append(ShownWarning(str(message), pack(category), *location[:2]))

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        # A daemon thread that waits for a peer gets an error when either rank ends. That error is
        # not a failure.
        expected = TransportError if self.has_function_ended else PeerClosedError
        is_expected = isinstance(failure.exc_value, expected)
        if failure.exc_type is SystemExit or (
            is_expected and getattr(failure.thread, "daemon", False)
        ):
            return
        self._warn(pytest.PytestUnhandledThreadExceptionWarning, failure)

    def _unraisable(self, failure: Any) -> None:
        """Treat an exit handler's exception as a failure, and a finalizer's as a warning."""
        if "atexit" not in (failure.err_msg or ""):
            self._warn(pytest.PytestUnraisableExceptionWarning, failure)
        elif failure.exc_type is not SystemExit:
            self.errors.append(failure.exc_value)

    def _warn(self, category: type[Warning], failure: Any) -> None:
        lines = traceback.format_exception(failure.exc_value)
        try:
            warnings.warn(category("".join([lines[-1], "\n", *lines])), stacklevel=1)
        except category as error:
            # The warning's text already has the traceback.
            error.__suppress_context__ = True
            self.errors.append(error)
