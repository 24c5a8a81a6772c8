"""Closing the transports of adapters that a case has left in the middle of something."""

from conformance.harness.rank import Rank
from conformance.system.loop import Loop


def wind_down(loop: Loop, ranks: list[Rank]) -> list[Rank]:
    """Return those that were asked to close. The others are dead, or stuck in a call.

    The scripted peers have hung up, which ends most calls. Nothing that happens here is judged.
    """
    for rank in ranks:
        rank.detach()
    waiting, closed = [rank for rank in ranks if rank.can_serve], []
    alarms, loop.alarms = loop.alarms, []
    try:
        while waiting:
            # One rank's close may end another's call, so those that are free go first.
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
