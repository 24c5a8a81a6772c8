"""Generates a soak's episodes, and plays them in processes that are kept from one to the next."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.model.ending import ProcessEnding
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation
from conformance.runner.worlds import show_log
from conformance.scenario.model import MOST_REAL_RANKS
from conformance.scenario.player import play
from conformance.scenario.real_generator import real_scenario
from conformance.scenario.scripted_generator import scripted_scenario
from conformance.scenario.steps import Scenario

_EFFORTS = (30, 30, 30, 30, 100, 100, 100, 100, 300, 300, 300, 1_100, 1_100, 4_200)


@dataclass(frozen=True)
class Episode:
    """One scenario of a soak, with the implementations that play it."""

    title: str
    scenario: Scenario
    # The real ranks take these implementations in order.
    members: tuple[Implementation, ...]
    # `--episode` takes this number. A long life has none.
    number: int | None = None
    # These are the steps of the preceding episodes, whose effect on a process a failure may need.
    past: Scenario = ()


def generate(seed: int, number: int, implementations: Sequence[Implementation]) -> Episode:
    """Return an episode: of real ranks if the number is even, and with scripted peers if odd."""
    random, turn = Random(f"{seed}/{number}"), number // 2
    # The implementations take turns as the coordinator, or as the rank among scripted peers.
    members = [implementations[turn % len(implementations)]]
    if number % 2:
        role = random.choice(["coordinator", "coordinator", "coordinator", "worker"])
        scenario = scripted_scenario(random, role, random.choice(_EFFORTS))
    else:
        scenario = real_scenario(random, turn)
        members += random.choices(implementations, k=MOST_REAL_RANKS)
    return Episode(f"episode {number}", scenario, tuple(members), number)


class EpisodePlayer:
    """Plays episodes in one `World`, so that the same processes serve many of them."""

    def __init__(self, settings: Settings, on_bad_end: Callable[[ProcessEnding], None]) -> None:
        self.tally: Counter[str] = Counter()
        self._title = ""
        self.world = World(settings.implementations[0], "world", settings.timeout)
        self.world.on_bad_end = lambda ending: on_bad_end(replace(ending, origin=self._title))
        if settings.shows_log:
            self.world.on_log = lambda lane, line: show_log(f"{self._title} {lane}", line)

    def examine(
        self, episode: Episode, shoulds: Collection[str], on_turn: Callable[[], None] = lambda: None
    ) -> Violation | None:
        body = partial(
            play,
            self.world,
            episode.scenario,
            shoulds=shoulds,
            members=episode.members,
            tally=self.tally,
            on_turn=on_turn,
            then_finish=True,
        )
        self._title = episode.title
        return self.world.examine(body)
