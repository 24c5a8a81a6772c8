"""Random scenarios, for the faults that lie between the other cases."""

from collections.abc import Iterator
from random import Random

from conformance.cases.playing import play_all
from conformance.cases.registry import labelled, rule, variants
from conformance.harness.search import Search
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.scenario.scripted_generator import scripted_scenario
from conformance.scenario.steps import End, Scenario, leaves

# The effort of each scenario of a case. Only the larger ones can afford to fill a buffer.
_EFFORTS = (*[30] * 8, *[100] * 5, 250, 600)


@rule("allreduce.any-sequence", BOTH, "generated")
@rule("stream.combined", WORKER, "generated")
def test_any_conversation(search: Search) -> None:
    play_all(search, _scenarios(search), shoulds=())


@rule("stream.combined", COORDINATOR, "generated")
@variants(part=labelled(*range(1, 9)))
def test_more_conversations(search: Search, part: int) -> None:
    """Each part has its own id, and so its own seed."""
    play_all(search, _scenarios(search), shoulds=())


@rule("peer.outlives-others", COORDINATOR, "generated")
def test_conversations_that_peers_leave(search: Search) -> None:
    scenarios = _scenarios(search, efforts=(30,) * 24)
    with_ends = (it for it in scenarios if any(isinstance(step, End) for step in leaves(it)))
    play_all(search, with_ends, shoulds=["peer.outlives-others"])


def _scenarios(search: Search, efforts: tuple[int, ...] = _EFFORTS) -> Iterator[Scenario]:
    for number, effort in enumerate(efforts * search.factor):
        yield scripted_scenario(Random(f"{search.seed}/{number}"), search.world.role, effort)
