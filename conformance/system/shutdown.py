"""Ending a forked process as Python ends a program. It would otherwise skip all of this.

Python's own shutdown would also take numpy and pytest apart, which costs more than the whole test.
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
from typing import Any, NoReturn

# It keeps the GIL, so no daemon thread runs while C libraries are taken down.
_LIBC = ctypes.PyDLL(None)
_PRIVATE: tuple[Any, Any] = threading, multiprocessing.util
_join_threads, _join_children = _PRIVATE[0]._shutdown, _PRIVATE[1]._exit_function
_run_exit_handlers, _collect, _objects = atexit._run_exitfuncs, gc.collect, gc.get_objects
_close_logs = logging.shutdown


def finish_work() -> None:
    _join_threads()
    _run_exit_handlers()
    _join_children()
    _close_logs()


def drop_modules(names: Collection[str]) -> None:
    """Run the finalizers of what these modules hold."""
    # A collection may close a file before the buffer above it, which would lose what that holds.
    flush_files()
    for name in names:
        sys.modules.pop(name, None)
    _collect()


def flush_files() -> None:
    # The server's objects are frozen, so these are only the child's own.
    for value in _objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):
                value.flush()
    _LIBC.fflush(None)


def leave() -> NoReturn:
    """With C's `exit`, which runs the handlers and destructors of C libraries."""
    flush_files()
    _LIBC.exit(0)
    raise AssertionError
