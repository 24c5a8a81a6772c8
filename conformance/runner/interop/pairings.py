"""Lists the interop cases for a set of implementations. Each case belongs to an ordinary rule."""

from collections.abc import Sequence

from conformance.model.case import Case
from conformance.spec.rules import RULES

WIRE = "frame.values-little-endian"
TRANSFER = "frame.any-length"
ALLREDUCE = "allreduce.real-processes"
MISMATCH = "mismatch.is-an-error"
BAD_RANK = "join.rank-in-range"


def interop_cases(names: Sequence[str]) -> list[Case]:
    """Return the cases `RULE/pair/COORDINATOR+WORKER` and `RULE/mixed/COORDINATOR+all`.

    In a mixed case, every implementation is one of the workers.
    """
    among_processes = (TRANSFER, ALLREDUCE, MISMATCH, BAD_RANK)
    cases = []
    for coordinator in names:
        for worker in names:
            pairing = f"{coordinator}+{worker}"
            cases += [Case(RULES[rule], "pair", pairing) for rule in (WIRE, *among_processes)]
        cases += [Case(RULES[rule], "mixed", f"{coordinator}+all") for rule in among_processes]
    return cases
