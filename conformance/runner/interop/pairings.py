"""Lists the interop cases for a set of implementations. Each case belongs to an ordinary rule."""

from collections.abc import Sequence

from conformance.model.case import Case
from conformance.runner.interop.rounds import PAIR_ONLY_RULE, STEPS_BY_RULE
from conformance.spec.rules import RULES


def interop_cases(names: Sequence[str]) -> list[Case]:
    """Return the cases `RULE/pair/COORDINATOR+WORKER` and `RULE/mixed/COORDINATOR+all`.

    In a mixed case, every implementation is one of the workers.
    """
    mixed_rules = [rule for rule in STEPS_BY_RULE if rule != PAIR_ONLY_RULE]
    cases = []
    for coordinator in names:
        for worker in names:
            cases += [
                Case(RULES[rule], "pair", f"{coordinator}+{worker}") for rule in STEPS_BY_RULE
            ]
        cases += [Case(RULES[rule], "mixed", f"{coordinator}+all") for rule in mixed_rules]
    return cases
