"""Cases that are scenarios. They share processes until one fails, and that one is shrunk."""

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
    """Of the `should` rules, only these count."""
    earlier: Scenario = ()
    for scenario in scenarios:
        if violation := _examine(search, scenario, shoulds):
            replayer = Replayer(search.world, shoulds)
            with replayer.impatient():
                is_enough = not earlier or replayer.reproduce(scenario, violation)
            # What the process has been through may be part of the failure.
            raise _shortened(
                replayer,
                scenario if is_enough else earlier + scenario,
                violation,
                search.shrink_seconds,
            )
        earlier += scenario


def play_table(
    search: Search,
    rows: Iterable[Row],
    scenario_of: Callable[[Row], Scenario],
    simpler: Callable[[Row], Iterable[Row]],
    describe: Callable[[Row], str] = str,
) -> None:
    """A failure's example is the simplest row that still fails."""
    failures = ((row, _examine(search, scenario_of(row), RULES)) for row in rows)
    first = next(((row, violation) for row, violation in failures if violation), None)
    if first is None:
        return
    replayer, deadline = Replayer(search.world), time.monotonic() + search.shrink_seconds
    row, violation = first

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
    if violation.kind == "hang" and violation is not first[1]:
        example += " (shrunk from a hang of a whole timeout)"
    draft = text_of(scenario_of(row))
    raise ViolationError(replace(violation, example=example, draft=draft, scenario=None))


def _examine(search: Search, scenario: Scenario, shoulds: Collection[str]) -> Violation | None:
    world = search.world
    try:
        play(world, scenario, shoulds=shoulds)
        world.finish()
    except ViolationError as error:
        violation = replace(world.violation_of(error), draft=text_of(scenario))
        world.clear()
        if world.is_in_doubt(violation) or not search.shrink_seconds:
            raise ViolationError(violation) from None
        return violation
    return None


def _shortened(
    replayer: Replayer, scenario: Scenario, violation: Violation, seconds: float
) -> ViolationError:
    """A failure that does not repeat is still a failure."""
    shortest = replayer.shorten(scenario, violation, seconds) or violation
    return ViolationError(replace(shortest, draft=shortest.scenario or text_of(scenario)))
