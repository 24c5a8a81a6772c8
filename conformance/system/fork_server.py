"""Starts Python processes in milliseconds, as children of a `multiprocessing` fork server."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from conformance.system import child_main, measuring
from conformance.system.environment import changed_environment
from conformance.system.reaper import Reaper

# Each child would otherwise import these: its entry point, and the codec for host names.
_PRELOADED = [child_main.__name__, "encodings.idna"]
# The server's socket lives in the temporary folder, and a socket's path holds about 100 bytes.
_LONGEST_TEMPORARY_PATH = 60
# `multiprocessing` reports this status for a child whose server has died.
_UNKNOWN_STATUS = 255


class ForkedChild:
    """A child of the server, with the methods of a `subprocess.Popen`."""

    def __init__(self, sentinel: int, lifeline: int) -> None:
        """Read the child's pid from `sentinel`, where the server later writes the exit status."""
        self.pid = multiprocessing.forkserver.read_signed(sentinel)
        self.sentinel = sentinel
        self._open = [sentinel, lifeline]
        self._status: int | None = None
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        with self._lock:
            if self._status is None and multiprocessing.connection.wait([self.sentinel], 0):
                try:
                    self._status = multiprocessing.forkserver.read_signed(self.sentinel)
                except EOFError:
                    self._status = _UNKNOWN_STATUS
            return self._status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self) -> None:
        while self.poll() is None:
            multiprocessing.connection.wait([self.sentinel])
        while self._open:
            os.close(self._open.pop())


class ForkServer:
    """A private fork server, which leaves the user's own `multiprocessing` settings alone."""

    def __init__(
        self, reaper: Reaper, *modules: str, variables: Mapping[str, str | None] | None = None
    ) -> None:
        """Start a server that has imported `modules`, with `variables` in its environment."""
        self._server = multiprocessing.forkserver.ForkServer()
        self._server.set_forkserver_preload([*_PRELOADED, *modules])
        environment = {
            # The server must import its preloads from our `sys.path`, not the working folder.
            "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
            "PYTHONSAFEPATH": "1",
            # OpenBLAS's threads and their buffers would slow every fork.
            "OPENBLAS_NUM_THREADS": "1",
            **(variables or {}),
        }
        # The resource tracker is shared with the user's code, so it starts without the server's
        # environment. It must not run coverage.py, which would save its data in a run's temporary
        # folder after that is gone.
        with changed_environment({"PYTHONSAFEPATH": "1", **dict.fromkeys(measuring.VARIABLES)}):
            multiprocessing.resource_tracker.ensure_running()
        with _short_temporary_folder(), changed_environment(environment), _user_settings_kept():
            self.folder = multiprocessing.util.get_temp_dir()
            reaper.watch_folder(self.folder)
            self._server.ensure_running()

    def stop(self) -> None:
        """Stop the server. Its children must have ended."""
        self._server._stop()  # type: ignore[attr-defined]

    def fork(
        self,
        module: str,
        argument: object,
        descriptors: Sequence[int],
        occupied: int = 0,
        variables: Mapping[str, str] | None = None,
    ) -> ForkedChild:
        """Fork a child that runs `module.main(argument, *descriptors[3:])` in a new session.

        The first three descriptors become its standard streams. The child also opens `occupied`
        unused descriptors, and adds `variables` to its environment.
        """
        # `Process.start` knows only the shared server, so this sends what it would: the settings
        # for `multiprocessing.spawn.prepare`, then the process.
        settings = {
            "sys_path": sys.path,
            "sys_argv": sys.argv,
            "dir": str(Path.cwd()),
            "authkey": bytes(multiprocessing.current_process().authkey),
        }
        process = _Process(module, argument, occupied, variables or {})
        orders = pickle.dumps(settings) + pickle.dumps(process)
        sentinel, lifeline = self._server.connect_to_new_process(descriptors)
        try:
            with os.fdopen(lifeline, "wb", closefd=False) as pipe:
                pipe.write(orders)
            return ForkedChild(sentinel, lifeline)
        except BaseException:
            os.close(sentinel)
            os.close(lifeline)
            raise


class _Process:
    """Unpickles as a `multiprocessing.Process`, which cannot be pickled itself."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return multiprocessing.Process, (None, child_main.run, None, self._arguments)


@contextmanager
def _short_temporary_folder() -> Iterator[None]:
    before = tempfile.tempdir
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMPORARY_PATH:
        tempfile.tempdir = "/tmp"
    try:
        yield
    finally:
        tempfile.tempdir = before


@contextmanager
def _user_settings_kept() -> Iterator[None]:
    """Keep a starting server from fixing the start method, or importing the main script."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
