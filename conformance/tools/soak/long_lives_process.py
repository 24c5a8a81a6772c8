"""The soak's second process, which plays the long lives while the first plays episodes."""

import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from conformance.config.settings import Settings
from conformance.model.violation import Violation
from conformance.runner.helper import ParentProcess
from conformance.scenario.long_lives import LONG_LIVES, TURN
from conformance.system.exits import await_exits
from conformance.tools.soak.episodes import Episode, EpisodePlayer

_CALLS_BETWEEN_NEWS = 50 * len(TURN)


@dataclass(frozen=True)
class LifeProgress:
    """Tells the soak how many calls a long life has made so far."""

    title: str
    calls: int


@dataclass(frozen=True)
class LifeFailure:
    episode: Episode
    violation: Violation


class _StoppedError(Exception):
    pass


def main() -> None:
    parent, stopped = ParentProcess(), threading.Event()
    parent.on_stop(stopped.set)
    settings = Settings.from_json(parent.orders)
    player = EpisodePlayer(settings, parent.tell)

    def stop_if_told() -> None:
        if stopped.is_set():
            raise _StoppedError

    player.world.loop.alarms.append(stop_if_told)
    with player.world, suppress(_StoppedError):
        for life, port in itertools.product(LONG_LIVES, settings.implementations):
            title = f"{life} in {port.name}" if len(settings.implementations) > 1 else str(life)
            if not _survives(
                player, Episode(title, life.scenario(), (port,)), parent, stop_if_told
            ):
                break
    await_exits()


def _survives(
    player: EpisodePlayer, episode: Episode, parent: ParentProcess, stop_if_told: Callable[[], None]
) -> bool:
    """Play one long life, and tell the soak how it goes. Return True if it passes."""
    # The join and the call with a bad index, which start a long life, do not count.
    before, told = player.tally["calls"] + 2, 0

    def tell_progress(least: int = _CALLS_BETWEEN_NEWS) -> None:
        nonlocal told
        if (calls := player.tally["calls"] - before) >= told + least:
            told = calls
            parent.tell(LifeProgress(episode.title, calls))

    def on_turn() -> None:
        tell_progress()
        stop_if_told()

    try:
        violation = player.examine(episode, (), on_turn)
    finally:
        tell_progress(least=1)
    if violation:
        parent.tell(LifeFailure(episode, violation))
    return violation is None
