"""How slow a port is by itself.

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

# Seconds by request.
Delays = dict[str, float]

_SIZE, _LENGTH = 4, 67
# A port that is broken, and not slow, must not hold the run up.
_LONGEST_DELAY = 1.0
# Less than this is covered by every wait anyway.
_SHORTEST_DELAY = 0.001
# More than this is the port's own doing, and not the system's.
_PLAIN_SLEEP = 0.01
# Processor time comes in ticks, and a runtime that warms up uses some too.
_COMPUTING_SECONDS = 0.025


def measure_delays(
    implementation: Implementation, timeout: float, on_bad_end: Callable[[ProcessEnding], None]
) -> tuple[Delays, Delays]:
    """Of sleeping, and of computing. Failures are ignored here, and left for the cases to find."""
    sleeps: Delays = {}
    computes: Delays = {}

    def tell(role: str, ending: ProcessEnding) -> None:
        on_bad_end(replace(ending, origin=role))

    for role in BOTH:
        with World(implementation, role, timeout) as world:
            world.loop.wait_scale = min(1, _LONGEST_DELAY / timeout)
            world.on_bad_end = partial(tell, role)
            measure = partial(_make_plain_calls, world, sleeps, computes)
            # A busy suite may miss the sleep in the one join, so a port that sleeps joins again.
            if not world.attempt(measure) and max(sleeps.values()) > _PLAIN_SLEEP:
                world.attempt(measure)
    return _notable(sleeps, _SHORTEST_DELAY), _notable(computes, _COMPUTING_SECONDS)


def _notable(delays: Delays, least: float) -> Delays:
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
    """The times that the adapter sleeps and computes, which a busy machine does not lengthen."""
    loop, activity = call.rank.loop, call.rank.process.activity
    before = activity.processor_seconds()
    # A port that polls is now at the start of its sleep.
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
