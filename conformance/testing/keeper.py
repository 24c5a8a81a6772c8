"""The keeper: the process that starts a world of ranks, waits for it, and kills what is left.

The caller cannot do this work itself, because a test may have patched anything in the caller's
process. `keeper_client` starts the keeper and sends it an `Order` for each world.
"""

import os
import resource
import signal
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait

import psutil

from conformance.system.fork_server import ForkServer
from conformance.system.leases import Lease
from conformance.system.limits import descriptor_limit
from conformance.system.processes import reaper
from conformance.system.reaper import MARK_VARIABLE, kill_marked
from conformance.testing.messages import (
    Channel,
    Explanation,
    Order,
    RankAssignment,
    RankEnding,
    WorldReport,
)
from conformance.testing.rank_process import RankProcess
from conformance.testing.stacks import DUMP_AND_DIE

# The least time allowed for joining and importing, so a slow host cannot use up a short timeout.
_START_SECONDS = 60.0
# After a failure, the other ranks have this long to end by themselves.
_GRACE_SECONDS = 1.0
# The wait for stack dumps. Only a rank that blocks or handles the signal uses all of it.
_DUMP_SECONDS = 5.0
_ECHO_SECONDS = 0.1
_LIFTED_LIMITS = ("AS", "CPU", "DATA", "FSIZE", "NPROC")
_PRELOADED = (
    "conformance.testing.rank",
    "conformance.testing.marker",
    "numpy.random",
    "numpy.testing",
)
# A fork has its server's hash seed, so each rank needs its own server. A server takes about 30 MB.
_MOST_SERVERS = 32
_KEPT_SERVERS = 8


def main() -> None:
    """Carry out the orders that come on standard input, until the caller closes it."""
    caller = Channel(os.dup(0), os.dup(1))
    with open(os.devnull, "r+b") as devnull:  # noqa: PTH123
        for descriptor in (0, 1):
            os.dup2(devnull.fileno(), descriptor)
    _drop_inherited_settings()
    servers = RankServers()
    with suppress(EOFError, BrokenPipeError):
        while True:
            # A message other than an order was meant for a world that has already ended.
            if isinstance(order := caller.receive(), Order):
                try:
                    answer: object = _run(order, servers, caller)
                except OSError as error:
                    answer = error
                caller.send(answer)


def _drop_inherited_settings() -> None:
    """Reset what this process inherited from the test that happened to start it."""
    os.chdir("/")
    os.umask(0o077)
    # This call raises the limit on open files.
    descriptor_limit()
    for name in _LIFTED_LIMITS:
        limit = getattr(resource, f"RLIMIT_{name}")
        with suppress(ValueError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)


class RankServers:
    """The fork servers from which the ranks start. Some are kept from one world to the next."""

    def __init__(self) -> None:
        # Every descendant of a rank inherits this mark in its environment.
        self._mark = f"{reaper().mark}-{uuid.uuid4().hex}"
        self.variables = {MARK_VARIABLE: self._mark}
        # The key is the value of PYTHONHASHSEED.
        self._servers: dict[str, list[ForkServer]] = {}
        self._preloaded: tuple[str, ...] = ()

    @contextmanager
    def for_world(self, order: Order) -> Iterator[list[ForkServer]]:
        """Yield a server for each rank. Afterwards, kill the processes that bear the mark."""
        if self._preloaded != order.preloaded:
            for servers in self._servers.values():
                _stop_surplus(servers, 0)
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
            _stop_surplus(servers, _KEPT_SERVERS)


def _stop_surplus(servers: list[ForkServer], kept: int) -> None:
    while len(servers) > kept:
        servers.pop().stop()


def _run(order: Order, servers: RankServers, caller: Channel) -> WorldReport:
    with ExitStack() as cleanup:
        server_of_each_rank = cleanup.enter_context(servers.for_world(order))
        lease = Lease()
        cleanup.callback(lease.release)
        address = f"127.0.0.1:{lease.port}"
        ranks = []
        for number, server in enumerate(server_of_each_rank):
            assignment = RankAssignment(
                number, order.size, address, servers.variables, server.folder
            )
            ranks.append(RankProcess(order, assignment, server, cleanup))
        allowed = _watch(ranks, order, caller)
        _stop(ranks)
        return WorldReport(
            [rank.report() for rank in ranks], allowed, _new_lines(ranks, is_final=True)
        )


def _watch(ranks: Sequence[RankProcess], order: Order, caller: Channel) -> float:
    """Serve the ranks until all have exited, the time is up or the caller is interrupted.

    Return the number of seconds that the ranks were allowed.
    """
    began, is_starting = time.monotonic(), True
    deadline = began + max(order.timeout, _START_SECONDS)
    last_moment = order.last_moment
    while running := [rank for rank in ranks if not rank.has_exited]:
        now = time.monotonic()
        if is_starting and all(rank.is_ready or rank.outcome for rank in running):
            began, deadline, is_starting = now, now + order.timeout, False
        # A skip, or a peer lost by only some ranks, does not start the grace period: the real
        # failure may be still to come.
        endings = {rank.outcome.ending if rank.outcome else None for rank in ranks}
        if endings & {RankEnding.FAILED, RankEnding.DIED} or endings == {RankEnding.LOST_PEER}:
            last_moment = min(last_moment, now + _GRACE_SECONDS)
        deadline = min(deadline, last_moment)
        reported = [rank for rank in ranks if rank.awaits_release]
        pause = 0 if reported else min(deadline - now, _ECHO_SECONDS)
        readable = wait(
            [caller.fileno(), *(source for rank in running for source in rank.descriptors)], pause
        )
        for rank in running:
            rank.check(caller)
        # A released rank closes its transport, which may make a peer die. A death is dated when
        # the peer was last seen alive. Releasing only after `check` therefore dates that death
        # after the failure that caused it.
        for rank in reported:
            rank.release()
        if order.is_live and (lines := _new_lines(ranks, is_final=False)):
            caller.send(lines)
        if caller.fileno() in readable:
            if not isinstance(message := caller.receive(), Explanation):
                break
            ranks[message.rank].tell(message.diff)
        if now >= deadline:
            break
    return max(0, deadline - began)


def _stop(ranks: Sequence[RankProcess]) -> None:
    """End the ranks that are still running, and record their stacks."""
    running = [rank for rank in ranks if not rank.has_exited]
    # Freeze all the ranks first. Otherwise one rank's death would wake its peers, and their stacks
    # would not show where they had been waiting.
    for number in (signal.SIGSTOP, DUMP_AND_DIE, signal.SIGCONT):
        for rank in running:
            rank.child.send_signal(number)
    deadline = time.monotonic() + _DUMP_SECONDS
    for rank in running:
        if rank.child.poll() is None:
            wait([rank.child.sentinel], deadline - time.monotonic())
        rank.record_stacks()


def _new_lines(ranks: Sequence[RankProcess], *, is_final: bool) -> str:
    return "".join(
        rank.output.new_lines(f"[rank {rank.number}] ", is_final=is_final) for rank in ranks
    )
