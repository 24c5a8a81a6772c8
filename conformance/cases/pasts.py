"""Plays transports that end in a failure, for cases that then use the same process again."""

from conformance.cases.samples import start_bad_round, start_reading
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.spec.oracle import frame


def failed_a_join(world: World) -> None:
    joining = world.start_coordinator(3)
    world.scripted_worker(1).settle(0.02)
    world.scripted_worker(0)
    joining.expect_error()


def met_a_mismatch(world: World) -> None:
    start_bad_round(ScriptedWorld.join(world, 3), 5, 6).expect_error()


def lost_a_peer_inside_a_frame(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    reducing, due = start_reading(scripted, "allreduce", 5)
    scripted.peers[-1].write(frame(due)[:10], "the start of a frame")
    scripted.peers[-1].close()
    reducing.expect_error()
