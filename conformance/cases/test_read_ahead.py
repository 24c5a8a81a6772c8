"""Tests frames whose start arrived early: right frames, wrong lengths and cut streams.

A port that reads ahead has several paths to a frame, and each path needs the same checks.
"""

import functools

from conformance.cases.coincidence import PEERS, SIZES, Cast
from conformance.cases.covering import Row, covering_table, pairs_with, simpler_rows
from conformance.cases.playing import play_table
from conformance.cases.read_ahead import AHEAD, in_two_parts
from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import READING_VERBS
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.scenario.steps import End, Scenario, Values, Wait, only, recv

FACTORS = {
    "size": ("tiny", "medium", "large"),
    "ahead": tuple(AHEAD),
    "earlier": ("recv", "allreduce"),
    "peer": PEERS,
    "first": ("call", "rest of the frame"),
}
_SURPLUS = {"shorter": -1, "longer": 1}
_DESCRIPTION = (
    "a {size} frame from the {peer} peer, of which {ahead} came with the frame of"
    " an earlier `{earlier}`; the {first} is next"
)


@functools.cache
def table(thorough: bool) -> list[Row]:
    return covering_table(FACTORS, [list(FACTORS)] if thorough else pairs_with(list(FACTORS)))


@rule("mismatch.is-an-error", BOTH, "read-ahead", verb="allreduce")
@variants(flaw=labelled(*_SURPLUS))
@rule("failure.end-of-stream", BOTH, "read-ahead", flaw="cut")
@rule("stream.coalesced", BOTH, "read-ahead", flaw="none")
@variants(verb=READING_VERBS)
def test_a_frame_on_any_path(world: World, search: Search, verb: str, flaw: str) -> None:
    play_table(
        search,
        table(world.thorough),
        functools.partial(_scenario, Cast.of(world.role, 4), verb, flaw),
        functools.partial(simpler_rows, FACTORS),
        _DESCRIPTION.format_map,
    )


def _scenario(cast: Cast, verb: str, flaw: str, row: Row) -> Scenario:
    peer, length = cast.peer(row["peer"]), SIZES[row["size"]]
    values = Values(length + _SURPLUS.get(flaw, 0))
    missing = 1 if flaw == "cut" else 0
    earlier, rest = in_two_parts(cast, peer, values, row["ahead"], row["earlier"], missing)
    call = [recv(cast.port, peer)] if verb == "recv" else cast.round(Values(length), without=peer)
    steps = [*call, *rest] if row["first"] == "call" else [*rest, Wait(), *call]
    if flaw == "cut":
        steps.append(End(only(peer), "half-closes"))
    return cast.world(), *earlier, *steps
