"""A frame of the wrong length, or one that is cut short, amid other circumstances.

A port that reads ahead has several paths to a frame, and each needs the same checks.
"""

import functools

from conformance.cases.coincidence import SIZES
from conformance.cases.covering import Row, covering_table, pairs_with, simpler_rows
from conformance.cases.read_ahead import AHEAD, hand_over_early
from conformance.cases.registry import labelled, rule, variants
from conformance.harness.expect import expect_no_whole_frame
from conformance.harness.generation import Search
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.spec.oracle import frame

FACTORS = {
    "size": ("tiny", "medium", "large"),
    "ahead": tuple(AHEAD),
    "earlier": ("recv", "allreduce"),
    "peer": ("first", "middle", "last"),
    "first": ("call", "rest of the frame"),
}
_WORDS = (
    "a {size} frame from the {peer} peer, of which {ahead} came with the frame of"
    " an earlier `{earlier}`; the {first} is next"
)


@rule("mismatch.is-an-error", BOTH, "combined")
@variants(surplus={"shorter": -1, "longer": 1})
def test_a_mismatch_on_any_path(world: World, search: Search, surplus: int) -> None:
    _run_table(world, search, "allreduce", surplus)


@rule("failure.end-of-stream", BOTH, "combined")
@variants(verb=labelled("recv", "allreduce"))
def test_a_cut_stream_on_any_path(world: World, search: Search, verb: str) -> None:
    _run_table(world, search, verb, 0)


@functools.cache
def table(thorough: bool) -> list[Row]:
    return covering_table(FACTORS, [list(FACTORS)] if thorough else pairs_with(list(FACTORS)))


def _run_table(world: World, search: Search, verb: str, surplus: int) -> None:
    search.run_table(
        table(world.thorough),
        lambda row: _expect_clean_error(ScriptedWorld.join(world, 4), row, verb, surplus),
        functools.partial(simpler_rows, FACTORS),
        _WORDS.format_map,
    )


def _expect_clean_error(scripted: ScriptedWorld, row: Row, verb: str, surplus: int) -> None:
    """With no surplus of elements, the stream ends before the frame's last byte."""
    index = (len(scripted.peers) - 1) * FACTORS["peer"].index(row["peer"]) // 2
    culprit, inputs = scripted.peers[index], scripted.inputs(SIZES[row["size"]])
    bad = frame(scripted.fresh(len(inputs[0]) + surplus))[: None if surplus else -1]
    ahead = AHEAD[row["ahead"]]
    hand_over_early(scripted, index, bad[:ahead], row["earlier"])
    if row["first"] != "call":
        culprit.write(bad[ahead:], "the rest")
        culprit.await_effect(0)
    call = scripted.rank.recv(index) if verb == "recv" else scripted.rank.allreduce(inputs[0])
    for peer, values in zip(scripted.peers, inputs[1:], strict=True):
        if verb == "allreduce" and peer is not culprit:
            peer.send_frame(values)
    if row["first"] == "call":
        scripted.world.loop.await_idle(until=call.has_replied)
        culprit.write(bad[ahead:], "the rest")
    if not surplus:
        culprit.half_close()
    call.expect_error()
    if verb == "allreduce":
        scripted.rank.expect_buffer_unchanged(inputs[0])
    for peer in scripted.peers if scripted.is_coordinator else []:
        expect_no_whole_frame(peer)
