"""Plays random scenarios, to find faults that the hand-written cases miss."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import TypeVar, get_args

from conformance.cases.holding import hold_seconds
from conformance.cases.playing import play_all
from conformance.cases.registry import holds, labelled, rule, variants
from conformance.harness.search import Search
from conformance.model.case import BOTH, COORDINATOR
from conformance.scenario.author import CHANGES
from conformance.scenario.lengths import random_length
from conformance.scenario.scripted_generator import (
    CROWDS,
    ECHOES,
    ENDINGS,
    VERBS,
    conversation,
    crowd,
    departure,
    desertion,
    dribble,
    echo,
    held_backlog,
    odd_one,
    pair,
    rejoin,
    slow_motion,
    streak,
    zeros,
)
from conformance.scenario.steps import End, Ending, Scenario, leaves

Plan = TypeVar("Plan")

# An effort is the budget of one scenario. Only the larger efforts are enough to fill a buffer.
_EFFORTS = (*[30] * 8, *[80] * 4, 200, 400)
# A streak repeats one call. Its fields are the call, the length (None for a random one), the number
# of turns, the lead-in and the ending.
Streak = tuple[str, int | None, int, str, str]
_STREAKS: list[Streak] = [
    *(("allreduce", None, turns, "nothing", end) for turns in (9, 70) for end in ENDINGS[2:]),
    *((verb, None, 17, "nothing", "another length") for verb in VERBS),
    ("allreduce", 4_099, 9, "stall", "another length"),
    ("send", 3, 70, "nothing", "nothing"),
]
# Some long streaks use empty frames, which may take a path of their own in a port. Other cases
# already have long runs of frames with values.
_LONG_STREAKS: dict[str, list[Streak]] = {
    "coordinator": [
        ("allreduce", 0, 1_030, "backlog", "nothing"),
        ("recv", 1, 600, "tide", "nothing"),
        ("allreduce", 270_001, 5, "backlog", "nothing"),
        ("bad send", 3, 1_030, "nothing", "another length"),
    ],
    "worker": [
        ("send", 0, 1_030, "nothing", "nothing"),
        ("recv", 0, 1_030, "backlog", "nothing"),
        ("bad recv", 3, 1_030, "nothing", "another length"),
    ],
}
# Each entry is the seconds of a pause, and whether a call waits through it. No port may give up
# within the shortest pause.
_RHYTHMS = {
    "1s-in-calls": (1.02, True),
    "4s-in-calls": (4.08, True),
    "3s-between-calls": (3.06, False),
    "6s-between-calls": (6.12, False),
}


@rule("stream.combined", COORDINATOR, "generated")
@variants(part=labelled(*range(1, 5)))
@rule("allreduce.any-sequence", BOTH, "generated", part=0)
def test_any_conversation(search: Search, part: int) -> None:
    """The parts differ only in their ids, which give them different seeds."""
    play_all(search, _conversations(search, _EFFORTS), shoulds=())


@rule("stream.combined", COORDINATOR, "generated-crowds")
def test_crowds(search: Search) -> None:
    sizes = [CROWDS[0]] * 12 + [CROWDS[1]] * 6 + [CROWDS[2]] * 2
    plans = [(change, size, 60) for change, size in zip(itertools.cycle(CHANGES), sizes)]
    # Only this plan has enough effort to fill every stalled reader's buffers.
    plans.append(("stalls", CROWDS[0], 1_400))
    _play(search, plans, lambda random, plan: crowd(random, *plan))


@rule("stream.combined", COORDINATOR, "generated-odd-ones")
def test_one_or_two_odd_peers(search: Search) -> None:
    _play(search, CHANGES, lambda random, change: odd_one(random, change, 18))
    # One peer of each pair leaves, since a departure is what disturbs a call on the other peer.
    _play(search, CHANGES, lambda random, change: pair(random, "leaves", change))


@rule("stream.combined", COORDINATOR, "generated-endings")
def test_failed_joins_and_peers_that_leave(search: Search) -> None:
    _play(search, range(3), lambda random, _: rejoin(random))
    _play(search, range(8), lambda random, _: odd_one(random, "leaves", 3))

    def build(random: Random, place: int) -> Scenario:
        return desertion(random, "coordinator", "allreduce", place, "resets")

    _play(search, range(2), build)
    plans = itertools.product(get_args(Ending), VERBS[:2])
    _play(search, plans, lambda random, plan: departure(random, "coordinator", *plan))


@rule("stream.combined", BOTH, "generated-streaks")
def test_streaks(search: Search) -> None:
    role = search.world.role

    def build(random: Random, plan: Streak) -> Scenario:
        verb, length, turns, lead_in, ending = plan
        length = random_length(random, 2_000) if length is None else length
        return streak(random, role, verb, length, turns, lead_in, ending)

    _play(search, _STREAKS + _LONG_STREAKS[role], build)


@rule("stream.combined", BOTH, "generated-echoes")
def test_echoes_and_zeros(search: Search) -> None:
    role, plans = search.world.role, itertools.product(VERBS, ECHOES)
    _play(search, plans, lambda random, plan: echo(random, role, *plan))
    _play(search, [4_099], lambda random, length: zeros(random, role, length))


@rule("stream.split", BOTH, "generated-dribbles")
def test_dribbles(search: Search) -> None:
    _play(search, VERBS[1:], lambda random, verb: dribble(random, search.world.role, verb, 70_001))


@rule("time.idle", BOTH, "generated")
@variants(rhythm=_RHYTHMS)
@holds
def test_slow_motion(search: Search, rhythm: tuple[float, bool]) -> None:
    seconds, are_in_calls = rhythm
    pauses = [seconds] * math.ceil(hold_seconds(search.world) / seconds)
    scenario = slow_motion(
        Random(search.seed), search.world.role, pauses, are_in_calls=are_in_calls
    )
    play_all(search, [scenario], shoulds=())


@rule("stream.queued-before-close", BOTH, "generated-held-backlog")
@holds
def test_a_backlog_that_outlives_its_peer(search: Search) -> None:
    """A port whose read-ahead buffer is full must not drop the frames that precede a close."""
    role, seconds = search.world.role, hold_seconds(search.world)
    frames = 4_200 if role == "coordinator" else 1_030
    scenario = held_backlog(Random(search.seed), role, frames, seconds)
    play_all(search, [scenario], shoulds=())


@rule("peer.outlives-others", COORDINATOR, "generated")
def test_conversations_that_peers_leave(search: Search) -> None:
    scenarios = _conversations(search, [30] * 24)
    with_ends = (
        steps for steps in scenarios if any(isinstance(step, End) for step in leaves(steps))
    )
    play_all(search, with_ends, shoulds=["peer.outlives-others"])


def _conversations(search: Search, efforts: Iterable[int]) -> Iterator[Scenario]:
    return _generate(
        search, efforts, lambda random, effort: conversation(random, search.world.role, effort)
    )


def _play(search: Search, plans: Iterable[Plan], build: Callable[[Random, Plan], Scenario]) -> None:
    play_all(search, _generate(search, plans, build), shoulds=())


def _generate(
    search: Search, plans: Iterable[Plan], build: Callable[[Random, Plan], Scenario]
) -> Iterator[Scenario]:
    """Yield a scenario for each plan, each from its own seed. A thorough run repeats the plans."""
    for number, plan in enumerate([*plans] * search.factor):
        yield build(Random(f"{search.seed}/{number}"), plan)
