"""What a peer does while a call waits for something else: it writes more, or it leaves."""

import functools
from collections.abc import Callable

from conformance.cases.coincidence import SIZES
from conformance.cases.covering import Row, covering_table, pairs_with, simpler_rows
from conformance.cases.read_ahead import AHEAD, hand_over_early
from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import ENDINGS, Ending
from conformance.harness.expect import expect_frame
from conformance.harness.rank import Call
from conformance.harness.scripted_world import Reduction, ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.network.peer import ScriptedPeer
from conformance.spec.arrays import Bits
from conformance.spec.oracle import frame

FACTORS = {
    # Of the peer's next frame, before the call.
    "ahead": tuple(AHEAD),
    # One more frame that it writes during the call.
    "then": ("no", "tiny", "large"),
    # Its rank, beside that of the peer that the call waits for.
    "side": ("lower", "higher"),
}
_ONE_PEER = labelled("send", "recv")
_POLLING_SECONDS = 0.12
# A call that waits, and the step that lets it finish and checks it.
Waiting = tuple[Call, Callable[[], None]]


@rule("peer.independent", COORDINATOR, "writes-during")
@variants(verb=_ONE_PEER)
def test_another_peer_writes(world: World, search: Search, verb: str) -> None:
    _run_table(world, search, verb)


@rule("stream.combined", COORDINATOR, "writes-during-allreduce")
def test_a_worker_writes_on_after_its_frame(world: World, search: Search) -> None:
    _run_table(world, search, "allreduce")


@rule("stream.combined", BOTH, "stalled-reader-writes")
def test_the_reader_of_a_blocked_send_writes(world: World, search: Search) -> None:
    _run_table(world, search, "send", is_awaited=True)


@rule("stream.half-close", COORDINATOR, "during-allreduce")
def test_a_worker_writes_on_and_half_closes(world: World, search: Search) -> None:
    _run_table(world, search, "allreduce", ScriptedPeer.half_close)


@rule("stream.half-close", BOTH, "during-send")
def test_the_reader_of_a_blocked_send_half_closes(world: World, search: Search) -> None:
    _run_table(world, search, "send", ScriptedPeer.half_close, is_awaited=True)


@rule("peer.outlives-others", COORDINATOR)
@variants(verb=_ONE_PEER, end=ENDINGS)
def test_another_peer_leaves(world: World, search: Search, verb: str, end: Ending) -> None:
    _run_table(world, search, verb, end)


@rule("mismatch.is-an-error", COORDINATOR, "during-a-long-wait")
def test_a_wrong_count_lies_unread(world: World) -> None:
    reduction = _round_with_a_late_worker(world, lambda peer, due: peer.send_frame(due[:-1]))
    reduction.call.expect_error()


@rule("failure.end-of-stream", COORDINATOR, "during-a-long-wait")
def test_a_torn_frame_lies_unread(world: World) -> None:
    def tear(peer: ScriptedPeer, due: Bits) -> None:
        peer.write(frame(due)[:10], "the start of a frame")
        world.loop.await_idle(_POLLING_SECONDS)
        peer.reset()

    _round_with_a_late_worker(world, tear).call.expect_error()


@rule("stream.half-close", COORDINATOR, "during-a-long-wait")
def test_a_last_frame_lies_unread(world: World) -> None:
    def send_last(peer: ScriptedPeer, due: Bits) -> None:
        peer.send_frame(due)
        peer.half_close()

    _round_with_a_late_worker(world, send_last).expect_sum()


def _round_with_a_late_worker(world: World, act: Callable[[ScriptedPeer, Bits], None]) -> Reduction:
    """Rank 2 acts, and rank 1 is so late that a port which polls its other peers will see it."""
    scripted = ScriptedWorld.join(world, 3)
    reduction = scripted.start_allreduce(scripted.inputs(5))
    act(scripted.peers[1], reduction.due[1])
    world.loop.await_idle(_POLLING_SECONDS, until=reduction.call.has_replied)
    reduction.deliver_except(1)
    return reduction


def _run_table(
    world: World, search: Search, verb: str, end: Ending | None = None, *, is_awaited: bool = False
) -> None:
    factors = dict(FACTORS)
    if is_awaited:
        del factors["side"]
    # Only frames that fit in the kernel's buffers can be followed by the end of their stream.
    if end:
        factors["then"] = ("no", "tiny")
    groups = pairs_with(list(factors))
    # It takes a long frame to block a send, so by default the likeliest values are tried once each.
    if verb == "send" and not world.thorough:
        factors |= {"ahead": ("half the count", "all"), "then": factors["then"][1:]}
        groups = [(name,) for name in factors]
    world.keep_buffers_small(verb == "send")
    search.run_table(
        covering_table(factors, groups),
        lambda row: _play(ScriptedWorld.join(world, 4), row, verb, end),
        functools.partial(simpler_rows, factors),
        functools.partial(_describe, verb),
    )


def _describe(verb: str, row: Row) -> str:
    actor = f"a {row['side']} rank" if "side" in row else "its reader"
    more = "no other" if row["then"] == "no" else f"a {row['then']} one"
    return (
        f"`{verb}` while {actor} finishes a frame, of which {row['ahead']} came earlier,"
        f" and writes {more}"
    )


def _play(scripted: ScriptedWorld, row: Row, verb: str, end: Ending | None) -> None:
    awaited = len(scripted.peers) // 2
    index = awaited + {"lower": -1, "higher": 1, None: 0}[row.get("side")]
    actor, inputs = scripted.peers[index], scripted.inputs(5)
    frames = [inputs[index + 1]]
    early = frame(frames[0])[: AHEAD[row["ahead"]]]
    hand_over_early(scripted, index, early)
    if verb == "allreduce":
        reduction = scripted.start_allreduce(inputs)
        other = 2 * awaited - index
        scripted.peers[other].send_frame(reduction.due[other])
        call = reduction.call
    else:
        call, finish = (_block_a_send if verb == "send" else _leave_a_recv)(scripted, awaited)
    actor.write(frame(frames[0])[len(early) :], "the rest of its frame")
    actor.await_effect(0)
    if row["then"] != "no":
        frames.append(scripted.fresh(SIZES[row["then"]]))
        actor.send_frame(frames[-1])
    if end:
        end(actor)
    scripted.world.loop.await_idle(0.002, until=call.has_replied)
    if verb == "allreduce":
        scripted.peers[awaited].send_frame(reduction.due[awaited])
        reduction.expect_sum()
        del frames[0]
    else:
        finish()
    scripted.check_send(scripted.fresh(2), awaited)
    # A reset may take the unread frames with it.
    for values in frames if end is not ScriptedPeer.reset else []:
        scripted.rank.recv(index).expect_values(values)


def _block_a_send(scripted: ScriptedWorld, index: int) -> Waiting:
    reader, values = scripted.peers[index], scripted.fresh(BEYOND_SMALL_BUFFERS)
    reader.stop_reading()
    sending = scripted.rank.send(index, values)
    reader.stall(sending.has_replied, 0)

    def finish() -> None:
        reader.resume_reading()
        expect_frame(reader, values, during=sending)
        sending.expect_ok()

    return sending, finish


def _leave_a_recv(scripted: ScriptedWorld, index: int) -> Waiting:
    receiving, values = scripted.rank.recv(index), scripted.fresh(3)
    receiving.expect_waiting("for a frame", seconds=0)

    def finish() -> None:
        scripted.peers[index].send_frame(values)
        receiving.expect_values(values)

    return receiving, finish
