"""Keeping a port waiting for longer than the timers that people put in a transport."""

from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.events import Held, Place
from conformance.model.violation import Check

_SECONDS, _THOROUGH_SECONDS = 12, 65
# So that a timer of exactly the hold's length has fired, and does not race the end of the hold.
MARGIN_SECONDS = 0.25


def hold_seconds(world: World) -> float:
    return _THOROUGH_SECONDS if world.thorough else _SECONDS


def hold(world: World, rank: Rank, place: Place) -> None:
    """From the moment that the port has nothing left to do."""
    world.loop.await_idle()
    world.recorder.add(Held(rank.name, hold_seconds(world), place))
    world.loop.pause(hold_seconds(world) + MARGIN_SECONDS)
    world.loop.await_idle()


def outlasts_hold(world: World, call: AdapterCall, place: Place) -> bool:
    """For a call that cannot finish yet. False if it has ended at a deadline of the port's own."""
    call.expect_waiting(place.value)
    hold(world, call.rank, place)
    if call.reply and call.succeeds():
        call.fail(Check.WAITING, "wrong", f"`{call.verb}` to wait {place.value}, or to fail")
    return not call.reply
