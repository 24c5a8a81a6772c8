"""Python processes as children of a `multiprocessing` fork server, which start in milliseconds."""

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

from conformance.model.implementation import Implementation
from conformance.system import child_main, measuring
from conformance.system.environment import changed_environment
from conformance.system.reaper import Reaper

# A child would import these itself: what it unpickles, and what a host name is encoded with.
_PRELOADED = [child_main.__name__, "encodings.idna"]
# The server's socket lives in the temporary folder, and a socket's path holds about 100 bytes.
_LONGEST_TEMPORARY_PATH = 60
# What `multiprocessing` reports for a child whose server has died.
_UNKNOWN_STATUS = 255


class ForkedChild:
    """A child of the server, with the methods of a `subprocess.Popen`."""

    def __init__(self, sentinel: int, lifeline: int) -> None:
        """The server writes the pid to `sentinel`, and later the exit status."""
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
    """A server of our own. The shared one, its preloads and the start method are the user's."""

    def __init__(
        self, reaper: Reaper, *modules: str, variables: Mapping[str, str | None] | None = None
    ) -> None:
        """Children find these modules loaded. `variables` change the server's environment."""
        self._server = multiprocessing.forkserver.ForkServer()
        self._server.set_forkserver_preload([*_PRELOADED, *modules])
        environment = {
            # The server finds its preloads through its own path, and not in the working folder.
            "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
            "PYTHONSAFEPATH": "1",
            # Threads and their buffers make every fork dearer.
            "OPENBLAS_NUM_THREADS": "1",
            **(variables or {}),
        }
        # The tracker is shared, so it gets no more of that environment than it needs.
        # It also outlives a run's temporary folder, where coverage.py would save its data.
        with changed_environment({"PYTHONSAFEPATH": "1", **dict.fromkeys(measuring.VARIABLES)}):
            multiprocessing.resource_tracker.ensure_running()
        with _short_temporary_folder(), changed_environment(environment), _user_settings_kept():
            self.folder = multiprocessing.util.get_temp_dir()
            reaper.watch_folder(self.folder)
            self._server.ensure_running()

    def stop(self) -> None:
        """Once its children have ended."""
        self._server._stop()  # type: ignore[attr-defined]

    def start(self, it: Implementation, streams: list[int]) -> ForkedChild:
        """Run `module.main(command)` in a new session, on these standard streams."""
        assert it.module is not None
        return self.fork(it.module, it.command, streams, it.open_descriptors, it.environment)

    def fork(
        self,
        module: str,
        argument: object,
        descriptors: Sequence[int],
        occupied: int = 0,
        variables: Mapping[str, str] | None = None,
    ) -> ForkedChild:
        """Run `module.main(argument, *others)`. The standard streams come before the others."""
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
    """Is unpickled as a `multiprocessing.Process`, which itself refuses to be pickled."""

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
    """Starting a server would fix the start method, and may import our main script there."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
