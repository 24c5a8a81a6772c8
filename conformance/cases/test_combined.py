"""Tests combinations of circumstances that other cases test one at a time."""

import functools

from conformance.cases.coincidence import FACTORS, SIZES, Coincidence, scenario_of
from conformance.cases.covering import covering_table, pairs_with
from conformance.cases.playing import play_table
from conformance.cases.registry import labelled, rule, variants
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH

_FIXED_BY_THE_CASE = ("call", "size")
_CIRCUMSTANCES = [name for name in FACTORS if name not in _FIXED_BY_THE_CASE]


@functools.cache
def table(thorough: bool) -> list[Coincidence]:
    """Return the rows of all the cases.

    In a thorough run, each call and size meets every pair of circumstances. Otherwise, small frames
    cover every pair of values, and large frames cover each call with each circumstance. Huge frames
    are slow, so they cover each circumstance once, and each call with either reader.
    """
    if thorough:
        tables = [(FACTORS["size"], pairs_with(_CIRCUMSTANCES, _FIXED_BY_THE_CASE))]
    else:
        tables = [
            (("empty", "tiny", "medium"), pairs_with(list(FACTORS))),
            (("large",), [("call", name) for name in _CIRCUMSTANCES]),
            (("huge",), [("call", "reader"), *((name,) for name in _CIRCUMSTANCES)]),
        ]
    return [
        Coincidence(**row)
        for sizes, groups in tables
        for row in covering_table({**FACTORS, "size": sizes}, groups)
    ]


@rule("stream.combined", BOTH)
@variants(call=labelled(*FACTORS["call"]), size=labelled(*SIZES))
def test_the_rows_of_one_call_and_size(world: World, search: Search, call: str, size: str) -> None:
    rows = [row for row in table(world.thorough) if (row.call, row.size) == (call, size)]
    play_table(
        search, rows, functools.partial(scenario_of, world.role), Coincidence.simplifications
    )
