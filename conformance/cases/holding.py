"""Provides the *hold*: a wait that outlasts the timers that people put in a transport."""

from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.events import Held, Place
from conformance.model.violation import Check

_SECONDS, _THOROUGH_SECONDS = 12, 65
# The margin lets a timer of exactly the hold's length fire before the hold ends.
MARGIN_SECONDS = 0.25


def hold_seconds(world: World) -> float:
    return _THOROUGH_SECONDS if world.thorough else _SECONDS


def hold(world: World, rank: Rank, place: Place) -> None:
    """Wait for the length of a hold, counted from when the port becomes idle."""
    world.loop.await_idle()
    world.recorder.add(Held(rank.name, hold_seconds(world), place))
    world.loop.pause(hold_seconds(world) + MARGIN_SECONDS)
    world.loop.await_idle()


def outlasts_hold(world: World, call: AdapterCall, place: Place) -> bool:
    """Hold a call that cannot finish yet. Return False if it failed at the port's own deadline."""
    call.expect_waiting(place.value)
    hold(world, call.rank, place)
    if call.reply and call.succeeds():
        call.fail(Check.WAITING, "wrong", f"`{call.verb}` to wait {place.value}, or to fail")
    return not call.reply
