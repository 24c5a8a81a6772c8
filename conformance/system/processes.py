"""Starts adapter processes, and makes sure that none outlives its test."""

import atexit
import fcntl
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from conformance.model.ending import LEAK, CheckerReport, ProcessEnding
from conformance.model.implementation import Implementation
from conformance.system import measuring
from conformance.system.activity import Activity
from conformance.system.checkers.options import with_checker_options
from conformance.system.descriptors import with_open_descriptors
from conformance.system.fork_server import ForkedChild, ForkServer
from conformance.system.heap import keep_freed_memory
from conformance.system.limits import descriptor_limit
from conformance.system.log import Log
from conformance.system.reaper import (
    MARK_VARIABLE,
    Reaper,
    kill_group,
    kill_marked,
    marked_processes,
)
from conformance.system.unpatched import posix, time

_STOP_SECONDS = 0.5
_REPORT_SECONDS = 5
# Reads are bounded, so that a process that writes without end cannot hold up the suite.
_READ_SIZE, _MOST_READS = 2**18, 8
_serial = itertools.count()
# Cases may run in threads. This lock is held while a child is started, since until its exec the
# child has a copy of every open socket. It also guards the first use of the reaper and fork
# servers.
starting = threading.Lock()


@functools.cache
def reaper() -> Reaper:
    """Return this process's reaper, which is started on first use."""
    started = Reaper()
    atexit.register(started.dismiss)
    return started


@functools.cache
def _fork_server(module: str, is_measured: bool) -> ForkServer:
    """Return the module's own fork server. A shared server's other modules would slow each fork."""
    modules = [module, "coverage"] if is_measured else [module]
    return ForkServer(reaper(), *modules, variables=dict.fromkeys(measuring.VARIABLES))


class AdapterProcess:
    """One adapter, as the leader of a new session, with non-blocking pipes to it."""

    def __init__(self, implementation: Implementation) -> None:
        # This raises the limit on open files, which the adapter inherits.
        descriptor_limit()
        keep_freed_memory()
        with starting:
            self._mark = f"{reaper().mark}-{next(_serial)}-"
        self.implementation = implementation
        self.log = Log()
        # The world sets `lane` (a name such as "rank 0"), `on_bad_end` and `patience`.
        self.lane = ""
        self.on_bad_end: Callable[[ProcessEnding], None] = lambda ending: None
        # The process gets this many seconds to exit once its input is closed.
        self.patience = 0.0
        self.cases_passed = 0
        # True if the process is in a state that a later case must not inherit.
        self.is_spent = False
        self.has_memory_limit = False
        # True once a case is about to give the process a size so large that it may abort.
        self.may_abort = False
        # True from a join until the process is asked to close.
        self.may_hold_transport = False
        self.was_killed = False
        self._is_command = implementation.module is None
        # A process that already exists cannot descend from the adapter, so searches skip it.
        self._older_pids = set(psutil.pids()) if self._is_command else set()
        child_input, self.input = os.pipe()
        self.output, child_output = os.pipe()
        self.errors, child_errors = os.pipe()
        self.pipes = [self.input, self.output, self.errors]
        self._ended_pipes: set[int] = set()
        try:
            self._leader = self._start(implementation, [child_input, child_output, child_errors])
        except BaseException:
            self._close_pipes()
            raise
        finally:
            for fd in (child_input, child_output, child_errors):
                os.close(fd)
        self.pid = self._leader.pid
        reaper().watch_group(self.pid)
        self.activity = Activity([])
        for fd in self.pipes:
            os.set_blocking(fd, False)

    def _start(
        self, implementation: Implementation, streams: list[int]
    ) -> ForkedChild | subprocess.Popen[bytes]:
        if implementation.module is not None:
            is_measured = any(name in implementation.environment for name in measuring.VARIABLES)
            with starting:
                server = _fork_server(implementation.module, is_measured)
            return server.fork(
                implementation.module,
                implementation.command,
                streams,
                implementation.open_descriptors,
                implementation.environment,
            )
        environment = with_checker_options({**os.environ, **implementation.environment})
        with starting:
            return subprocess.Popen(
                with_open_descriptors(implementation.open_descriptors, implementation.command),
                cwd=implementation.folder,
                env={**environment, MARK_VARIABLE: self._mark},
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                start_new_session=True,
            )

    def exit_status(self) -> int | None:
        return self._leader.poll()

    def widen_pipes(self, size: int) -> None:
        """Enlarge the pipes where the system allows it, so that a long line takes fewer writes."""
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self.input, fcntl.F_SETPIPE_SZ, size)
                fcntl.fcntl(self.output, fcntl.F_SETPIPE_SZ, size)

    def close_input(self) -> None:
        if self.input in self.pipes:
            self.pipes.remove(self.input)
            os.close(self.input)

    def drain_into_log(self) -> None:
        """Read both output pipes into the log. Call this only once no reply is awaited."""
        for stream, fd in enumerate((self.output, self.errors)):
            if fd not in self.pipes:
                continue
            with suppress(BlockingIOError):
                for _ in range(_MOST_READS):
                    if not (chunk := posix.read(fd, _READ_SIZE)):
                        self._ended_pipes.add(fd)
                        break
                    self.log.feed(chunk, stream)

    @property
    def has_closed_pipes(self) -> bool:
        return len(self._ended_pipes) == 2

    def reports(self) -> list[CheckerReport]:
        """Return the checkers' reports that show a fault of the port."""
        return list(filter(self.is_fault, self.log.reports()))

    def is_fault(self, report: CheckerReport) -> bool:
        if report.kind == LEAK:
            # A transport that is still open can look like a leak.
            return not self.may_hold_transport
        return not (report.is_abort and self.may_abort)

    def family(self) -> list[psutil.Process]:
        """Return the adapter and its descendants."""
        members = marked_processes(self._mark, self._older_pids) if self._is_command else []
        with suppress(psutil.Error):
            leader = psutil.Process(self.pid)
            members += [leader, *leader.children(recursive=True)]
        return list(set(members))

    def find_family(self) -> None:
        """Choose the processes that `activity` watches. Call this once the adapter has started.

        They are the adapter and the descendants in its session. They are found only once, because
        the search is too slow to repeat for each sample.
        """
        members = []
        for pid in set(psutil.pids()) - self._older_pids if self._is_command else [self.pid]:
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) == self.pid:
                    members.append(psutil.Process(pid))
        self.activity = Activity(members)

    def holdings(self) -> dict[str, int]:
        return Activity(self.family()).holdings()

    def stop_and_continue(self) -> None:
        """Stop and continue each process, as Ctrl-Z and `fg`, a debugger or a scheduler would."""
        for member in self.family():
            with suppress(psutil.Error):
                member.send_signal(signal.SIGSTOP)
                # Wait for the stop, since SIGCONT cancels a SIGSTOP that has not taken effect.
                deadline = time.monotonic() + _STOP_SECONDS
                while time.monotonic() < deadline and (
                    member.status() != psutil.STATUS_STOPPED or self.activity.is_running()
                ):
                    time.sleep(0.001)
                member.send_signal(signal.SIGCONT)

    def limit_memory_growth(self, extra_bytes: int) -> bool:
        """Limit further allocations to `extra_bytes`. Return False if the system cannot."""
        self.may_abort = True
        if sys.platform != "linux":
            return False
        self.has_memory_limit = True
        # The limit is relative, since a sanitizer or a JVM reserves far more than that to start.
        for member in self.family():
            with suppress(psutil.Error):
                limit = member.memory_info().data + extra_bytes
                member.rlimit(psutil.RLIMIT_DATA, (limit, limit))
                member.rlimit(psutil.RLIMIT_CORE, (0, 0))
        return True

    def let_report_finish(self) -> None:
        """Wait while a sanitizer is printing a fatal report.

        A report that a kill cuts short names no place, and so would look like another finding.
        """
        deadline = time.monotonic() + _REPORT_SECONDS
        self.drain_into_log()
        while (
            self.log.is_inside_fatal_report
            and self.exit_status() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.005)
            self.drain_into_log()

    def kill(self) -> None:
        self.was_killed = self.was_killed or self.exit_status() is None
        kill_group(self.pid)
        # A child of the fork server may not have made its group yet.
        self._leader.kill()

    def dispose(self, *, was_due_to_exit: bool = False, was_spinning: bool = False) -> None:
        """Kill what is left of the adapter, and call `on_bad_end` if it ended badly."""
        self.kill()
        self._leader.wait()
        if self._is_command:
            kill_marked(self._mark, self._older_pids)
        reaper().release_group(self.pid)
        self.drain_into_log()
        self._close_pipes()
        self.log.flush()
        ending = ProcessEnding(
            self.implementation.name,
            self.lane,
            None if self.was_killed else self.exit_status(),
            was_due_to_exit,
            tuple(self.reports()),
            self.log.excerpt(),
            was_reused=self.cases_passed > 0,
            was_spinning=was_spinning,
        )
        if ending.reports or ending.is_unclean:
            self.on_bad_end(ending)

    def _close_pipes(self) -> None:
        while self.pipes:
            os.close(self.pipes.pop())


def close_now(connection: socket.socket) -> None:
    """Close a socket while no child is being started, whose copy would keep the socket open."""
    with starting:
        connection.close()


def exit_with_parent() -> None:
    """Make this helper process exit when its parent dies, since nothing else would stop it."""

    def watch(parent: int) -> None:
        while posix.getppid() == parent:
            time.sleep(0.1)
        posix._exit(1)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
