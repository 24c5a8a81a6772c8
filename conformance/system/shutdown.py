"""Gives a forked process the clean-up that Python does when a program ends.

A forked child would otherwise skip that clean-up. Python's full shutdown is too slow to use,
because tearing down numpy and pytest costs more than a whole test.
"""

import atexit
import ctypes
import gc
import io
import logging
import multiprocessing.util
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

# PyDLL keeps the GIL, so no daemon thread runs while C libraries shut down.
_LIBC = ctypes.PyDLL(None)
# The functions are bound at import, so that a test's patches cannot replace them.
_join_threads = threading._shutdown  # type: ignore[attr-defined]
_join_children = multiprocessing.util._exit_function  # type: ignore[attr-defined]
_run_exit_handlers, _collect, _objects = atexit._run_exitfuncs, gc.collect, gc.get_objects
_close_logs = logging.shutdown


def finish_work() -> None:
    """Wait for threads and children, run the exit handlers, and close the logs."""
    _join_threads()
    _run_exit_handlers()
    _join_children()
    _close_logs()


def drop_modules(names: Collection[str]) -> None:
    """Unload the named modules, so that the finalizers of their objects run."""
    # A garbage collection may close a file before its buffer, and lose the buffered data.
    flush_files()
    for name in names:
        sys.modules.pop(name, None)
    _collect()


def flush_files() -> None:
    # `gc.freeze` has hidden the inherited objects, so this finds only the child's own files.
    for value in _objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):
                value.flush()
    _LIBC.fflush(None)


def leave() -> NoReturn:
    """Exit through C's `exit`, which runs the handlers and destructors of C libraries."""
    flush_files()
    _LIBC.exit(0)
    raise AssertionError
