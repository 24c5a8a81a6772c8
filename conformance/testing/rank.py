"""The life of one rank: take on the test's surroundings, join, call the function and report."""

import ctypes
import inspect
import io
import os
import sys
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import pytest
from _pytest.assertion import util as assertion_hooks

from conformance.testing import stacks
from conformance.testing.crossing import pack, unpack_call
from conformance.testing.exceptions import outcome_of
from conformance.testing.measuring import Measurement
from conformance.testing.outcome import Comparison, Ending, Job, Outcome, Ready, ShownWarning
from tcpreduce import TcpTransport

_LIBC = ctypes.CDLL(None)


def main(orders: tuple[Job, int], channel: int, stack_file: int) -> None:
    job, number = orders
    for descriptor in (channel, stack_file):
        os.set_inheritable(descriptor, False)
    stacks.dump_on_signals(stack_file)
    # Unbuffered, so that a rank that is killed loses nothing.
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    job.surroundings.enter()
    parent, log, pid = _Parent(channel), _WarningLog(), os.getpid()
    assertion_hooks._reprcompare = parent.explain
    measurement = Measurement(job.coverage)
    with ExitStack() as joined:
        try:
            value = _call(job, joined.enter_context(_join(job, number)), parent, log)
            outcome = _returned(value)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            failed_at = time.monotonic()
            warnings.simplefilter("ignore")
            outcome = outcome_of(error, failed_at, job.preferences)
        # A process that the function forked does not speak for the rank.
        if os.getpid() == pid:
            outcome.warnings, outcome.covered = log.shown, measurement.finish()
            # Before the transport closes, so that the parent hears of a cause before its effects.
            parent.ask(outcome)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _join(job: Job, number: int) -> TcpTransport:
    # The parent keeps the only deadline, and shows the stacks when it passes.
    size = job.world_size
    if number:
        return TcpTransport.worker(job.address, number, size, join_timeout=None, timeout=None)
    return TcpTransport.coordinator(job.address, size, join_timeout=None, timeout=None)


def _call(job: Job, transport: TcpTransport, parent: "_Parent", log: "_WarningLog") -> object:
    # A worker has joined as soon as it connects, and must not end before the others are in.
    transport.barrier()
    # What the imports warn of, the parent has already been told.
    warnings.simplefilter("ignore")
    call = unpack_call(job.call)
    job.surroundings.filter_warnings()
    log.install()
    parent.tell(Ready())
    try:
        value = call.function(transport, *call.args, **call.kwargs)
    finally:
        # What C code has printed, since a forked process never flushes that.
        _LIBC.fflush(None)
    if inspect.isawaitable(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise TypeError(f"the function returned {value!r}, whose body a rank does not run")
    if log.errors:
        raise log.errors[0]
    return value


def _returned(value: object) -> Outcome:
    now = time.monotonic()
    try:
        return Outcome(Ending.RETURNED, now, "returned", payload=pack(value))
    except Exception as error:
        problem = f"returned a {type(value).__name__} that cannot cross to the parent: {error}"
        return Outcome(Ending.FAILED, now, problem)


class _Parent:
    def __init__(self, channel: int) -> None:
        self._channel: Connection[Any, Any] = Connection(channel)
        self._lock = threading.Lock()
        # A child that held it open would delay the news of our death.
        os.register_at_fork(after_in_child=self._channel.close)

    def tell(self, message: Ready) -> None:
        with self._lock:
            self._channel.send(message)

    def ask(self, message: Comparison | Outcome) -> Any:
        with self._lock:
            self._channel.send(message)
            return self._channel.recv()

    def explain(self, operator: str, left: object, right: object) -> str | None:
        """With None, the assert shows its operands but no diff."""
        if not self._channel.closed:
            with suppress(Exception):
                diff: str | None = self.ask(Comparison(operator, pack((left, right))))
                return diff
        return None


class _WarningLog:
    """Keeps warnings for the parent. As in pytest, an exception that nobody can catch is one."""

    def __init__(self) -> None:
        self.shown: list[ShownWarning] = []
        self.errors: list[Warning] = []

    def install(self) -> None:
        warnings.showwarning = self._keep
        threading.excepthook = self._thread_failed
        sys.unraisablehook = lambda it: self._warn(pytest.PytestUnraisableExceptionWarning, it)

    def _keep(self, message: object, category: type[Warning], *place: Any, **_: Any) -> None:
        with suppress(Exception):
            self.shown.append(ShownWarning(str(message), pack(category), *place[:2]))

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            self._warn(pytest.PytestUnhandledThreadExceptionWarning, failure)

    def _warn(self, category: type[Warning], failure: Any) -> None:
        lines = traceback.format_exception(failure.exc_value)
        try:
            warnings.warn(category("".join([lines[-1], "\n", *lines])), stacklevel=1)
        except category as error:
            self.errors.append(error)
