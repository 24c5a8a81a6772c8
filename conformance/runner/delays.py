"""Measures how long a port sleeps and computes in calls that have nothing to wait for.

From outside, a port that sleeps before it acts looks like one that waits for its peer. So a run
first times a few plain calls, and cases then wait that much longer before they conclude anything
from silence.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from conformance.harness.rank import AdapterCall
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.model.ending import ProcessEnding
from conformance.model.implementation import Implementation
from conformance.model.violation import ViolationError
from conformance.system.activity import Idleness

# This maps a request's verb, such as "send", to seconds.
Delays = dict[str, float]

_SIZE, _LENGTH = 4, 67
# A port that hangs must not delay the run, so no sleep is measured beyond this.
_LONGEST_DELAY = 1.0
# A shorter sleep than this is ignored, because the suite always waits longer anyway.
_SHORTEST_DELAY = 0.001
# A longer sleep than this comes from the port, and not from the operating system.
_DELIBERATE_SLEEP = 0.01
# Less processor time than this is noise, from clock ticks or a runtime that is warming up.
_COMPUTING_SECONDS = 0.025


def measure_delays(
    implementation: Implementation, timeout: float, on_bad_end: Callable[[ProcessEnding], None]
) -> tuple[Delays, Delays]:
    """Return the port's longest sleep and its longest computation for each verb.

    A call that fails is ignored here, because the cases will find the fault.
    """
    sleeps: Delays = {}
    computes: Delays = {}

    def report_ending(role: str, ending: ProcessEnding) -> None:
        on_bad_end(replace(ending, origin=role))

    for role in BOTH:
        with World(implementation, role, timeout) as world:
            world.loop.wait_scale = min(1, _LONGEST_DELAY / timeout)
            world.on_bad_end = partial(report_ending, role)
            measure = partial(_make_plain_calls, world, sleeps, computes)
            # An attempt joins only once, and on a busy host the suite may miss a sleep in that
            # join. So a port that sleeps on purpose is measured twice.
            if not world.attempt(measure) and max(sleeps.values()) > _DELIBERATE_SLEEP:
                world.attempt(measure)
    return _notable(sleeps, _SHORTEST_DELAY), _notable(computes, _COMPUTING_SECONDS)


def _notable(delays: Delays, least: float) -> Delays:
    # `aggregate` is not measured, because it is only a wrapper around `allreduce`.
    delays = delays | {"aggregate": delays.get("allreduce", 0)}
    return {verb: seconds for verb, seconds in delays.items() if seconds >= least}


def _make_plain_calls(world: World, sleeps: Delays, computes: Delays) -> None:
    def time_call(call: AdapterCall, deliver: Callable[[], object] = lambda: None) -> None:
        for delays, seconds in zip((sleeps, computes), _delay_of(call, deliver), strict=True):
            delays[call.verb] = max(delays.get(call.verb, 0), seconds)

    if world.role == "worker":
        world.listen()
        joining = world.start_worker(1, _SIZE)
        time_call(joining)
        peers = [world.accepted()]
    else:
        joining, peers = world.start_coordinator(_SIZE), []
        time_call(joining, lambda: peers.extend(map(world.scripted_worker, range(1, _SIZE))))
    rank, values = joining.rank, world.fresh(_LENGTH)

    def all_send() -> None:
        for peer in peers:
            peer.send_frame(values)

    for _ in range(2):
        time_call(rank.send(0, values))
        time_call(rank.recv(0), lambda: peers[0].send_frame(values))
        time_call(rank.allreduce(values), all_send)
    for peer in peers:
        peer.close()
    time_call(rank.close())
    world.pool.release(rank.process)


def _delay_of(call: AdapterCall, deliver: Callable[[], object]) -> tuple[float, float]:
    """Return how long the adapter sleeps and computes in a call. `deliver` plays the peers' part.

    Unlike elapsed time, these two times do not grow on a busy machine.
    """
    loop, activity = call.rank.loop, call.rank.process.activity
    before = activity.processor_seconds()
    # Delivering just as a polling port falls asleep measures the whole of its sleep.
    loop.await_idle(until=call.has_replied)
    deliver()
    idleness = Idleness([activity])

    def has_replied() -> bool:
        if not call.has_replied():
            idleness.sample()
        return call.has_replied() or idleness.slept > _LONGEST_DELAY

    loop.poll(loop.timeout, has_replied)
    if not call.reply:
        raise ViolationError(call.hang())
    call.expect_ok()
    return idleness.slept, activity.processor_seconds() - before
