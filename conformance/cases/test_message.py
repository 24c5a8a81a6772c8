"""Tests the wording of a port's error messages."""

import re
from collections.abc import Callable

from conformance.cases.deadlines import SHORT_MILLISECONDS, under_a_deadline
from conformance.cases.registry import labelled, rule, uses_up_process, variants
from conformance.cases.samples import start_bad_round, start_reading
from conformance.harness.expect import setup
from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import Check, ViolationError
from conformance.spec.oracle import frame

WORDING = "message.original-wording"
# Within this deadline, even a runtime that is still warming up hears from all the other workers.
_AMPLE_MILLISECONDS = 3_000


@rule(WORDING, COORDINATOR, "world-size-zero")
def test_world_size_zero(world: World) -> None:
    _expect_wording(world.start_coordinator(0), "world_size must be > 0")


@rule(WORDING, WORKER, "rank-zero")
def test_worker_rank_zero(world: World) -> None:
    world.listen()
    wording = "worker rank must be > 0; use coordinator() for rank 0"
    _expect_wording(world.start_worker(0, 2), wording)


@rule(WORDING, COORDINATOR, "invalid-rank")
def test_invalid_rank(world: World) -> None:
    joining = world.start_coordinator(2)
    world.scripted_worker(3)
    _expect_wording(joining, "invalid worker rank 3")


@rule(WORDING, COORDINATOR, "busy-address")
def test_busy_address(world: World) -> None:
    world.listen()
    _expect_wording(world.start_coordinator(2), f"coordinator failed to bind {world.address}: ")


@rule(WORDING, WORKER, "nobody-listening")
@uses_up_process
def test_nobody_listening(world: World) -> None:
    rank = world.spawn("rank 2")
    # A worker that retries fails only at a deadline. One that fails at once need not support any.
    rank.offer_deadline(SHORT_MILLISECONDS)
    wording = f"worker rank 2 failed to connect to {world.address}: "
    _expect_wording(world.start_worker(2, 3, rank), wording)


@rule(WORDING, BOTH, "peer-index")
@variants(verb=labelled("send", "recv"))
def test_bad_peer_index(world: World, verb: str) -> None:
    scripted = ScriptedWorld.join(world, 3)
    call = scripted.rank.send(5, scripted.fresh(1)) if verb == "send" else scripted.rank.recv(5)
    _expect_wording(call, f"peer index 5 out of range (have {len(scripted.peers)} peers)")


@rule(WORDING, COORDINATOR, "invalid-rank")
@variants(place={"zero": (2, 0), "of-300": (300, 300)})
def test_other_invalid_ranks(world: World, place: tuple[int, int]) -> None:
    size, number = place
    joining = world.start_coordinator(size)
    # A coordinator may accept every connection before it reads any rank.
    for announced in (number, *range(2, size)):
        if not world.loop.await_idle(until=joining.has_replied):
            world.late_worker(announced)
    _expect_wording(joining, f"invalid worker rank {number}")


@rule(WORDING, BOTH, "length-mismatch", size=4)
@variants(lengths={"longer": (3, 70_001), "long": (140_001, 140_000), "empty": (0, 2)})
@rule(WORDING, BOTH, "length-mismatch", size=2, lengths=(4, 3))
def test_length_mismatch(world: World, size: int, lengths: tuple[int, int]) -> None:
    own, other = lengths
    reducing = start_bad_round(ScriptedWorld.join(world, size), own, other)
    _expect_wording(reducing, f"allreduce length mismatch: expected {own}, got {other}")


@rule("message.names-the-rank", COORDINATOR, "rank-37")
@variants(cause=labelled("mismatch", "cut-short", "reset"), length={"short": 20, "long": 20_001})
def test_a_far_worker_is_named(world: World, cause: str, length: int) -> None:
    """Rank 37 connects first, so that its rank differs from its place in the connect order."""
    scripted = ScriptedWorld.join(world, 40, order=[37, *range(1, 37), 38, 39])
    reducing, due = start_reading(scripted, "allreduce", length, index=36)
    culprit = scripted.peers[36]
    if cause == "mismatch":
        culprit.send_frame(due[:-2])
    else:
        culprit.write(frame(due)[:10], "the start of a frame")
        culprit.settle(0.005)
        end = culprit.reset if cause == "reset" else culprit.close
        end()
    _expect_rank_named(reducing, 37)


@rule("message.names-the-rank", COORDINATOR)
@variants(other={"mismatch": 30, "dead-worker": None})
def test_a_failed_round_names_the_worker(world: World, other: int | None) -> None:
    _expect_rank_named(start_bad_round(ScriptedWorld.join(world, 9), 20, other, index=5), 6)


@rule("message.names-the-rank", COORDINATOR, "stalled-worker")
@uses_up_process
def test_a_timeout_names_the_silent_worker(world: World) -> None:
    def all_but_one_frame(rank: Rank) -> AdapterCall:
        scripted = ScriptedWorld.join(world, 9, rank=rank)
        for index, peer in enumerate(scripted.peers):
            if index != 5:
                peer.send_frame(scripted.fresh(20))
        reducing = scripted.rank.allreduce(scripted.fresh(20))
        # Until the port has read the other frames, it may rightly name any worker.
        reducing.expect_waiting("for rank 6")
        return reducing

    _expect_timeout_to_name(world, all_but_one_frame, 6)


@rule("message.names-the-rank", COORDINATOR, "missing-worker")
@uses_up_process
def test_a_join_timeout_names_the_absent_worker(world: World) -> None:
    def all_but_one_worker(rank: Rank) -> AdapterCall:
        joining = world.start_coordinator(9, rank)
        for number in (1, 2, 3, 4, 5, 7, 8):
            world.scripted_worker(number).settle(0.005)
        joining.expect_waiting("for rank 6")
        return joining

    _expect_timeout_to_name(world, all_but_one_worker, 6)


def _expect_wording(call: AdapterCall, wording: str) -> None:
    with setup():
        message = call.expect_error()
    if wording.rstrip() not in message:
        call.fail(Check.WORDING, "wrong", f"a message with `{wording}`", f"it is `{message[:300]}`")


def _expect_timeout_to_name(
    world: World, set_up: Callable[[Rank], AdapterCall], number: int
) -> None:
    """Check that a timeout names this rank. If not, try once more with an ample deadline."""
    try:
        _expect_rank_named(under_a_deadline(world, set_up)[0], number)
    except ViolationError as error:
        if error.violation.check is not Check.RANK_IN_MESSAGE:
            raise
        world.clear()
        _expect_rank_named(under_a_deadline(world, set_up, _AMPLE_MILLISECONDS)[0], number)


def _expect_rank_named(call: AdapterCall, number: int) -> None:
    with setup():
        message = call.expect_error()
    if not re.search(rf"(?<![\d.]){number}(?!\.?\d)", message):
        expected = f"a message that names rank {number}"
        call.fail(Check.RANK_IN_MESSAGE, "wrong", expected, f"it is `{message[:300]}`")
