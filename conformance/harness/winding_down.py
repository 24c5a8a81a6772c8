"""Closes the transports that are still open when a case ends."""

from conformance.harness.rank import Rank
from conformance.system.loop import Loop


def wind_down(loop: Loop, ranks: list[Rank]) -> list[Rank]:
    """Ask the adapters to close, and return those that were asked. The rest are dead or stuck.

    The scripted peers must have hung up already, which ends most pending calls. Nothing that
    happens here counts against the port.
    """
    for rank in ranks:
        rank.detach()
    waiting, closed = [rank for rank in ranks if rank.can_serve], []
    alarms, loop.alarms = loop.alarms, []
    try:
        while waiting:
            # Closing one rank may end another's call, so ranks with no pending call go first.
            free = [rank for rank in waiting if not rank.pending]
            waiting = [rank for rank in waiting if rank.pending]
            for rank in free:
                rank.close()
            closed += free
            loop.await_idle(until=lambda: not any(rank.pending for rank in ranks))
            if all(rank.pending for rank in waiting):
                break
    finally:
        loop.alarms = alarms
    return closed
