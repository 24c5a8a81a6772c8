"""A process that cleans up after ours, even if ours is killed.

It is told of process groups and folders through a pipe. When the pipe closes, it removes those
that were not released. It runs as a script, so it imports nothing of this package.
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

# Descendants inherit it, so it finds those that have left their process group.
MARK_VARIABLE = "TCPREDUCE_CONFORMANCE_MARK"


class Reaper:
    def __init__(self) -> None:
        # If we are marked ourselves, whoever looks for us must find our descendants too.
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
        """Remove this folder if we die; after `dismiss`, it is its owner's to remove."""
        self._folders.append(path)
        self._tell(path, watched=True)

    def dismiss(self) -> None:
        for path in self._folders:
            self._tell(path, watched=False)
        self._process.communicate()

    def call_off(self) -> None:
        """After this, `dismiss` kills nothing."""
        self._process.kill()
        self._process.wait()

    def _tell(self, what: int | str, *, watched: bool) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps([what, watched]).encode() + b"\n")


def kill_group(leader: int) -> None:
    # macOS refuses a signal to a group of zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def marked_processes(mark: str, ignored: Collection[int] = ()) -> list[psutil.Process]:
    """The live processes whose mark starts with this one."""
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
    # Again and again, since one may fork before its signal arrives.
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
        what, is_watched = json.loads(line)
        (watched.add if is_watched else watched.discard)(what)
    for what in watched:
        if isinstance(what, int):
            kill_group(what)
        else:
            shutil.rmtree(what, ignore_errors=True)
    kill_marked(mark)


if __name__ == "__main__":
    _guard(sys.stdin, sys.argv[1])
