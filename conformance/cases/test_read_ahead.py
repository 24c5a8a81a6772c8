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


@rule("stream.coalesced", BOTH, "read-ahead")
@variants(verb=READING_VERBS)
def test_a_right_frame_on_any_path(world: World, search: Search, verb: str) -> None:
    _run_table(world, search, verb, "none")


@rule("mismatch.is-an-error", BOTH, "read-ahead")
@variants(flaw=labelled(*_SURPLUS))
def test_a_mismatch_on_any_path(world: World, search: Search, flaw: str) -> None:
    _run_table(world, search, "allreduce", flaw)


@rule("failure.end-of-stream", BOTH, "read-ahead")
@variants(verb=READING_VERBS)
def test_a_cut_stream_on_any_path(world: World, search: Search, verb: str) -> None:
    _run_table(world, search, verb, "cut")


@functools.cache
def table(thorough: bool) -> list[Row]:
    return covering_table(FACTORS, [list(FACTORS)] if thorough else pairs_with(list(FACTORS)))


def _run_table(world: World, search: Search, verb: str, flaw: str) -> None:
    play_table(
        search,
        table(world.thorough),
        functools.partial(_scenario, Cast.of(world.role, 4), verb, flaw),
        functools.partial(simpler_rows, FACTORS),
        _DESCRIPTION.format_map,
    )


def _scenario(cast: Cast, verb: str, flaw: str, row: Row) -> Scenario:
    peer, length = cast.peer(row["peer"]), SIZES[row["size"]]
    values, missing = Values(length + _SURPLUS.get(flaw, 0)), 1 if flaw == "cut" else 0
    earlier, rest = in_two_parts(cast, peer, values, row["ahead"], row["earlier"], missing)
    call = [recv(cast.port, peer)] if verb == "recv" else cast.round(Values(length), without=peer)
    steps = [*call, *rest] if row["first"] == "call" else [*rest, Wait(), *call]
    if flaw == "cut":
        steps.append(End(only(peer), "half-closes"))
    return cast.world(), *earlier, *steps
