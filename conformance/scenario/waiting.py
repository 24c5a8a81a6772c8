"""The player's waits: for due calls to end, for frames to arrive, and for the port to be idle.

Every wait runs the event loop. It wakes when a real rank can go on, such as when a reply has come,
and lets that rank's `Caller` judge the reply and make its next call.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from conformance.model.violation import Violation, ViolationError
from conformance.network.peer import read_slowly_until
from conformance.scenario.caller import GRACE_SECONDS, Caller, SharedState
from conformance.scenario.wire import Wire
from conformance.system.loop import Condition

# After this long without news, a wait checks whether the ranks are idle.
_QUIET_SECONDS = 0.25
# Most replies come within this time, so slow readers wait this long before they watch the port.
_PROMPT_SECONDS = 0.001
# A scripted peer stops reading once it holds twice this many bytes. So at this size, a wait wakes
# to check and consume the peer's frames.
_FULL_INBOX = 2**25


class Waiter:
    """Waits for the real ranks of one world, and keeps their calls going meanwhile."""

    def __init__(self, shared: SharedState, callers: Mapping[int, Caller]) -> None:
        self._shared, self._callers = shared, callers
        self._model, self._loop = shared.model, shared.world.loop
        self._is_giving_up = False

    def go_on(self) -> None:
        """Take every real rank as far as it can get without waiting."""
        for caller in self._callers.values():
            caller.go_on()
        if not self._model.is_scripted and self._join_is_doomed():
            self._is_giving_up = True
            self._shared.links.timers.after(GRACE_SECONDS, self._give_up_join)

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        # An error must be seen when it comes, since its time decides which rule it breaks.
        while self._loop.pause(end - time.monotonic(), self._can_go_on):
            self.go_on()

    def await_idle(self) -> None:
        while self._loop.await_idle(until=self._can_go_on):
            self.go_on()

    def await_calls(self) -> None:
        """Wait until every due call has ended, or raise a hang."""
        while waiting := [caller for caller in self._callers.values() if caller.has_due_call]:
            is_in_time = self._wait(self._has_news_of_calls)
            self.go_on()
            self._shared.check_wires()
            if not is_in_time:
                raise ViolationError(_hang(waiting))

    def await_frames(self, *, is_last: bool = False) -> None:
        """Wait until each scripted peer that is reading has the frames that it is owed.

        A port whose call has failed may have ended a connection. The frames on that connection
        count as missing only in the world's last wait, since `close` may still report their loss.
        """
        if not self._model.is_scripted:
            return
        caller = self._callers[self._model.port_rank]
        while True:
            self._shared.check_wires()
            awaited = [
                wire
                for route, wire in self._shared.wires.items()
                if self._model.streams[route].reading == "reads again" and wire.is_awaited
                if is_last or not (wire.receiver.ended and caller.has_failed)
            ]
            if not awaited:
                return
            if ended := [wire for wire in awaited if wire.receiver.ended]:
                # A running call may be about to report why the port has ended the connection.
                has_news = bool(caller.queue) and self._wait(caller.can_go_on)
            else:
                has_news = self._wait(partial(self._has_news_of_frames, awaited))
            if not has_news:
                (ended or awaited)[0].report_missing()
            self.go_on()

    def join_is_over(self) -> bool:
        """True unless the real coordinator is still in its join."""
        coordinator = self._callers[0]
        has_replied = coordinator.call is not None and coordinator.call.has_replied()
        is_joining = coordinator.pending is not None and coordinator.pending.verb == "coordinator"
        return has_replied or coordinator.is_ended or not is_joining

    def _can_go_on(self) -> bool:
        return any(map(Caller.can_go_on, self._callers.values()))

    def _has_news_of_calls(self) -> bool:
        if self._can_go_on():
            return True
        if self._model.is_scripted:
            return any(len(peer.inbox) > _FULL_INBOX for peer in self._shared.peers.values())
        callers = self._callers.values()
        return self._join_is_doomed() or not any(caller.has_due_call for caller in callers)

    def _has_news_of_frames(self, awaited: list[Wire]) -> bool:
        has_ended = any(wire.receiver.ended for wire in awaited)
        wires = self._shared.wires.values()
        return self._can_go_on() or has_ended or any(wire.has_news() for wire in wires)

    def _wait(self, has_news: Condition) -> bool:
        """Wait for news or for the next timer. Return False if a whole timeout passed instead."""
        loop, timers = self._loop, self._shared.links.timers
        soonest = timers.soonest

        def can_go_on() -> object:
            return has_news() or timers.soonest != soonest

        if soonest is not None:
            # The suite itself may be holding the ranks up until then, so this is no hang.
            loop.pause(soonest - time.monotonic(), can_go_on)
            timers.run_due()
            return True
        slow_readers = [peer for peer in self._shared.slow_readers.values() if not peer.ended]
        if slow_readers and not loop.pause(_PROMPT_SECONDS, can_go_on):
            read_slowly_until(slow_readers, can_go_on)
        start, moved = time.monotonic(), loop.moved_bytes
        is_in_time = loop.pause(_QUIET_SECONDS * loop.wait_scale, can_go_on)
        if not is_in_time:
            is_idle = not self._shared.world.pool.is_running()
            is_in_time = loop.wait(can_go_on)
            if is_idle and loop.moved_bytes == moved:
                self._shared.stuck_seconds += time.monotonic() - start
        for peer in slow_readers:
            peer.stop_reading()
        return is_in_time

    def _join_is_doomed(self) -> bool:
        """True if the joining coordinator has lost a worker, and so may legally wait for ever."""
        if self._is_giving_up or self.join_is_over():
            return False
        return self._shared.links.has_lost_a_rank or bool(self._shared.history.failures)

    def _give_up_join(self) -> None:
        if not self.join_is_over():
            self._callers[0].give_up("lost a worker and waits for another")


def _hang(waiting: list[Caller]) -> Violation:
    # A close may wait for a peer to finish, so any other call is the better suspect.
    suspects = [caller for caller in waiting if caller.queue[0].verb != "close"] or waiting
    violation = suspects[0].hang()
    if len(waiting) == 1:
        return violation
    calls = ", ".join(f"{caller.rank.name} in `{caller.queue[0].verb}`" for caller in waiting)
    return replace(violation, seen=f"{violation.seen}; these still wait: {calls}")
