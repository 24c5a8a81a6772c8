"""Tests a second transport in one process, after each way in which the first can end."""

from collections.abc import Callable

from conformance.cases.pasts import failed_a_join, lost_a_peer_inside_a_frame, met_a_mismatch
from conformance.cases.registry import rule, variants
from conformance.cases.samples import expect_info
from conformance.harness.expect import setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.model.violation import Check
from conformance.spec.oracle import frame


def coordinated(world: World) -> None:
    _use(ScriptedWorld.join(world, 5, role="coordinator"))


def worked(world: World) -> None:
    _use(ScriptedWorld.join(world, 7, role="worker"))


def left_a_frame_unread(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for index, peer in enumerate(scripted.peers):
        values = scripted.fresh(2)
        peer.write(frame(values) + frame(scripted.fresh(3)), "two frames")
        scripted.rank.recv(index).expect_values(values)


PASTS = {
    "coordinating": coordinated,
    "working": worked,
    "unread-frame": left_a_frame_unread,
    "failed-join": failed_a_join,
    "mismatch": met_a_mismatch,
    "lost-peer": lost_a_peer_inside_a_frame,
}


@rule("join.starts-afresh", BOTH, "after")
@variants(past=PASTS)
def test_the_past_is_forgotten(world: World, past: Callable[[World], None]) -> None:
    with setup():
        past(world)
    # The harness hands the same process to each later join.
    for size in (3, 6, 2):
        scripted = ScriptedWorld.check_join(world.again(), size)
        expect_info(
            scripted.rank, Check.OWN_RANK, {"0" if scripted.is_coordinator else str(size - 1)}
        )
        sizes = {str(size)} if scripted.is_coordinator else {str(size), "?", "2"}
        expect_info(scripted.rank, Check.WORLD_SIZE, sizes)
        scripted.check_usable()
        scripted.check_round(9)


def _use(scripted: ScriptedWorld) -> None:
    scripted.check_usable()
    scripted.rank.request("info").expect_ok()
