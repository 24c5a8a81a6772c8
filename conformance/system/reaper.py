"""The reaper: a separate process that cleans up after the suite, even if the suite is killed.

The suite tells the reaper of process groups and folders through a pipe. When the pipe closes, the
reaper kills the groups and removes the folders that were not released. It also kills every process
that has its mark, a unique value in the environment.

This file runs as a script, so it imports nothing of this package.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import IO

import psutil

# Descendants inherit this variable, so it finds even those that have left their process group.
MARK_VARIABLE = "TCPREDUCE_CONFORMANCE_MARK"


class Reaper:
    """Starts a reaper process, and tells it what to clean up."""

    def __init__(self) -> None:
        # An inherited mark stays as a prefix, so that an outer reaper finds our descendants too.
        self.mark = os.environ.get(MARK_VARIABLE, "") + uuid.uuid4().hex
        self._folders: list[str] = []
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self.mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def watch_group(self, leader: int) -> None:
        self._tell(leader, watched=True)

    def release_group(self, leader: int) -> None:
        self._tell(leader, watched=False)

    def watch_folder(self, path: str) -> None:
        """Have the folder removed if this process dies. `dismiss` leaves the folder in place."""
        self._folders.append(path)
        self._tell(path, watched=True)

    def dismiss(self) -> None:
        """Have the reaper kill the processes that are left, and wait for it to exit."""
        for path in self._folders:
            self._tell(path, watched=False)
        self._process.communicate()

    def call_off(self) -> None:
        """Kill the reaper itself, so that `dismiss` kills nothing."""
        self._process.kill()
        self._process.wait()

    def _tell(self, target: int | str, *, watched: bool) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps([target, watched]).encode() + b"\n")


def kill_group(leader: int) -> None:
    # macOS refuses a signal to a group of zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def marked_processes(mark: str, ignored: Collection[int] = ()) -> list[psutil.Process]:
    """Return the live processes whose mark starts with `mark`, except the `ignored` pids."""
    found = []
    for pid in psutil.pids():
        if pid not in ignored:
            # On macOS, `environ` raises SystemError for some processes.
            with suppress(psutil.Error, OSError, SystemError):
                process = psutil.Process(pid)
                if process.environ().get(MARK_VARIABLE, "").startswith(mark):
                    found.append(process)
    return found


def kill_marked(mark: str, ignored: Collection[int] = ()) -> None:
    # Repeat, since a process may fork before its signal arrives.
    for _ in range(100):
        survivors = marked_processes(mark, ignored)
        if not survivors:
            return
        for process in survivors:
            with suppress(psutil.Error):
                process.kill()


def _guard(orders: IO[str], mark: str) -> None:
    watched: set[int | str] = set()
    for line in orders:
        target, is_watched = json.loads(line)
        if is_watched:
            watched.add(target)
        else:
            watched.discard(target)
    for target in watched:
        if isinstance(target, int):
            kill_group(target)
        else:
            shutil.rmtree(target, ignore_errors=True)
    kill_marked(mark)


if __name__ == "__main__":
    _guard(sys.stdin, sys.argv[1])
