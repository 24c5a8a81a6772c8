"""Plays a case's scenarios in shared processes until one fails, and then shrinks that scenario."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from conformance.harness.search import Search
from conformance.model.violation import Violation, ViolationError
from conformance.scenario.player import play
from conformance.scenario.printing import text_of
from conformance.scenario.replay import Replayer
from conformance.scenario.shrink import descend, is_alike
from conformance.scenario.steps import Scenario
from conformance.spec.rules import RULES

Row = TypeVar("Row")


def play_all(search: Search, scenarios: Iterable[Scenario], shoulds: Collection[str]) -> None:
    """Play the scenarios in turn. Of the `should` rules, only those in `shoulds` count."""
    earlier: Scenario = ()
    for scenario in scenarios:
        if violation := _examine(search, scenario, shoulds):
            replayer = Replayer(search.world, shoulds)
            with replayer.impatient():
                fails_alone = not earlier or replayer.reproduce(scenario, violation)
            # The failure may need the state that the earlier scenarios left in the process.
            failing = scenario if fails_alone else earlier + scenario
            # A failure that does not repeat is still a failure.
            shortest = replayer.shorten(failing, violation, search.shrink_seconds) or violation
            raise ViolationError(replace(shortest, draft=shortest.scenario or text_of(failing)))
        earlier += scenario


def play_table(
    search: Search,
    rows: Iterable[Row],
    scenario_of: Callable[[Row], Scenario],
    simpler: Callable[[Row], Iterable[Row]],
    describe: Callable[[Row], str] = str,
) -> None:
    """Play each row's scenario. After a failure, report the simplest row that still fails."""
    for row in rows:
        if first := _examine(search, scenario_of(row), RULES):
            break
    else:
        return
    replayer, deadline = Replayer(search.world), time.monotonic() + search.shrink_seconds
    violation = first

    def retry(candidate: Row, best: Row) -> Row | None:
        nonlocal violation
        found = replayer.replay(scenario_of(candidate))
        if found is None or not is_alike(found, violation):
            return None
        violation = found
        return candidate

    with replayer.impatient():
        row = descend(row, simpler, retry, deadline)
    example = describe(row)
    if violation.kind == "hang" and violation is not first:
        example += " (shrunk from a hang of a whole timeout)"
    draft = text_of(scenario_of(row))
    raise ViolationError(replace(violation, example=example, draft=draft, scenario=None))


def _examine(search: Search, scenario: Scenario, shoulds: Collection[str]) -> Violation | None:
    """Play one scenario. Return its violation if that should be shrunk, and otherwise raise it.

    A violation that the host may have caused is raised, so that the whole case starts again.
    `World.examine` would repeat only this scenario, without the state that earlier ones left.
    """
    world = search.world
    try:
        play(world, scenario, shoulds=shoulds, then_finish=True)
    except ViolationError as error:
        violation = replace(world.violation_of(error), draft=text_of(scenario))
        world.clear()
        if world.is_in_doubt(violation) or not search.shrink_seconds:
            raise ViolationError(violation) from None
        return violation
    return None
