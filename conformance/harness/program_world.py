"""Runs ordinary programs for `probe`. With no adapter, only their sockets, logs and exits show."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from signal import SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP
from typing import cast

from conformance.harness.folder_copy import FolderCopy
from conformance.harness.output import read_pipe
from conformance.harness.program_peer import ProgramPeer
from conformance.harness.world import World
from conformance.model.errors import NoVerdictError
from conformance.model.events import Exited, Recorder, Started
from conformance.model.implementation import Implementation
from conformance.model.violation import Check, Violation, ViolationError, fail
from conformance.system.log import STDERR, STDOUT
from conformance.system.loop import Condition, Loop
from conformance.system.processes import AdapterProcess

_PLACEHOLDER = re.compile(r"\{(address|host|port|rank|world_size)\}")
# How long to wait for what may never come: a listener that may have closed, or an exit status.
_LATE_SECONDS = 0.1
# A program gets this many timeouts to exit, since it may first save its state or flush its logs.
_ENDING_FACTOR = 3
# These signals always mean a crash. SIGABRT does not, since many programs report errors with it.
_CRASHES = (SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGPIPE)


class Program:
    """One running instance of the program, with its scripted peers."""

    def __init__(self, process: AdapterProcess, loop: Loop, recorder: Recorder) -> None:
        self.name, self.process = process.lane, process
        self.peers: list[ProgramPeer] = []
        self._exit: Exited | None = None
        self._loop, self._recorder = loop, recorder
        self._open_pipes = [process.output, process.errors]
        process.close_input()
        for fd in self._open_pipes:
            loop.watch(fd, read=partial(self._read, fd))

    def exit(self) -> Exited | None:
        if self._exit is None and (status := self.process.exit_status()) is not None:
            self._exit = Exited(self.name, status)
            self._recorder.add(self._exit)
        return self._exit

    @property
    def has_crashed(self) -> bool:
        return bool((ending := self.exit()) and ending.signal in _CRASHES)

    def await_exit(self, unless: Condition = lambda: False) -> Exited | None:
        """Wait for the exit and return it. Return None if time runs out or `unless` holds first."""

        def is_over() -> object:
            for peer in self.peers:
                peer.answer_close()
            return self.exit() or unless()

        def may_be_over() -> object:
            return is_over() or not self._open_pipes

        loop, start = self._loop, self._loop.clock.now()
        patience = _ENDING_FACTOR * loop.timeout * loop.wait_scale
        # The pipes close a moment before the exit status appears. No event signals the status, so
        # poll for it.
        if not (loop.wait(may_be_over) and loop.poll(_LATE_SECONDS, is_over)):
            loop.pause(start + patience - loop.clock.now(), until=is_over)
            loop.waited = loop.clock.now() - start
        if self.exit():
            for peer in self.peers:
                while peer.receive():
                    pass
        return self.exit()

    def log(self) -> str:
        self.process.drain_into_log()
        return self.process.log.excerpt()

    def abandon(self) -> None:
        for fd in self._open_pipes:
            self._loop.watch(fd)

    def _read(self, fd: int) -> None:
        chunk = read_pipe(self._loop, fd)
        if chunk == b"":
            self._open_pipes.remove(fd)
        elif chunk:
            self.process.log.feed(chunk, STDOUT if fd == self.process.output else STDERR)


class ProgramWorld(World):
    """A world that starts a command in a copy of the working folder, instead of an adapter."""

    _peer_class = ProgramPeer

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        super().__init__(Implementation("program", list(command)), "world", timeout)
        self._programs: list[Program] = []
        self._has_failed_to_listen = False
        self._copy = FolderCopy(Path.cwd())
        # Environment variables that point into the working folder must point into the copy.
        redirected = {name: self._copy.redirect(value) for name, value in os.environ.items()}
        self._redirected_variables = dict(
            redirected.items() - os.environ.items(), PWD=str(self._copy.path)
        )

    def __exit__(self, *_: object) -> None:
        try:
            super().__exit__()
        finally:
            self._copy.remove()

    def attempt(self, body: Callable[[], object]) -> Violation | None:
        """Run the body. If a program has crashed, report that and not the failure it caused."""

        def watched() -> None:
            try:
                body()
            except ViolationError as error:
                if error.violation.kind != "wrong":
                    self.expect_no_crash(error.violation.expected)
                raise
            except NoVerdictError:
                self.expect_no_crash("no crash")
                raise

        return super().attempt(watched)

    def expect_no_crash(self, expected: str) -> None:
        """Fail if a program crashed after connecting. An earlier crash may be a usage error."""
        for program in self._programs:
            if program.peers and program.has_crashed:
                fail(Check.ALIVE, "crash", expected, f"{program.name} {program.exit()}")

    def start_as_workers(self, ranks: Sequence[int], size: int) -> list[Program]:
        """Start the workers together, and match connections to them by their announced ranks."""
        self.listen()
        programs = [self._start(rank, size) for rank in ranks]

        def have_connected() -> bool:
            return len(self._unclaimed) >= len(programs)

        def first_exit() -> Exited | None:
            return next(filter(None, map(Program.exit, programs)), None)

        self.loop.wait(lambda: have_connected() or first_exit(), factor=len(programs))
        if not self.loop.pause(0, until=have_connected):
            seen = first_exit() or f"did not connect in {self.loop.last_wait}"
            fail(Check.CONNECTION, "hang", f"a connection to {self.address}", f"it {seen}")
        peers = [cast(ProgramPeer, self._unclaimed.pop(0)) for _ in programs]
        if len(peers) > 1:
            self.loop.wait(lambda: all(peer.decoder.peek() or peer.is_over for peer in peers))
            peers.sort(key=lambda peer: peer.decoder.header or 0)
        for program, peer in zip(programs, peers, strict=True):
            program.peers.append(peer)
            program.process.find_family()
        return programs

    def start_as_coordinator(self, size: int) -> Program:
        return self._start(0, size)

    def join(self, program: Program, rank: int) -> ProgramPeer:
        """Connect to the program without announcing a rank. `rank` only names the peer."""
        if (peer := self._dial(program, rank, program.exit)) is None:
            self._has_failed_to_listen = not program.peers
            expected = f"the program to listen on {self.address}"
            fail(Check.LISTENER, "error", expected, f"it {program.exit()}")
        if len(program.peers) == 1:
            program.process.find_family()
        return peer

    def join_late(self, program: Program, rank: int) -> ProgramPeer | None:
        """Connect like `join`, but return None if the program has legally stopped listening."""
        deadline = self.loop.clock.now() + _LATE_SECONDS
        return self._dial(program, rank, lambda: program.exit() or self.loop.clock.now() > deadline)

    def processes(self) -> list[AdapterProcess]:
        for program in self._programs:
            program.process.drain_into_log()
        return [program.process for program in self._programs]

    def violation_of(self, error: ViolationError | AssertionError) -> Violation:
        """Return the error's violation, with a checker's report if that may explain the failure.

        A checker that reports may end the program or choose its exit status. That cannot explain
        wrong bytes.
        """
        violation = super().violation_of(error)
        reports = [
            report
            for process in self.processes()
            if process.exit_status()
            for report in process.reports()
        ]
        is_about_bytes = violation.arrays or violation.check in (Check.FRAME, Check.ANNOUNCEMENT)
        if not reports or (is_about_bytes and violation.kind == "wrong"):
            return violation
        return replace(violation, report=reports[-1])

    def clear(self) -> None:
        programs, self._programs = self._programs, []
        for program in programs:
            program.abandon()
        self.pool.kill(program.process for program in programs)
        if self._has_failed_to_listen:
            self.ports.check_for_stolen_ports(join_failed=True)
        self._has_failed_to_listen = False
        super().clear()

    def _dial(self, program: Program, rank: int, has_ended: Condition) -> ProgramPeer | None:
        if not (connection := self.dialler.dial(self.scripted_hosts, self.port, has_ended)):
            return None
        peer = cast(ProgramPeer, self._add_peer(f"scripted {rank}", connection, from_worker=False))
        peer.stays_open = False
        program.peers.append(peer)
        return peer

    def _start(self, rank: int, size: int) -> Program:
        if not self._programs:
            self._copy.restore()
        placeholders = {"address": self.address, "host": self.told_host, "port": str(self.port)}
        placeholders |= {"rank": str(rank), "world_size": str(size)}
        words = [
            _PLACEHOLDER.sub(lambda match: placeholders[match[1]], word)
            for word in self.implementation.command
        ]
        variables = {"TCPREDUCE_ADDR": self.address, "RANK": str(rank), "WORLD_SIZE": str(size)}
        command = list(map(self._copy.redirect, words))
        start = Implementation(
            "program", command, None, str(self._copy.path), self._redirected_variables | variables
        )
        try:
            process = self.acquire(start)
        except OSError as error:
            hint = "give the program and each of its arguments as a word of its own, after --"
            raise NoVerdictError(f"cannot start {words[0]}: {error.strerror}", hint) from None
        process.lane = self.recorder.new_lane(f"rank {rank}")
        process.log.restart(partial(self.on_log, process.lane) if self.on_log else None)
        self.recorder.add(Started(process.lane, size))
        self._programs.append(Program(process, self.loop, self.recorder))
        return self._programs[-1]
