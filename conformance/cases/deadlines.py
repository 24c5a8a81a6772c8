"""Setting a scene under a short deadline, which a slow machine must not fail."""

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
# A timer may fire a little early, from this share of its time on.
_EARLIEST_TIMER = 0.9


class _NudgedLateError(Exception):
    """The port was left alone for so long that any kind of timeout could have ended its call."""

    def __init__(self, deadline: float) -> None:
        super().__init__(deadline)
        self.milliseconds = round(1000 * deadline)


def with_deadline(world: World, milliseconds: int) -> Rank:
    rank = world.spawn("rank 1" if world.role == "worker" else "rank 0")
    rank.request("timeout", milliseconds).expect_ok()
    rank.deadline = milliseconds / 1000
    return rank


def under_a_deadline(
    world: World, set_up: Callable[[Rank], Scene], milliseconds: int = SHORT_MILLISECONDS
) -> tuple[Scene, float]:
    """The scene, and the deadline in seconds: the shortest under which it could be set up.

    A port that gives up at its deadline is right, however slow it is, so it gets a longer one.
    That ends, since a port that does nothing hangs once its deadline is beyond the timeout.
    """
    loop = world.loop
    while True:
        seconds = milliseconds / 1000
        try:
            scene = set_up(with_deadline(world, milliseconds))
        except ViolationError as error:
            call = error.violation.call
            was_due = call and time.monotonic() - call.time > _EARLIEST_TIMER * seconds
            # An early error may be the deadline's too, if a thread of the port met it.
            is_quick_to_try = 3 * seconds < loop.timeout
            may_be_slow = is_quick_to_try or (was_due and loop.has_deadlines)
            if error.violation.kind != "error" or not may_be_slow:
                raise
            milliseconds *= 3
            world.clear()
        else:
            # The case goes on to wait for this deadline, which is no hang.
            loop.timeout += seconds
            return scene, seconds


def nudging(first_milliseconds: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a test that calls `replies_despite` or `replies_despite_one`.

    It is given its deadline as `milliseconds`. If a busy machine makes a nudge late, the test
    starts again with a longer one.
    """

    def decorate(test: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(test)
        def until_in_time(world: World, **variant: object) -> None:
            milliseconds = first_milliseconds
            while milliseconds <= _LONGEST_NUDGED_MILLISECONDS:
                try:
                    return test(world, milliseconds=milliseconds, **variant)
                except _NudgedLateError as error:
                    # The test may have needed a longer deadline than it was given.
                    milliseconds = 3 * error.milliseconds
                    world.clear()
            raise HostLimitError("the host is too busy to keep time")

        return until_in_time

    return decorate


def replies_despite(
    call: AdapterCall,
    nudges: Iterable[Callable[[], object]],
    gap: float,
    since: float | None = None,
    has_hung_up: Condition = lambda: False,
) -> bool:
    """Each nudge is some progress, which would restart a timeout that is not a deadline.

    The port has had no progress `since` then, or else since the call was made. Once it has hung
    up, the call is over, however long the adapter then takes to write its reply.
    """
    loop, longest_gap = call.rank.loop, 0.0
    # A nudge takes effect at some time while it runs, so a gap counts from the start of one.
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
    """The port must see the nudge before its deadline, and the suite a reply before the next."""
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
    if seconds > _EARLIEST_TIMER * call.rank.deadline and not call.succeeds():
        raise _NudgedLateError(call.rank.deadline)
