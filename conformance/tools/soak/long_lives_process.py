"""The process that plays the long lives. Each takes seconds, so they get their own core."""

import itertools
import threading
from contextlib import suppress
from dataclasses import dataclass

from conformance.config.settings import Settings
from conformance.model.violation import Violation
from conformance.runner.helper import ParentProcess
from conformance.scenario.long_lives import LONG_LIVES, TURN
from conformance.system.exits import await_exits
from conformance.tools.soak.episodes import Episode, Theatre

_CALLS_BETWEEN_NEWS = 50 * len(TURN)


@dataclass(frozen=True)
class Distance:
    """How far a long life has come."""

    title: str
    calls: int


@dataclass(frozen=True)
class Failed:
    episode: Episode
    violation: Violation


class _StoppedError(Exception):
    pass


def main() -> None:
    starter, stopped = ParentProcess(), threading.Event()
    starter.on_stop(stopped.set)
    settings = Settings.from_json(starter.orders)
    theatre = Theatre(settings, starter.tell)

    def stop_if_told() -> None:
        if stopped.is_set():
            raise _StoppedError

    theatre.world.loop.alarms.append(stop_if_told)
    with theatre.world, suppress(_StoppedError):
        for life, port in itertools.product(LONG_LIVES, settings.implementations):
            title = f"{life} in {port.name}" if len(settings.implementations) > 1 else str(life)
            if not _survives(theatre, Episode(title, life.scenario(), (port,)), starter, stopped):
                break
    await_exits()


def _survives(
    theatre: Theatre, episode: Episode, starter: ParentProcess, stopped: threading.Event
) -> bool:
    # The join and the refused call at its start do not count.
    before, told = theatre.tally["calls"] + 2, 0

    def tell_distance(least: int = _CALLS_BETWEEN_NEWS) -> None:
        nonlocal told
        if (calls := theatre.tally["calls"] - before) >= told + least:
            starter.tell(Distance(episode.title, told := calls))

    def on_turn() -> None:
        tell_distance()
        if stopped.is_set():
            raise _StoppedError

    try:
        violation = theatre.examine(episode, (), on_turn)
    finally:
        tell_distance(least=1)
    if violation:
        starter.tell(Failed(episode, violation))
    return violation is None
