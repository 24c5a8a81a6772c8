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

# For joining and importing, which on a slow host must not use up a short timeout.
_START_SECONDS = 60.0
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
        try:
            allowed = _watch(ranks, float(timeout or math.inf))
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
    return verdict.conclude(reports, allowed)


def _watch(ranks: Sequence[RankProcess], timeout: float) -> float:
    """Until every rank has an outcome, or it is time to stop the rest. Return the time allowed."""
    began, is_starting = time.monotonic(), True
    deadline = began + max(timeout, _START_SECONDS)
    last_moment = preferences.current.last_moment or math.inf
    while running := [rank for rank in ranks if rank.outcome is None]:
        now = time.monotonic()
        if is_starting and all(rank.is_ready for rank in running):
            began, deadline, is_starting = now, now + timeout, False
        # A skip or a lost peer settles nothing: a real failure may be on its way.
        if any(it.outcome and it.outcome.ending in (Ending.FAILED, Ending.DIED) for it in ranks):
            last_moment = min(last_moment, now + _GRACE_SECONDS)
        deadline = min(deadline, last_moment)
        reported = [rank for rank in ranks if rank.awaits_release]
        pause = 0 if reported else min(deadline - now, _ECHO_SECONDS)
        wait([it for rank in running for it in rank.news], pause)
        for rank in running:
            rank.check()
        # Only now that the others were seen alive, so that a death in answer is dated later.
        for rank in reported:
            rank.release()
        if _is_live():
            _echo(ranks, is_final=False)
        if now >= deadline:
            break
    return max(0, deadline - began)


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
    for rank in ranks:
        rank.release()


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
