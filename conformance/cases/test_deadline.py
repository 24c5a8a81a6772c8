"""Deadlines, for adapters that take the optional `timeout` request."""

import time

from conformance.cases.deadlines import SHORT_MILLISECONDS, under_a_deadline, with_deadline
from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import BEYOND_BUFFERS
from conformance.harness.rank import Call
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import Check, fail
from conformance.spec.oracle import frame


@rule("deadline.join", COORDINATOR)
@variants(has_stray={"nobody-comes": False, "silent-connection": True})
def test_coordinator_gives_up(world: World, has_stray: bool) -> None:
    rank = with_deadline(world, SHORT_MILLISECONDS)
    start = time.monotonic()
    joining = world.start_coordinator(2, rank)
    if has_stray:
        world.try_to_connect("scripted stray")
    _expect_timeout(joining, start, SHORT_MILLISECONDS / 1000)


@rule("deadline.join", WORKER, "nobody-listens")
def test_worker_stops_retrying(world: World) -> None:
    world.start_worker(1, 2, with_deadline(world, SHORT_MILLISECONDS)).expect_error()


@rule("deadline.call", BOTH, "silent")
@variants(verb=labelled("recv", "allreduce"))
def test_a_silent_peer(world: World, verb: str) -> None:
    scripted, seconds = under_a_deadline(world, lambda rank: ScriptedWorld.join(world, rank=rank))
    start = time.monotonic()
    call = scripted.rank.recv(0) if verb == "recv" else scripted.rank.allreduce(scripted.fresh(3))
    _expect_timeout(call, start, seconds)


@rule("deadline.call", BOTH, "drip")
@variants(verb=labelled("recv", "allreduce"))
def test_a_peer_that_sends_a_byte_now_and_then(world: World, verb: str) -> None:
    scripted, seconds = under_a_deadline(world, lambda rank: ScriptedWorld.join(world, rank=rank))
    gap = seconds / 5
    drips = int((seconds + world.loop.timeout) / gap)
    call = (
        scripted.rank.recv(0) if verb == "recv" else scripted.rank.allreduce(scripted.fresh(drips))
    )
    for byte in frame(scripted.fresh(drips))[:drips]:
        scripted.peers[0].write(bytes([byte]), "one more byte")
        if world.loop.pause(gap, until=call.has_replied):
            call.expect_error()
            return
    seen = f"it was still reading after {drips * gap:.1f} s"
    call.fail(Check.ERROR, "hang", f"`{verb}` to fail after {seconds} s", seen)


@rule("deadline.call", BOTH, "unread-send")
def test_a_peer_that_never_reads(world: World) -> None:
    scripted, _ = under_a_deadline(world, lambda rank: ScriptedWorld.join(world, rank=rank))
    scripted.peers[0].stop_reading()
    values = scripted.fresh(BEYOND_BUFFERS)
    for _ in range(15):
        if not scripted.rank.send(0, values).succeeds():
            return
    fail(Check.ERROR, "wrong", "a send that nobody reads to time out", "over 64 MiB were taken")


def _expect_timeout(call: Call, start: float, seconds: float) -> None:
    call.expect_error()
    # A slow machine can only make the error later, so this bound is safe.
    if (took := time.monotonic() - start) < seconds / 2:
        call.fail(
            Check.WAITING,
            "error",
            f"`{call.verb}` to wait {seconds} s",
            f"it failed in {took:.3f} s",
        )
