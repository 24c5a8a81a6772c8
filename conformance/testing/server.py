"""The fork server of the ranks, and the sweep for processes that they leave behind."""

import functools
import os
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from conformance.system.fork_server import ForkServer
from conformance.system.processes import reaper
from conformance.system.reaper import MARK_VARIABLE, kill_marked

RANK_MODULE = "conformance.testing.rank"
_PRELOADED = (RANK_MODULE, "conformance.testing.plugin", "numpy.random", "numpy.testing")
# Slow to import and known to survive a fork, so preloaded once the parent uses them. The user's
# own modules never are: each rank imports them, as it would under a launcher.
_PRELOADED_IF_USED = ("coverage", "hypothesis", *(["torch"] if sys.platform == "linux" else []))
_lock = threading.Lock()


class RankServer:
    def __init__(self, modules: tuple[str, ...]) -> None:
        self._mark = f"{reaper().mark}-{uuid.uuid4().hex}"
        self.variables = {MARK_VARIABLE: self._mark}
        self.forks = ForkServer(reaper(), *modules, variables=self.variables)
        self._worlds = 0
        self._older_pids: set[int] = set()

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Afterwards, kill the descendants that have left their rank's process group."""
        with _lock:
            if not self._worlds:
                self._older_pids = set(psutil.pids())
            self._worlds += 1
        try:
            yield
        finally:
            with _lock:
                self._worlds -= 1
                # The mark does not tell one thread's world from another's.
                if not self._worlds:
                    kill_marked(self._mark, self._older_pids)


def rank_server() -> RankServer:
    used = tuple(name for name in _PRELOADED_IF_USED if name in sys.modules)
    with _lock:
        return _server_for(os.getpid(), used)


@functools.cache
def _server_for(pid: int, libraries: tuple[str, ...]) -> RankServer:
    """A forked process cannot use its parent's server, hence the pid."""
    return RankServer((*_PRELOADED, *libraries))
