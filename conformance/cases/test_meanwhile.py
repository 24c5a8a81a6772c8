"""Tests a peer that writes more, or leaves, while the port's call waits for something else.

The peer that does so is the *actor*. The peer that the call waits for is the *awaited* peer.
"""

import functools
from collections.abc import Callable

from conformance.cases.coincidence import SIZES, Cast
from conformance.cases.covering import Row, covering_table, pairs_with, simpler_rows
from conformance.cases.playing import play_table
from conformance.cases.read_ahead import AHEAD, in_two_parts
from conformance.cases.registry import labelled, rule, variants
from conformance.harness.scripted_world import Reduction, ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.network.peer import ScriptedPeer
from conformance.scenario.steps import (
    End,
    Ending,
    Read,
    Scenario,
    Step,
    Values,
    Wait,
    allreduce,
    only,
    recv,
    send,
    writes,
)
from conformance.spec.arrays import Bits
from conformance.spec.oracle import frame

FACTORS = {
    # This is how much of the actor's next frame arrives before the call.
    "ahead": tuple(AHEAD),
    # This is one more frame that the actor writes during the call.
    "then": ("no", "tiny", "large"),
    # This is the actor's rank, compared with the awaited peer's.
    "side": ("lower", "higher"),
}
_ONE_PEER_VERBS = labelled("send", "recv")
# These waits give a port that polls its other peers, rarely or often, the time to do so.
_SLOW_POLL_SECONDS = 0.12
_QUICK_POLL_SECONDS = 0.002


@rule("peer.independent", COORDINATOR, "writes-during")
@variants(verb=_ONE_PEER_VERBS)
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
    _run_table(world, search, "allreduce", "half-closes")


@rule("stream.half-close", BOTH, "during-send")
def test_the_reader_of_a_blocked_send_half_closes(world: World, search: Search) -> None:
    _run_table(world, search, "send", "half-closes", is_awaited=True)


@rule("peer.outlives-others", COORDINATOR)
@variants(verb=_ONE_PEER_VERBS, end={"close": "closes", "reset": "resets"})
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
        world.loop.await_idle(_SLOW_POLL_SECONDS)
        peer.reset()

    _round_with_a_late_worker(world, tear).call.expect_error()


@rule("stream.half-close", COORDINATOR, "during-a-long-wait")
def test_a_last_frame_lies_unread(world: World) -> None:
    def send_last(peer: ScriptedPeer, due: Bits) -> None:
        peer.send_frame(due)
        peer.half_close()

    _round_with_a_late_worker(world, send_last).expect_sum()


def _round_with_a_late_worker(world: World, act: Callable[[ScriptedPeer, Bits], None]) -> Reduction:
    """Start a round in which rank 2 acts, and rank 1 is so late that a polling port sees that."""
    scripted = ScriptedWorld.join(world, 3)
    reduction = scripted.start_allreduce(scripted.inputs(5))
    act(scripted.peers[1], reduction.due[1])
    world.loop.await_idle(_SLOW_POLL_SECONDS, until=reduction.call.has_replied)
    reduction.deliver_except(1)
    return reduction


def _run_table(
    world: World, search: Search, verb: str, end: Ending | None = None, *, is_awaited: bool = False
) -> None:
    """Play a covering table of `FACTORS`. With `is_awaited`, the actor is the awaited peer."""
    factors = dict(FACTORS)
    if is_awaited:
        del factors["side"]
    # A stream can end during the call only if its frames fit in the kernel's buffers.
    if end:
        factors["then"] = ("no", "tiny")
    groups = pairs_with(list(factors))
    # Blocking a send takes a long, slow frame, so a default run tries only the likeliest values.
    if verb == "send" and not world.thorough:
        factors |= {"ahead": ("half the count", "all"), "then": factors["then"][1:]}
        groups = [(name,) for name in factors]
    play_table(
        search,
        covering_table(factors, groups),
        functools.partial(_scenario, Cast.of(world.role, 4), verb, end),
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


def _scenario(cast: Cast, verb: str, end: Ending | None, row: Row) -> Scenario:
    port, awaited, share = cast.port, cast.peer("middle"), Values(5)
    actor = awaited + {"lower": -1, "higher": 1, None: 0}[row.get("side")]
    earlier, meanwhile = in_two_parts(cast, actor, share, row["ahead"])
    if row["then"] != "no":
        meanwhile += [Wait(), writes(actor, Values(SIZES[row["then"]]))]
    if end:
        meanwhile.append(End(only(actor), end))
    # `waiting` leaves the call blocked, and `release` lets it finish.
    waiting: list[Step] = [recv(port, awaited)]
    release: Step = writes(awaited, share)
    if verb == "allreduce":
        third_worker = 2 * awaited - actor
        waiting = [allreduce(port, share), writes(third_worker, share)]
    elif verb == "send":
        blocked = send(port, awaited, Values(BEYOND_SMALL_BUFFERS))
        waiting = [Read(only(awaited), "stops reading"), blocked]
        release = Read(only(awaited), "reads again")
    # Read what the actor wrote meanwhile. An all-reduce has already taken the first frame.
    last_reads = [] if verb == "allreduce" else [recv(port, actor)]
    if row["then"] != "no":
        last_reads.append(recv(port, actor))
    return (
        cast.world(has_small_buffers=verb == "send"),
        *(*earlier, *waiting, *meanwhile, Wait(_QUICK_POLL_SECONDS), release),
        send(port, awaited, Values(2)),
        *last_reads,
    )
