"""Start a world of ranks, wait for it, and leave no process behind."""

import math
import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

from conformance.system.leases import Lease
from conformance.system.limits import descriptor_limit
from conformance.testing import measuring, preferences, report, verdict
from conformance.testing.crossing import Call, pack_call
from conformance.testing.outcome import Ending, Job
from conformance.testing.process import RankProcess
from conformance.testing.server import rank_server
from conformance.testing.stacks import DUMP_AND_DIE
from conformance.testing.surroundings import Surroundings

# After a failure, for the other ranks to end by themselves; after the end, for all to exit.
_GRACE_SECONDS = 1.0
# Only a rank that has blocked or taken over the signal needs this long.
_DUMP_SECONDS = 5.0
_ECHO_SECONDS = 0.1


def launch(call: Call, world_size: int, timeout: float | None) -> list[Any]:
    __tracebackhide__ = True
    packed = pack_call(call)
    descriptor_limit()
    server, wanted = rank_server(), preferences.current
    with ExitStack() as cleanup:
        cleanup.enter_context(server.sweeping())
        lease = Lease()
        cleanup.callback(lease.release)
        surroundings = Surroundings(server.variables, server.forks.folder)
        address = f"127.0.0.1:{lease.port}"
        job = Job(packed, world_size, address, surroundings, wanted, measuring.current_settings())
        ranks = [RankProcess(number, job, server.forks, cleanup) for number in range(world_size)]
        started = time.monotonic()
        deadline = min(started + (timeout or math.inf), wanted.last_moment or math.inf)
        try:
            _watch(ranks, deadline)
        except BaseException as interruption:
            # Ctrl-C or pytest-timeout. Both mostly mean a hang, so say where the ranks were.
            _stop(ranks)
            interruption.add_note(report.sections(_reports(ranks)))
            raise interruption.with_traceback(None)  # noqa: B904
        _stop(ranks)
        _await_exit(ranks, _GRACE_SECONDS)
        reports = _reports(ranks)
        if _is_live() or not verdict.is_failure(reports):
            _echo(ranks, is_final=True)
    return verdict.conclude(reports, deadline - started)


def _watch(ranks: Sequence[RankProcess], deadline: float) -> None:
    """Until every rank has an outcome, or it is time to stop the rest."""
    while running := [rank for rank in ranks if rank.outcome is None]:
        now = time.monotonic()
        # A skip or a lost peer settles nothing: a real failure may be on its way.
        if any(it.outcome and it.outcome.ending in (Ending.FAILED, Ending.DIED) for it in ranks):
            deadline = min(deadline, now + _GRACE_SECONDS)
        wait([it for rank in running for it in rank.news], min(deadline - now, _ECHO_SECONDS))
        for rank in running:
            rank.check()
        if _is_live():
            _echo(ranks, is_final=False)
        if now >= deadline:
            return


def _stop(ranks: Sequence[RankProcess]) -> None:
    """End the ranks that are still running, and record their stacks."""
    running = [rank for rank in ranks if rank.outcome is None]
    # All are frozen first, or the death of one would move the others on.
    for number in (signal.SIGSTOP, DUMP_AND_DIE, signal.SIGCONT):
        for rank in running:
            rank.child.send_signal(number)
    _await_exit(running, _DUMP_SECONDS)
    for rank in running:
        rank.record_stacks()


def _await_exit(ranks: Sequence[RankProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for rank in ranks:
        if rank.child.poll() is None:
            wait([rank.child.sentinel], deadline - time.monotonic())


def _is_live() -> bool:
    """Whether somebody may be watching the output as it comes."""
    if preferences.current.captures_output is None:
        return "PYTEST_CURRENT_TEST" not in os.environ
    return not preferences.current.captures_output


def _echo(ranks: Sequence[RankProcess], *, is_final: bool) -> None:
    for rank in ranks:
        rank.output.echo(f"[rank {rank.number}] ", is_final=is_final)


def _reports(ranks: Sequence[RankProcess]) -> list[report.RankReport]:
    return [
        report.RankReport(rank.number, rank.outcome, rank.output.tail())
        for rank in ranks
        if rank.outcome
    ]
