"""The keeper's fork servers, and the sweep for processes that the ranks leave behind."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from conformance.system.fork_server import ForkServer
from conformance.system.processes import reaper
from conformance.system.reaper import MARK_VARIABLE, kill_marked
from conformance.testing.outcome import Order

_PRELOADED = (
    "conformance.testing.rank",
    "conformance.testing.body",
    "numpy.random",
    "numpy.testing",
)
# A fork has its server's hash seed, so each rank needs a server, which takes about 30 MB.
_MOST_SERVERS = 32
_KEPT_SERVERS = 8


class RankServers:
    def __init__(self) -> None:
        self._mark = f"{reaper().mark}-{uuid.uuid4().hex}"
        self.variables = {MARK_VARIABLE: self._mark}
        # By the value of PYTHONHASHSEED.
        self._servers: dict[str, list[ForkServer]] = {}
        self._preloaded: tuple[str, ...] = ()

    @contextmanager
    def for_world(self, order: Order) -> Iterator[list[ForkServer]]:
        """A server for each rank. Afterwards, kill the descendants that have left their group."""
        if self._preloaded != order.preloaded:
            for servers in self._servers.values():
                _keep(servers, 0)
            self._preloaded = order.preloaded
        servers = self._servers.setdefault(order.hash_seed, [])
        count = min(order.size, _MOST_SERVERS) if order.hash_seed == "random" else 1
        variables = {**self.variables, "PYTHONHASHSEED": order.hash_seed}
        modules = (*_PRELOADED, *order.preloaded)
        while len(servers) < count:
            servers.append(ForkServer(reaper(), *modules, variables=variables))
        older_pids = {os.getpid(), *psutil.pids()}
        try:
            yield [servers[number % count] for number in range(order.size)]
        finally:
            kill_marked(self._mark, older_pids)
            _keep(servers, _KEPT_SERVERS)


def _keep(servers: list[ForkServer], count: int) -> None:
    while len(servers) > count:
        servers.pop().stop()
