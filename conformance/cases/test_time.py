"""Tests long waits between calls: nothing may happen just because time has passed."""

import time
from dataclasses import replace

from conformance.cases.coincidence import FACTORS, Cast, Coincidence, steps_of
from conformance.cases.holding import MARGIN_SECONDS, hold, hold_seconds
from conformance.cases.registry import holds, rule
from conformance.harness.expect import setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.model.events import Held, Place
from conformance.scenario.player import play
from conformance.scenario.steps import Join, Step, Values, Wait, only, recv, send, writes
from conformance.spec.oracle import frame

_LONG = 20_001
_GAP_SECONDS = 0.25
_SIMPLEST = Coincidence(**{name: values[0] for name, values in FACTORS.items()})
_SLOW_PATHS = (
    replace(_SIMPLEST, call="recv", size="tiny", peer="last", split="in-count", error="bad-send"),
    replace(_SIMPLEST, call="allreduce", size="large", split="in-values", coalesced="small-after"),
    replace(_SIMPLEST, call="send", size="huge", reader="slow", error="bad-recv"),
)


@rule("time.idle", BOTH, "after-join")
@holds
def test_an_unused_transport(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    hold(world, scripted.rank, Place.IDLE)
    scripted.expect_silence()
    scripted.check_round(5)
    scripted.check_usable()


@rule("time.idle", BOTH, "after-use")
@holds
def test_a_transport_with_buffers_to_give_back(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    with setup():
        _use_with_long_frames(scripted)
    hold(world, scripted.rank, Place.IDLE)
    scripted.expect_silence()
    _use_with_long_frames(scripted)


@rule("time.idle", BOTH, "after-troubles")
@holds
def test_a_transport_that_has_taken_its_slow_paths(world: World) -> None:
    """A timer that was set for a split frame, a stalled reader or an error must be cleared."""
    cast = Cast.of(world.role, 3)
    steps: list[Step] = [cast.world(has_small_buffers=True)]
    if world.role == "coordinator":
        for worker in cast.peers:
            steps += [Join(only(worker), up_to=worker), writes(worker)]
    steps += [step for row in _SLOW_PATHS for step in steps_of(cast, row)]
    steps.append(Wait(hold_seconds(world) + MARGIN_SECONDS))
    for peer in cast.peers:
        steps += [send(cast.port, peer, Values(3)), recv(cast.port, peer), writes(peer, Values(2))]
    steps += [step for row in _SLOW_PATHS[:-1] for step in steps_of(cast, row)]
    play(world, tuple(steps))


@rule("time.idle", BOTH, "unread-frames")
@holds
def test_frames_that_wait_to_be_read(world: World) -> None:
    """During the hold, a port that reads ahead keeps whole frames and the start of one more."""
    scripted = ScriptedWorld.join(world, 4)
    queues = [[scripted.fresh(length) for length in (2, 3, _LONG, 5)] for _ in scripted.peers]
    streams = [b"".join(map(frame, frames)) for frames in queues]
    # The streams stop inside the last frame's values, inside its count, and just before it.
    cuts = (-10, -22, -24)
    for index, (peer, stream) in enumerate(zip(scripted.peers, streams, strict=True)):
        peer.write(stream[: cuts[index]], "three frames, and perhaps the start of a fourth")
        with setup():
            scripted.rank.recv(index).expect_values(queues[index][0])
    hold(world, scripted.rank, Place.UNREAD)
    for index, (peer, stream) in enumerate(zip(scripted.peers, streams, strict=True)):
        # The port may reuse the buffers of the waiting frames for these new frames.
        later = [scripted.fresh(len(values)) for values in queues[index]]
        peer.write(stream[cuts[index] :] + b"".join(map(frame, later)), "the rest, and four more")
        peer.await_effect(0)
        for values in queues[index][1:] + later:
            scripted.rank.recv(index).expect_values(values)
    scripted.check_usable()


@rule("time.idle", BOTH, "part-of-a-frame")
@holds
def test_the_start_of_a_frame_that_came_with_the_last_one(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    unfinished = []
    # One stream stops inside the count, and the other inside the values.
    for index, (peer, cut) in enumerate(zip(scripted.peers, (2, 9), strict=False)):
        first, second = scripted.fresh(3), scripted.fresh(3)
        peer.write(frame(first) + frame(second)[:cut], "a frame, and the start of the next")
        with setup():
            scripted.rank.recv(index).expect_values(first)
        unfinished.append((peer, cut, second))
    hold(world, scripted.rank, Place.UNREAD)
    for index, (peer, cut, values) in enumerate(unfinished):
        peer.write(frame(values)[cut:], "the rest")
        scripted.rank.recv(index).expect_values(values)
    scripted.check_usable()


@rule("stream.queued-before-close", BOTH, "held-recv")
@holds
def test_frames_that_wait_behind_a_peers_close(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    frames = [scripted.fresh(3), scripted.fresh(2000)]
    for values in frames:
        scripted.peers[0].send_frame(values)
    scripted.peers[0].close()
    hold(world, scripted.rank, Place.UNREAD)
    for values in frames:
        scripted.rank.recv(0).expect_values(values)


@rule("time.old-connection", BOTH, "steady-use")
@holds
def test_a_connection_that_is_never_idle(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    with setup():
        scripted.check_usable()
    start, age = time.monotonic(), 0.0
    while age <= hold_seconds(world):
        world.loop.pause(_GAP_SECONDS)
        age = time.monotonic() - start
        scripted.forget_calls()
        world.recorder.add(Held(scripted.rank.name, round(age, 1), Place.IN_USE))
        scripted.check_usable()
    # A call that blocks briefly can trip a timer that a call with its bytes ready never checks.
    receiving, values = scripted.rank.recv(0), scripted.fresh(3)
    receiving.expect_waiting("for a frame", seconds=0.05)
    scripted.peers[0].send_frame(values)
    receiving.expect_values(values)
    _use_with_long_frames(scripted)


def _use_with_long_frames(scripted: ScriptedWorld) -> None:
    scripted.check_both_ways(_LONG)
    scripted.check_round(_LONG)
    scripted.check_usable()
