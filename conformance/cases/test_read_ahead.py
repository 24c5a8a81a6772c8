"""A frame that is right, of the wrong length or cut short, of which some came early.

A port that reads ahead has several paths to a frame, and each needs the same checks.
"""

import functools

from conformance.cases.coincidence import PEERS, SIZES, index_of_peer
from conformance.cases.covering import Row, covering_table, pairs_with, simpler_rows
from conformance.cases.read_ahead import AHEAD, hand_over_early
from conformance.cases.registry import labelled, rule, variants
from conformance.harness.expect import expect_no_whole_frame
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.spec.oracle import frame

FACTORS = {
    "size": ("tiny", "medium", "large"),
    "ahead": tuple(AHEAD),
    "earlier": ("recv", "allreduce"),
    "peer": PEERS,
    "first": ("call", "rest of the frame"),
}
_VERBS = labelled("recv", "allreduce")
_SURPLUS = {"shorter": -1, "longer": 1}
_WORDS = (
    "a {size} frame from the {peer} peer, of which {ahead} came with the frame of"
    " an earlier `{earlier}`; the {first} is next"
)


@rule("stream.coalesced", BOTH, "read-ahead")
@variants(verb=_VERBS)
def test_a_right_frame_on_any_path(world: World, search: Search, verb: str) -> None:
    _run_table(world, search, verb, "none")


@rule("mismatch.is-an-error", BOTH, "read-ahead")
@variants(flaw=labelled(*_SURPLUS))
def test_a_mismatch_on_any_path(world: World, search: Search, flaw: str) -> None:
    _run_table(world, search, "allreduce", flaw)


@rule("failure.end-of-stream", BOTH, "read-ahead")
@variants(verb=_VERBS)
def test_a_cut_stream_on_any_path(world: World, search: Search, verb: str) -> None:
    _run_table(world, search, verb, "cut")


@functools.cache
def table(thorough: bool) -> list[Row]:
    return covering_table(FACTORS, [list(FACTORS)] if thorough else pairs_with(list(FACTORS)))


def _run_table(world: World, search: Search, verb: str, flaw: str) -> None:
    search.run_table(
        table(world.thorough),
        lambda row: _play(ScriptedWorld.join(world, 4), row, verb, flaw),
        functools.partial(simpler_rows, FACTORS),
        _WORDS.format_map,
    )


def _play(scripted: ScriptedWorld, row: Row, verb: str, flaw: str) -> None:
    index = index_of_peer(scripted, row["peer"])
    peer, inputs = scripted.peers[index], scripted.inputs(SIZES[row["size"]])
    due = scripted.due(inputs)
    values = scripted.fresh(len(inputs[0]) + _SURPLUS[flaw]) if flaw in _SURPLUS else due[index]
    data, ahead = frame(values)[: -1 if flaw == "cut" else None], AHEAD[row["ahead"]]
    hand_over_early(scripted, index, data[:ahead], row["earlier"])
    if row["first"] != "call":
        peer.write(data[ahead:], "the rest")
        peer.await_effect(0)
    call = scripted.rank.recv(index) if verb == "recv" else scripted.rank.allreduce(inputs[0])
    for other, its_values in zip(scripted.peers, due, strict=True):
        if verb == "allreduce" and other is not peer:
            other.send_frame(its_values)
    if row["first"] == "call":
        scripted.world.loop.await_idle(until=call.has_replied)
        peer.write(data[ahead:], "the rest")
    if flaw == "none":
        if verb == "recv":
            call.expect_values(values)
        else:
            scripted.follow(call, inputs).expect_sum()
        return
    if flaw == "cut":
        peer.half_close()
    call.expect_error()
    if verb == "allreduce":
        scripted.rank.expect_buffer_unchanged(inputs[0])
    for worker in scripted.peers if scripted.is_coordinator else []:
        expect_no_whole_frame(worker)
