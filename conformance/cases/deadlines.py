"""Helps cases to test a short deadline without failing a slow port or a busy machine.

A *nudge* is a little progress that a scripted peer gives to a waiting call, such as one more byte.
Nudges restart a per-read timeout, but not a true deadline. If the suite is late with a nudge, both
kinds expire, so the test is repeated with a longer deadline.
"""

import functools
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.violation import ViolationError
from conformance.system.limits import HostLimitError
from conformance.system.loop import Condition

Scene = TypeVar("Scene")

SHORT_MILLISECONDS = 80
DISTANT_MILLISECONDS = 600_000
_LONGEST_NUDGED_MILLISECONDS = 60_000
# A timer may fire a little early, once this fraction of its time has passed.
_EARLIEST_TIMER = 0.9


class _NudgedLateError(Exception):
    """A nudge came so late that a per-read timeout could have ended the call too."""

    def __init__(self, deadline: float) -> None:
        super().__init__(deadline)
        self.milliseconds = round(1000 * deadline)


def with_deadline(world: World, milliseconds: int) -> Rank:
    """Start an adapter and set its deadline."""
    rank = world.spawn("rank 1" if world.role == "worker" else "rank 0")
    rank.request("timeout", milliseconds).expect_ok()
    rank.deadline = milliseconds / 1000
    return rank


def under_a_deadline(
    world: World, set_up: Callable[[Rank], Scene], milliseconds: int = SHORT_MILLISECONDS
) -> tuple[Scene, float]:
    """Run `set_up` on an adapter with a deadline. Return its result, and the deadline in seconds.

    A slow port may rightly give up during the set-up, so an error triples the deadline for another
    try. This cannot go on for ever: once the deadline exceeds the suite's timeout, a port that only
    waits for its deadline counts as hung.
    """
    loop = world.loop
    while True:
        seconds = milliseconds / 1000
        try:
            scene = set_up(with_deadline(world, milliseconds))
        except ViolationError as error:
            call = error.violation.call
            was_due = call and time.monotonic() - call.time > _EARLIEST_TIMER * seconds
            # Even an early error may be due to the deadline, if a background thread of the port met
            # it first. So retry any error while that is cheap.
            is_quick_to_try = 3 * seconds < loop.timeout
            may_be_slow = is_quick_to_try or (was_due and loop.has_deadlines)
            if error.violation.kind != "error" or not may_be_slow:
                raise
            milliseconds *= 3
            world.clear()
        else:
            # The case will wait for this deadline, and that wait must not count as a hang.
            loop.timeout += seconds
            return scene, seconds


def nudging(first_milliseconds: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a test start again with a longer deadline if a busy machine spoils its timing.

    The test gets its deadline as `milliseconds`. It must feed the port through `replies_despite` or
    `replies_despite_one`, which notice when the suite was too late.
    """

    def decorate(test: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(test)
        def until_in_time(world: World, **variant: object) -> None:
            milliseconds = first_milliseconds
            while milliseconds <= _LONGEST_NUDGED_MILLISECONDS:
                try:
                    return test(world, milliseconds=milliseconds, **variant)
                except _NudgedLateError as error:
                    # Start from the deadline in use, which `under_a_deadline` may have raised.
                    milliseconds = 3 * error.milliseconds
                    world.clear()
            raise HostLimitError("the host is too busy for the suite to time this case")

        return until_in_time

    return decorate


def replies_despite(
    call: AdapterCall,
    nudges: Iterable[Callable[[], object]],
    gap: float,
    since: float | None = None,
    has_hung_up: Condition = lambda: False,
) -> bool:
    """Give a nudge every `gap` seconds, and return True if the call ends all the same.

    `since` is when the port last made progress, by default the start of the call. The nudges stop
    once the port has hung up: the call is then over, however long the adapter takes to reply.
    """
    loop, longest_gap = call.rank.loop, 0.0
    # A nudge may take effect at any moment while it runs, so measure each gap from the start of one
    # nudge to the end of the next.
    last = since or call.request.time
    for nudge in nudges:
        start = time.monotonic()
        nudge()
        longest_gap, last = max(longest_gap, time.monotonic() - last), start
        if has_hung_up() or loop.pause(gap, until=call.has_replied):
            break
    else:
        if not loop.await_idle(until=call.has_replied):
            return False
    _refuse_long_gap(call, max(longest_gap, time.monotonic() - last))
    call.wait()
    return True


def replies_despite_one(call: AdapterCall, nudge: Callable[[], object], grace: float) -> bool:
    """Give one nudge, and return True if the call ends within `grace` seconds of it.

    The try counts only if the nudge came before the deadline, and the reply was seen before a
    restarted timeout could have expired.
    """
    loop, start = call.rank.loop, time.monotonic()
    nudge()
    if loop.await_idle(until=call.has_replied):
        _refuse_long_gap(call, time.monotonic() - call.request.time)
    loop.pause(grace, until=call.has_replied)
    if not loop.await_idle(until=call.has_replied):
        return False
    _refuse_long_gap(call, time.monotonic() - start)
    return True


def _refuse_long_gap(call: AdapterCall, seconds: float) -> None:
    """Raise `_NudgedLateError` if the call failed after a gap of about a whole deadline."""
    if seconds > _EARLIEST_TIMER * call.rank.deadline and not call.succeeds():
        raise _NudgedLateError(call.rank.deadline)
