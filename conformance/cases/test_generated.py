"""Random scenarios, for the faults that lie between the other cases."""

from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import TypeVar

from conformance.cases.holding import MARGIN_SECONDS, hold_seconds
from conformance.cases.playing import play_all
from conformance.cases.registry import holds, labelled, rule, variants
from conformance.harness.search import Search
from conformance.model.case import BOTH, COORDINATOR
from conformance.scenario.lengths import random_length
from conformance.scenario.scripted_generator import CROWDS, VERBS, conversation, crowd, streak
from conformance.scenario.steps import End, Scenario, leaves

Plan = TypeVar("Plan")

# Only the larger ones can afford to fill a buffer.
_EFFORTS = (*[30] * 8, *[80] * 4, 200, 400)
# Just past 2^10 calls, and past the few after which a port may take a fast path.
_LONG_STREAK, _SHORT_STREAKS = 1_030, (3, 5, 9, 9, 17, 17, 33)


@rule("allreduce.any-sequence", BOTH, "generated")
def test_any_conversation(search: Search) -> None:
    play_all(search, _conversations(search, _EFFORTS), shoulds=())


@rule("stream.combined", COORDINATOR, "generated")
@variants(part=labelled(*range(1, 6)))
def test_more_conversations(search: Search, part: int) -> None:
    """Each part has its own id, and so its own seed."""
    play_all(search, _conversations(search, _EFFORTS), shoulds=())


@rule("stream.combined", COORDINATOR, "generated-crowds")
def test_crowds(search: Search) -> None:
    sizes = [CROWDS[0]] * 12 + [CROWDS[1]] * 6 + [CROWDS[2]] * 2
    scenarios = _each(search, enumerate(sizes), lambda random, plan: crowd(random, *plan, 60))
    play_all(search, scenarios, shoulds=())


@rule("stream.combined", BOTH, "generated-streaks")
def test_streaks(search: Search) -> None:
    def build(random: Random, plan: tuple[str, int]) -> Scenario:
        verb, turns = plan
        length = 0 if turns == _LONG_STREAK else random_length(random, 2_000)
        return streak(random, search.world.role, verb, length, turns)

    plans = [("allreduce", turns) for turns in _SHORT_STREAKS] + [("send", 17), ("recv", 17)]
    # Other cases have long runs of frames with values. An empty one may take a path of its own.
    verbs = VERBS[:2] if search.world.role == "worker" else VERBS[2:]
    play_all(search, _each(search, plans + [(it, _LONG_STREAK) for it in verbs], build), shoulds=())


@rule("time.idle", COORDINATOR, "generated")
@variants(part=labelled(1, 2, 3, 4))
@holds
def test_a_conversation_that_stands_still(search: Search, part: int) -> None:
    pause = hold_seconds(search.world) + MARGIN_SECONDS
    play_all(search, [conversation(Random(search.seed), "coordinator", 60, pause)], shoulds=())


@rule("peer.outlives-others", COORDINATOR, "generated")
def test_conversations_that_peers_leave(search: Search) -> None:
    scenarios = _conversations(search, [30] * 24)
    with_ends = (it for it in scenarios if any(isinstance(step, End) for step in leaves(it)))
    play_all(search, with_ends, shoulds=["peer.outlives-others"])


def _conversations(search: Search, efforts: Iterable[int]) -> Iterator[Scenario]:
    return _each(search, efforts, lambda random, it: conversation(random, search.world.role, it))


def _each(
    search: Search, plans: Iterable[Plan], build: Callable[[Random, Plan], Scenario]
) -> Iterator[Scenario]:
    for number, plan in enumerate([*plans] * search.factor):
        yield build(Random(f"{search.seed}/{number}"), plan)
