"""Tests deadlines, for adapters that take the optional `timeout` request.

conformance/cases/deadlines.py explains nudges.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from conformance.cases.deadlines import (
    SHORT_MILLISECONDS,
    nudging,
    replies_despite,
    replies_despite_one,
    under_a_deadline,
    with_deadline,
)
from conformance.cases.registry import holds, labelled, rule, uses_up_process, variants
from conformance.cases.samples import BEYOND_BUFFERS, READING_VERBS
from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import Check, ViolationError, fail
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.network.peer import ScriptedPeer
from conformance.spec.oracle import frame
from conformance.spec.rules import MAX_ELEMENTS
from conformance.system.loop import Condition

# This deadline is long enough for the suite to nudge reliably before it expires. All the nudges
# together take about ten deadlines.
_ROOMY_MILLISECONDS = 240
_NUDGES = 16
_PIECE_BYTES = 4_099
# A sip is one read by a slow reader. It is large, since Linux wakes a writer only when a third of
# its send buffer, of up to 4 MiB, is free.
_SIPS, _SIP_BYTES = 8, 1_450_000
# A deadline that restarts only once makes a call less than twice as long. That difference is
# measurable only if the deadline is long.
_LONG_MILLISECONDS = 6_000
# In units of that deadline, a peer makes its one nudge at _LATE_STEP, and the call must have ended
# by _END_OF_GRACE.
_LATE_STEP, _END_OF_GRACE = 5 / 6, 8.5 / 6


@rule("deadline.join", COORDINATOR)
@variants(has_stray={"nobody-comes": False, "silent-connection": True})
@uses_up_process
def test_coordinator_gives_up(world: World, has_stray: bool) -> None:
    joining = world.start_coordinator(2, with_deadline(world, SHORT_MILLISECONDS))
    if has_stray:
        world.try_to_connect("scripted stray")
    _expect_timeout(joining)


@rule("deadline.join", WORKER, "nobody-listens")
@uses_up_process
def test_worker_stops_retrying(world: World) -> None:
    world.start_worker(1, 2, with_deadline(world, SHORT_MILLISECONDS)).expect_error()


@rule("deadline.call", BOTH, "silent")
@variants(verb=READING_VERBS)
@uses_up_process
def test_a_silent_peer(world: World, verb: str) -> None:
    scripted, _ = _join_under_a_deadline(world, 2, SHORT_MILLISECONDS)
    call = scripted.rank.recv(0) if verb == "recv" else scripted.rank.allreduce(scripted.fresh(3))
    _expect_timeout(call)


@rule("deadline.call", BOTH, "drip")
@variants(verb=READING_VERBS)
@uses_up_process
@nudging(SHORT_MILLISECONDS)
def test_a_peer_that_sends_a_byte_now_and_then(world: World, verb: str, milliseconds: int) -> None:
    scripted, seconds = _join_under_a_deadline(world, 2, milliseconds)
    gap = seconds / 5
    drips = int((seconds + world.loop.timeout) / gap)
    call = (
        scripted.rank.recv(0) if verb == "recv" else scripted.rank.allreduce(scripted.fresh(drips))
    )
    data = frame(scripted.fresh(drips))[:drips]
    nudges = [partial(scripted.peers[0].write, bytes([byte]), "one more byte") for byte in data]
    if not replies_despite(call, nudges, gap):
        seen = f"it was still reading after {drips * gap:.1f} s"
        call.fail(Check.ERROR, "hang", f"`{verb}` to fail after {seconds} s", seen)
    call.expect_error()


@rule("deadline.call", BOTH, "drip-long")
@variants(verb=READING_VERBS)
@uses_up_process
@nudging(SHORT_MILLISECONDS)
def test_a_long_frame_that_comes_piece_by_piece(world: World, verb: str, milliseconds: int) -> None:
    scripted, seconds = _join_under_a_deadline(world, 3, milliseconds)
    values, last = scripted.fresh(_PIECE_BYTES * _NUDGES), len(scripted.peers) - 1
    call = scripted.rank.recv(last) if verb == "recv" else scripted.rank.allreduce(values)
    for other in scripted.peers[:last]:
        other.send_frame(values)
    data = frame(values)
    pieces = [
        data[start : start + _PIECE_BYTES] for start in range(0, len(data) // 2, _PIECE_BYTES)
    ]
    nudges = [partial(scripted.peers[last].write, piece, "a piece") for piece in pieces]
    _expect_reply_despite(call, nudges, seconds * 0.6)
    call.expect_error()


@rule("deadline.call", BOTH, "unread-send")
@uses_up_process
def test_a_peer_that_never_reads(world: World) -> None:
    scripted, _ = _join_under_a_deadline(world, 2, SHORT_MILLISECONDS)
    scripted.peers[0].stop_reading()
    values = scripted.fresh(BEYOND_BUFFERS)
    for _ in range(15):
        if not scripted.rank.send(0, values).succeeds():
            return
    fail(
        Check.ERROR,
        "wrong",
        "a send that nobody reads to time out",
        "sends succeeded for over 64 MiB in all",
    )


@rule("deadline.call", BOTH, "drip-reader")
@variants(verb=labelled("send", "allreduce"))
@uses_up_process
@nudging(_ROOMY_MILLISECONDS)
def test_a_peer_that_reads_a_little_now_and_then(
    world: World, verb: str, milliseconds: int
) -> None:
    def block_a_write(rank: Rank) -> tuple[AdapterCall, ScriptedPeer, float]:
        scripted = ScriptedWorld.join(world, rank=rank)
        reader, values = scripted.peers[0], scripted.fresh(MAX_ELEMENTS)
        reader.stop_reading()
        if scripted.is_coordinator and verb == "allreduce":
            reader.send_frame(values)
        call = rank.send(0, values) if verb == "send" else rank.allreduce(values)
        last_moved = reader.stall(call.has_replied)
        if last_moved is None:
            raise ViolationError(call.hang())
        # If the deadline passed before the write blocked, fail the set-up to get a longer one.
        if call.reply:
            call.expect_ok()
        return call, reader, last_moved

    world.keep_buffers_small()
    (call, reader, last_moved), seconds = under_a_deadline(world, block_a_write, milliseconds)

    def sip() -> None:
        enough = len(reader.inbox) + _SIP_BYTES

        def is_done() -> bool:
            reader.receive()
            return reader.ended or len(reader.inbox) >= enough

        world.loop.await_idle(0.002, is_done)

    # No error is required, since a port that queues its writes may succeed at once.
    _expect_reply_despite(call, [sip] * _SIPS, seconds * 0.65, last_moved, lambda: reader.ended)


@rule("deadline.call", COORDINATOR, "one-worker-after-another")
@uses_up_process
@nudging(_ROOMY_MILLISECONDS)
def test_workers_that_are_each_just_in_time(world: World, milliseconds: int) -> None:
    scripted, seconds = _join_under_a_deadline(world, _NUDGES + 2, milliseconds)
    reduction = scripted.start_allreduce(scripted.inputs(3))
    frames = zip(scripted.peers[:-1], reduction.due, strict=False)
    nudges = [partial(peer.send_frame, values) for peer, values in frames]
    _expect_reply_despite(reduction.call, nudges, seconds * 0.6)
    reduction.call.expect_error()
    scripted.rank.expect_buffer_unchanged(reduction.inputs[0])


@rule("deadline.join", COORDINATOR, "one-after-another")
@variants(are_workers={"workers": True, "strays": False})
@uses_up_process
@nudging(_ROOMY_MILLISECONDS)
def test_connections_that_are_each_just_in_time(
    world: World, are_workers: bool, milliseconds: int
) -> None:
    joining = world.start_coordinator(_NUDGES + 2, with_deadline(world, milliseconds))
    nudges = [
        partial(world.late_worker, number)
        if are_workers
        else partial(world.try_to_connect, "scripted stray")
        for number in range(1, _NUDGES + 1)
    ]
    _expect_reply_despite(joining, nudges, milliseconds / 1000 * 0.6)
    joining.expect_error()


@rule("deadline.call", BOTH, "late-count")
@variants(verb=READING_VERBS)
@holds
@uses_up_process
@nudging(_LONG_MILLISECONDS)
def test_a_count_that_is_just_in_time(world: World, verb: str, milliseconds: int) -> None:
    scripted, _ = _join_under_a_deadline(world, 2, milliseconds)
    values = scripted.fresh(3)
    call = scripted.rank.recv(0) if verb == "recv" else scripted.rank.allreduce(values)
    _expect_one_deadline(call, partial(scripted.peers[0].write, frame(values)[:4], "a count"))


@rule("deadline.call", BOTH, "late-first-half")
@holds
@uses_up_process
@nudging(_LONG_MILLISECONDS)
def test_a_round_whose_first_half_is_just_in_time(world: World, milliseconds: int) -> None:
    """A round's reading and writing share one deadline: the first ends late, the second never."""
    world.keep_buffers_small()
    scripted, _ = _join_under_a_deadline(world, 3, milliseconds)
    peer, values = scripted.peers[-1], scripted.fresh(BEYOND_SMALL_BUFFERS)
    peer.stop_reading()
    for other in scripted.peers[:-1]:
        other.send_frame(values)
    step = partial(peer.send_frame, values) if scripted.is_coordinator else peer.resume_reading
    _expect_one_deadline(scripted.rank.allreduce(values), step)


@rule("deadline.call", BOTH, "each-call-afresh")
@uses_up_process
def test_time_between_calls_does_not_count(world: World) -> None:
    def use_after_the_first_deadline(rank: Rank) -> None:
        scripted = ScriptedWorld.join(world, 3, rank=rank)
        for _ in range(2):
            scripted.check_usable()
            world.loop.pause(0.6 * rank.deadline)
        scripted.check_usable()

    under_a_deadline(world, use_after_the_first_deadline)


def _join_under_a_deadline(
    world: World, size: int, milliseconds: int
) -> tuple[ScriptedWorld, float]:
    return under_a_deadline(
        world, lambda rank: ScriptedWorld.join(world, size, rank=rank), milliseconds
    )


def _expect_reply_despite(
    call: AdapterCall,
    nudges: Sequence[Callable[[], object]],
    gap: float,
    since: float | None = None,
    has_hung_up: Condition = lambda: False,
) -> None:
    if not replies_despite(call, nudges, gap, since, has_hung_up):
        expected = f"`{call.verb}` to fail after {call.rank.deadline} s"
        seen = f"it was still going after {len(nudges) * gap:.1f} s"
        call.fail(Check.DEADLINE, "hang", expected, seen)


def _expect_one_deadline(call: AdapterCall, late_step: Callable[[], object]) -> None:
    """Take `late_step` just before the deadline, and check that the deadline does not restart."""
    loop, deadline = call.rank.loop, call.rank.deadline
    loop.await_idle(until=call.has_replied)
    loop.pause(_LATE_STEP * deadline, until=call.has_replied)
    if not replies_despite_one(call, late_step, (_END_OF_GRACE - _LATE_STEP) * deadline):
        # Wait on, to tell a restarted deadline, which expires in the end, from an ignored one.
        has_come = loop.pause(_LATE_STEP * deadline, until=call.has_replied)
        expected = f"`{call.verb}` to fail after {deadline:g} s"
        seen = f"it was still going after {_END_OF_GRACE * deadline:g} s"
        call.fail(Check.DEADLINE if has_come else Check.REPLY, "hang", expected, seen)


def _expect_timeout(call: AdapterCall) -> None:
    # The port's deadline begins only when it gets to the request.
    call.rank.loop.await_idle(until=call.has_replied)
    call.expect_error()
    # A slow machine can only make the error later, so this bound is safe.
    took, deadline = time.monotonic() - call.request.time, call.rank.deadline
    if took < deadline / 2:
        call.fail(
            Check.WAITING,
            "error",
            f"`{call.verb}` to wait {deadline} s",
            f"it failed in {took:.3f} s",
        )
