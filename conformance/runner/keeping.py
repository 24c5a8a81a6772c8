"""Finds the shortest scenario that reproduces a failure in new processes, for `--save-failures`."""

from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.results import CaseResult
from conformance.model.violation import Violation
from conformance.scenario.parsing import ScenarioError, parse
from conformance.scenario.replay import Replayer

SEARCH_SECONDS = 10


def shortest_scenario(
    results: list[CaseResult], port: Implementation, timeout: float
) -> str | None:
    """Replay the results' draft scenarios, and return the first that fails again, shortened."""
    with World(port, "world", timeout) as world:
        replayer = Replayer(world)
        for result in results:
            for draft in result.drafts:
                try:
                    scenario = parse(draft)
                except ScenarioError:
                    # The case exceeds the limits of the scenario notation.
                    continue
                found = replayer.replay(scenario)
                if found and _is_same_kind(found, result):
                    return (replayer.shorten(scenario, found, SEARCH_SECONDS) or found).scenario
    return None


def _is_same_kind(found: Violation, result: CaseResult) -> bool:
    assert found.rule is not None
    rule = result.blamed_rule
    return found.rule == rule or found.rule.level == rule.level == "must"
