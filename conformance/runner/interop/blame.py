"""Finds the side at fault in a failed interop case.

The case runs again for each rank, with all other ranks replaced by a port known to be correct.
"""

from functools import partial

from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.case import Case
from conformance.runner.interop.rounds import STEPS_BY_RULE, members_of


class Blame:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fails_alone: dict[tuple[str, str, int, int], bool] = {}

    def sides_at_fault(self, case: Case) -> list[tuple[str, str]]:
        """Return the name and role of each member that still fails among correct ports."""
        members = members_of(case, self._settings)
        sides = []
        stand_in = all_mutants()["plain"].implementation
        for number, member in enumerate(members):
            key = (case.rule.id, member.name, number, len(members))
            if key not in self._fails_alone:
                ranks = [member if place == number else stand_in for place in range(len(members))]
                with World(member, "world", self._settings.timeout) as world:
                    violation = world.attempt(partial(STEPS_BY_RULE[case.rule.id], world, ranks))
                self._fails_alone[key] = violation is not None
            if self._fails_alone[key]:
                sides.append((member.name, "worker" if number else "coordinator"))
        return list(dict.fromkeys(sides))
