"""Tests frames of the wrong length in an all-reduce."""

from conformance.cases.registry import labelled, rule, uses_up_process, variants
from conformance.cases.samples import FAR_WORKERS, NEAR_WORKERS, start_bad_round, start_reading
from conformance.harness.expect import expect_no_whole_frame, setup
from conformance.harness.process_world import ProcessWorld
from conformance.harness.rank import AdapterCall
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORLD
from conformance.model.violation import Check
from conformance.spec.arrays import Bits, bits, patterns, same, show
from conformance.spec.oracle import frame, rank_order_sum

_TIME_TO_FAIL_SECONDS = 0.5
# Each pair is the port's length and the peer's. Some pairs look equal if cut to 8 or 16 bits, if
# bytes are taken for elements, if rounded to whole vectors, or under numpy's broadcasting.
MISMATCHES = {
    f"{own}-gets-{other}": (own, other)
    for own, other in [
        (4, 3), (3, 4), (4, 0), (0, 4), (1, 0), (0, 1), (4, 1), (1, 4), (2, 8), (8, 2), (6, 7),
        (3, 259), (259, 3), (3, 65_539), (65_539, 3), (70_001, 70_000), (70_000, 70_001),
        (65_536, 131_072), (131_072, 65_536),
    ]
}  # fmt: skip


@rule("mismatch.is-an-error", BOTH)
@variants(lengths=MISMATCHES)
def test_a_frame_of_another_length(world: World, lengths: tuple[int, int]) -> None:
    start_bad_round(ScriptedWorld.join(world), *lengths).expect_error()


@rule("mismatch.is-an-error", COORDINATOR, "rank", other=6)
@variants(place=FAR_WORKERS)
@rule("mismatch.is-an-error", COORDINATOR, "rank")
@variants(place=NEAR_WORKERS, other={"shorter": 4, "longer": 6, "empty": 0})
def test_any_worker_may_have_the_wrong_length(
    world: World, place: tuple[int, int], other: int
) -> None:
    size, number = place
    start_bad_round(ScriptedWorld.join(world, size), 5, other, number - 1).expect_error()


@rule("mismatch.is-an-error", BOTH, "later-round")
@variants(lengths={"peer-changes": (6, 5), "only-we-change": (5, 6), "fits-old-buffer": (3, 6)})
def test_every_round_is_checked(world: World, lengths: tuple[int, int]) -> None:
    scripted = ScriptedWorld.join(world, 3)
    with setup():
        scripted.check_round(6)
        scripted.check_round(6)
    start_bad_round(scripted, *lengths).expect_error()


@rule("mismatch.is-an-error", COORDINATOR)
@variants(lengths={"workers-agree": (3, 3), "total-is-right": (3, 5)})
def test_several_workers_are_wrong(world: World, lengths: tuple[int, int]) -> None:
    scripted = ScriptedWorld.join(world, 3)
    reducing = scripted.rank.allreduce(scripted.fresh(4))
    reducing.expect_waiting("for the workers' frames")
    for peer, length in zip(scripted.peers, lengths, strict=True):
        peer.send_frame(scripted.fresh(length))
    reducing.expect_error()


@rule("mismatch.is-an-error", WORLD)
@variants(lengths=labelled((4, 3), (3, 4), (4, 4, 3), (4, 5, 4), (2, 4, 4, 4)))
def test_a_mismatch_among_real_processes(world: World, lengths: tuple[int, ...]) -> None:
    processes = ProcessWorld.of(world, len(lengths))
    with setup():
        processes.check_round(4)
    processes.check_mismatch(lengths)


@rule("mismatch.no-result", COORDINATOR, "rank")
@variants(number=labelled(1, 2, 3), length=labelled(4, 70_001))
@uses_up_process
def test_no_worker_gets_a_sum(world: World, number: int, length: int) -> None:
    scripted = ScriptedWorld.join(world, 4)
    with setup():
        start_bad_round(scripted, length, length - 1, number - 1).expect_error()
    scripted.shut_down()
    for peer in scripted.peers:
        expect_no_whole_frame(peer)


@rule("mismatch.no-stale-round", COORDINATOR, "other-workers-frame")
def test_an_unread_frame_is_not_summed_later(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    reducing = scripted.rank.allreduce(bits([1]))
    reducing.expect_waiting("for the workers' frames")
    scripted.peers[0].write(frame(bits([10, 20])) + frame(bits([2000])), "[10, 20], then [2000]")
    # A port that reads in the order of arrival must meet the bad frame first too.
    world.loop.await_idle(_TIME_TO_FAIL_SECONDS, until=reducing.has_replied)
    scripted.peers[1].write(frame(bits([100])) + frame(bits([30_000])), "[100], then [30000]")
    with setup():
        reducing.expect_error()
    _expect_error_or(scripted.rank.allreduce(bits([5])), bits([32_005]))


@rule("mismatch.no-stale-round", BOTH, "unread-payload")
def test_an_unread_payload_is_not_taken_for_a_frame(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    reducing, _ = start_reading(scripted, "allreduce", 1)
    looks_like_a_frame = patterns([1, bits([100])[0]])
    scripted.peers[0].write(frame(looks_like_a_frame) + frame(bits([2000])), "count 2, then [2000]")
    with setup():
        reducing.expect_error()
    right = bits([2005 if scripted.is_coordinator else 2000])
    _expect_error_or(scripted.rank.allreduce(bits([5])), right)


@rule("mismatch.no-stale-round", BOTH, "after")
@variants(lengths={"shorter": (5, 4), "empty": (5, 0), "long": (20_001, 20_002)})
def test_any_mismatch_leaves_nothing_stale(world: World, lengths: tuple[int, int]) -> None:
    """A middle worker sends the wrong length, and the later workers' frames are still unread."""
    own, other = lengths
    scripted = ScriptedWorld.join(world, 6)
    with setup():
        scripted.check_round(own)
        start_bad_round(scripted, own, other, len(scripted.peers) // 2).expect_error()
    inputs = scripted.inputs(own)
    reducing = scripted.rank.allreduce(inputs[0])
    for peer, values in zip(scripted.peers, scripted.due(inputs), strict=True):
        peer.send_frame(values)
    _expect_error_or(reducing, rank_order_sum(inputs))


def _expect_error_or(reducing: AdapterCall, right: Bits) -> None:
    if reducing.succeeds() and not same(right, reducing.values()):
        expected = f"an error or {show(right)} from the round after a mismatch"
        seen = f"{reducing.rank.name} returned {show(reducing.values())} with no error"
        reducing.fail(Check.VALUES, "wrong", expected, seen)
