"""Python adapters as `multiprocessing` children, which start in milliseconds."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from conformance.model.implementation import Implementation
from conformance.system import child_main
from conformance.system.environment import changed_environment
from conformance.system.reaper import Reaper

# A child would import these itself: what it unpickles, and what a host name is encoded with.
_PRELOADED = [child_main.__name__, "multiprocessing.popen_forkserver", "encodings.idna"]
# The server's socket lives in the temporary folder, and a socket's path holds about 100 bytes.
_LONGEST_TEMPORARY_PATH = 60
# Starting one child polls all the others, which another thread may be waiting for.
_children = threading.Lock()


class ForkedChild:
    """A `multiprocessing` child with the methods of a `subprocess.Popen`."""

    def __init__(self, process: BaseProcess) -> None:
        assert process.pid is not None
        self.pid = process.pid
        self._process = process

    def poll(self) -> int | None:
        with _children:
            return self._process.exitcode

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        with _children:
            self._process.join()
            self._process.close()


class ForkServer:
    def __init__(self, reaper: Reaper, module: str) -> None:
        """Adapters from this module start at once; others import theirs first."""
        self._has_server = "forkserver" in multiprocessing.get_all_start_methods()
        if not self._has_server:
            return
        multiprocessing.set_forkserver_preload([*_PRELOADED, module])
        folder = tempfile.gettempdir()
        short_folder = folder if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY_PATH else "/tmp"
        environment = {
            # The server finds its preloads through its own path, and not in the working folder.
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONSAFEPATH": "1",
            # Threads and their buffers make every fork dearer.
            "OPENBLAS_NUM_THREADS": "1",
        }
        tempfile.tempdir = short_folder
        try:
            with changed_environment(environment), _main_module_hidden():
                reaper.watch_folder(multiprocessing.util.get_temp_dir())
                multiprocessing.forkserver.ensure_running()
        finally:
            tempfile.tempdir = folder

    def start(self, it: Implementation, streams: list[int]) -> ForkedChild:
        """Run `module.main(command)` in a new session, on these standard streams."""
        carriers = [Connection(os.dup(fd)) for fd in streams]
        context = (
            multiprocessing.get_context("forkserver")
            if self._has_server
            else multiprocessing.get_context("spawn")
        )
        arguments = it.module, it.command, carriers, it.open_descriptors
        process = context.Process(target=child_main.run, args=arguments)
        try:
            with _children, _main_module_hidden():
                process.start()
        finally:
            for carrier in carriers:
                carrier.close()
        return ForkedChild(process)


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Spare each child the import of our main script, which it does not need."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
