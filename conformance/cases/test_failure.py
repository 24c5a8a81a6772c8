"""Tests peers that die, and what a failed call may leave behind."""

from collections.abc import Sequence

from conformance.cases.registry import labelled, limits_memory, rule, variants
from conformance.cases.samples import (
    BEYOND_BUFFERS,
    ENDINGS,
    FAR_WORKERS,
    FRAME_PARTS,
    HUGE_COUNTS,
    MEMORY_ALLOWANCE,
    NEAR_WORKERS,
    READING_VERBS,
    Ending,
    start_bad_round,
    start_blocked_write,
    start_reading,
)
from conformance.harness.expect import expect_end, expect_release, setup
from conformance.harness.scripted_world import Reduction, ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.model.violation import Check, ViolationError, fail
from conformance.network.peer import ScriptedPeer
from conformance.spec.oracle import frame, u32

SIZES = {"small": 5, "large": 300_001}
ENOUGH_SENDS = 50


@rule("failure.end-of-stream", BOTH)
@variants(verb=READING_VERBS, end=ENDINGS, part={"before": [0], **FRAME_PARTS})
def test_the_stream_ends_at_any_byte(
    world: World, verb: str, end: Ending, part: Sequence[int]
) -> None:
    for offset in part:
        _expect_truncation_error(ScriptedWorld.join(world.again()), verb, 2, offset, end)


@rule("failure.end-of-stream", BOTH, "long")
@variants(verb=READING_VERBS, offset=labelled(4 + 2**16, 2**18, 4 + 4 * 70_001 - 1))
def test_the_stream_ends_in_a_long_frame(world: World, verb: str, offset: int) -> None:
    _expect_truncation_error(ScriptedWorld.join(world), verb, 70_001, offset, ScriptedPeer.close)


@rule("failure.end-of-stream", BOTH, "later")
@variants(verb=READING_VERBS, offset=labelled(0, 2, 4, 9))
def test_old_bytes_do_not_fill_the_gap(world: World, verb: str, offset: int) -> None:
    scripted = ScriptedWorld.join(world)
    with setup():
        scripted.check_recv(scripted.fresh(3))
        scripted.check_round(3)
    _expect_truncation_error(scripted, verb, 3, offset, ScriptedPeer.half_close)


@rule("failure.end-of-stream", BOTH, "empty")
@variants(verb=READING_VERBS, offset=labelled(0, 1, 3))
def test_the_end_is_not_an_empty_frame(world: World, verb: str, offset: int) -> None:
    _expect_truncation_error(ScriptedWorld.join(world), verb, 0, offset, ScriptedPeer.half_close)


@rule("failure.end-of-stream", COORDINATOR, "rank", offset=9)
@variants(place=FAR_WORKERS)
@rule("failure.end-of-stream", COORDINATOR, "rank")
@variants(place=NEAR_WORKERS, offset={"at-0": 0, "at-9": 9})
def test_any_workers_stream_may_end(world: World, place: tuple[int, int], offset: int) -> None:
    size, number = place
    # After a half-close no write fails, so the port must notice the end by reading.
    end = ScriptedPeer.half_close
    _expect_truncation_error(
        ScriptedWorld.join(world, size), "allreduce", 3, offset, end, number - 1
    )


@rule("failure.buffer-unchanged", BOTH)
@variants(cause=labelled("shorter", "longer", "truncated", "closed", "reset"), length=SIZES)
def test_a_failed_round_changes_nothing(world: World, cause: str, length: int) -> None:
    _fail_a_round(ScriptedWorld.join(world), cause, length)
    scripted = ScriptedWorld.join(world.again(), 3)
    with setup():
        scripted.check_round(7)
    _fail_a_round(scripted, cause, length)


@rule("failure.buffer-unchanged", COORDINATOR, "rank")
@variants(number=labelled(1, 3, 5, 9), cause=labelled("longer", "truncated"))
def test_a_round_may_fail_at_any_worker(world: World, number: int, cause: str) -> None:
    _fail_a_round(ScriptedWorld.join(world, 10), cause, 67, number - 1)


@rule("failure.buffer-unchanged", COORDINATOR, "broadcast")
@variants(number=labelled(1, 2))
def test_a_failed_broadcast_changes_nothing(world: World, number: int) -> None:
    scripted = ScriptedWorld.join(world, 3)
    reduction = scripted.start_allreduce(scripted.inputs(5))
    leaver = scripted.peers[number - 1]
    leaver.send_frame(reduction.due[number - 1])
    leaver.settle(0.02)
    leaver.reset()
    reduction.deliver_except(number - 1)
    _expect_right_or_unchanged(reduction)


@rule("failure.dead-peer", COORDINATOR, "broadcast")
@variants(end=ENDINGS)
def test_a_worker_leaves_before_a_large_broadcast(world: World, end: Ending) -> None:
    scripted = ScriptedWorld.join(world, 3)
    reduction = scripted.start_allreduce(scripted.inputs(BEYOND_BUFFERS))
    scripted.peers[0].stop_reading()
    reduction.deliver_except()
    scripted.peers[0].flush()
    scripted.peers[0].settle()
    end(scripted.peers[0])
    _expect_right_or_unchanged(reduction)


@rule("failure.dead-peer", BOTH, "blocked")
@variants(verb=labelled("send", "allreduce"))
def test_a_peer_dies_while_a_write_waits(world: World, verb: str) -> None:
    scripted = ScriptedWorld.join(world)
    peer, values = scripted.peers[0], scripted.fresh(BEYOND_BUFFERS)
    peer.stop_reading()
    call = scripted.rank.send(0, values) if verb == "send" else scripted.rank.allreduce(values)
    if scripted.is_coordinator and verb == "allreduce":
        peer.send_frame(values)
    # The close leaves bytes unread, so it sends a reset. A half-close before it turns the port's
    # error into EPIPE, which comes with SIGPIPE.
    peer.half_close()
    peer.stall(call.has_replied)
    peer.close()
    call.wait()


@rule("failure.dead-peer", BOTH, "send")
@variants(end=ENDINGS, length={**SIZES, "empty": 0})
def test_sends_to_a_dead_peer(world: World, end: Ending, length: int) -> None:
    scripted = ScriptedWorld.join(world)
    with setup():
        scripted.check_send(scripted.fresh(2))
    end(scripted.peers[0])
    # The first write provokes a reset, the second reports it, and only the third raises SIGPIPE.
    for _ in range(4):
        scripted.rank.send(0, scripted.fresh(length)).wait()


@rule("failure.dead-peer", BOTH, "allreduce")
@variants(end=ENDINGS, length=SIZES)
def test_a_round_with_a_dead_peer(world: World, end: Ending, length: int) -> None:
    scripted = ScriptedWorld.join(world)
    with setup():
        scripted.check_round(2)
    end(scripted.peers[0])
    for _ in range(3):
        values = scripted.fresh(length)
        scripted.rank.allreduce(values).expect_error()
        scripted.rank.expect_buffer_unchanged(values)


@rule("failure.huge-count", BOTH)
@variants(verb=READING_VERBS, count=HUGE_COUNTS)
@limits_memory
def test_a_huge_count_is_never_a_success(world: World, verb: str, count: int) -> None:
    scripted = ScriptedWorld.join(world)
    scripted.rank.process.limit_memory_growth(MEMORY_ALLOWANCE)
    # Use the length that the count would have if it wrapped, so that a wrapping port succeeds.
    call, due = start_reading(scripted, verb, 1 if count % 2 else 0)
    scripted.peers[0].write(u32(count) + frame(due)[4:], f"count {count}, and no more")
    try:
        scripted.peers[0].half_close()
        call.expect_error()
        scripted.rank.close().wait()
    except ViolationError as error:
        if error.violation.kind != "crash":
            raise
        world.note = "the adapter died on a huge count, which only limit.huge-count forbids"


@rule("failure.others-told", COORDINATOR)
@variants(other={"mismatch": 3, "dead-worker": None})
def test_the_other_worker_is_not_left_waiting(world: World, other: int | None) -> None:
    scripted = ScriptedWorld.join(world, 3)
    reducing = start_bad_round(scripted, 4, other)
    with setup():
        reducing.expect_error()
    expect_end(scripted.peers[0])


@rule("failure.others-told", COORDINATOR, "many")
@variants(
    cause=labelled("mismatch", "reset"),
    place={"first-of-70": (70, 0, 4), "inside-long-frames": (6, 2, 140_001)},
)
def test_every_other_worker_is_told(world: World, cause: str, place: tuple[int, int, int]) -> None:
    size, index, length = place
    scripted = ScriptedWorld.join(world, size)
    with setup():
        scripted.check_round(2)
    reducing, due = start_reading(scripted, "allreduce", length, index)
    culprit = scripted.peers[index]
    if cause == "mismatch":
        culprit.send_frame(due[:-1])
    else:
        culprit.write(frame(due)[: 2 * length], "half of a frame")
        culprit.reset()
    with setup():
        reducing.expect_error()
    for peer in scripted.peers:
        if peer is not culprit:
            expect_end(peer)


@rule("failure.others-told", COORDINATOR, "blocked-writer")
def test_a_worker_that_is_blocked_in_its_write_is_told(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    culprit, writer = scripted.peers
    values = scripted.fresh(SIZES["large"])
    reducing = scripted.rank.allreduce(values)
    reducing.expect_waiting("for the workers' frames")
    start_blocked_write(writer, values)
    culprit.close()
    with setup():
        reducing.expect_error()
    expect_release(writer)


@rule("failure.noticed-promptly", COORDINATOR, "rank")
@variants(place=FAR_WORKERS, end=ENDINGS)
@rule(
    "failure.noticed-promptly",
    COORDINATOR,
    "behind-a-silent-worker",
    place=(4, 2),
    end=ScriptedPeer.close,
)
def test_a_death_among_silent_workers(world: World, place: tuple[int, int], end: Ending) -> None:
    size, number = place
    scripted = ScriptedWorld.join(world, size)
    reducing = scripted.rank.allreduce(scripted.fresh(4))
    reducing.expect_waiting("for the workers' frames")
    end(scripted.peers[number - 1])
    reducing.expect_error()


@rule("failure.noticed-promptly", COORDINATOR)
@variants(
    # Each entry is how many bytes the slow worker and the dying worker have written.
    written={
        "behind-half-a-count": (2, 0),
        "behind-half-a-frame": (10, 0),
        "inside-a-count": (0, 2),
        "after-a-count": (0, 4),
        "inside-a-frame": (0, 10),
    },
    length={"short": 5, "long": 140_001},
)
def test_a_death_among_unfinished_frames(
    world: World, written: tuple[int, int], length: int
) -> None:
    scripted = ScriptedWorld.join(world, 4)
    with setup():
        scripted.check_round(2)
    reduction = scripted.start_allreduce(scripted.inputs(length))
    for index, size in zip((0, 2), written, strict=True):
        scripted.peers[index].write(frame(reduction.due[index])[:size], "the start of a frame")
        reduction.call.expect_waiting("for the workers' frames")
    scripted.peers[2].close()
    reduction.call.expect_error()


@rule("failure.write-reported", BOTH, "send")
@variants(
    # Each entry is the world size, the length of the frames, and how the last peer ends.
    shape={
        "": (2, 50_000, ScriptedPeer.reset),
        "short-after-close": (2, 3, ScriptedPeer.close),
        "empty-to-last-of-10": (10, 0, ScriptedPeer.reset),
    }
)
def test_a_failed_write_is_an_error(world: World, shape: tuple[int, int, Ending]) -> None:
    size, length, end = shape
    scripted = ScriptedWorld.join(world, size)
    index = len(scripted.peers) - 1
    with setup():
        scripted.check_send(scripted.fresh(2), index)
    end(scripted.peers[index])
    for _ in range(ENOUGH_SENDS):
        if not scripted.rank.send(index, scripted.fresh(length)).succeeds():
            return
        world.loop.await_idle(0.002)
    seen = f"{ENOUGH_SENDS} sends succeeded"
    fail(Check.ERROR, "wrong", "an error from a send to a dead peer", seen)


def _expect_truncation_error(
    scripted: ScriptedWorld, verb: str, length: int, offset: int, end: Ending, index: int = -1
) -> None:
    call, due = start_reading(scripted, verb, length, index)
    peer = scripted.peers[index]
    peer.write(frame(due)[:offset], f"{offset} of a frame's {4 + 4 * length} bytes")
    peer.settle(0.02)
    call.expect_waiting("for the rest of the frame", seconds=0)
    end(peer)
    call.expect_error()


def _fail_a_round(scripted: ScriptedWorld, cause: str, length: int, index: int = -1) -> None:
    reduction = scripted.start_allreduce(scripted.inputs(length))
    reduction.deliver_except(index % len(scripted.peers))
    scripted.peers[0].settle(0.02)
    reduction.call.expect_waiting("for the last frame")
    culprit = scripted.peers[index]
    if cause in ("shorter", "longer"):
        culprit.send_frame(scripted.fresh(length + (1 if cause == "longer" else -1)))
    else:
        culprit.write(b"" if cause == "closed" else frame(reduction.due[index])[:-1], "cut short")
        culprit.flush()
        culprit.settle(0.02)
        end = culprit.reset if cause == "reset" else culprit.half_close
        end()
    with setup():
        reduction.call.expect_error()
    reduction.call.rank.expect_buffer_unchanged(reduction.inputs[0])


def _expect_right_or_unchanged(reduction: Reduction) -> None:
    """Accept the right sum or a clean error, since a write to a dead worker need not fail."""
    if reduction.call.succeeds():
        reduction.call.expect_values(reduction.total)
    else:
        reduction.call.rank.expect_buffer_unchanged(reduction.inputs[0])
