"""Which causes are tried on a violation, and in what order."""

from dataclasses import replace

import numpy as np

from conformance.diagnosis.cause import Causes, Diagnosis
from conformance.diagnosis.causes import sums, values
from conformance.diagnosis.causes.adapter import ADAPTER
from conformance.diagnosis.causes.calls import CALLING, LATE
from conformance.diagnosis.causes.circumstances import CIRCUMSTANCES
from conformance.diagnosis.causes.encodings import ACCEPTED, wrong_encoding
from conformance.diagnosis.causes.failures import DEATHS, FAILURES
from conformance.diagnosis.causes.joining import JOINING
from conformance.diagnosis.causes.stream import STREAM
from conformance.diagnosis.causes.timers import TIMERS
from conformance.diagnosis.comparison import Comparison
from conformance.diagnosis.evidence import Evidence
from conformance.diagnosis.simpler import simpler_failure
from conformance.diagnosis.sketch import TELLING_SIZE
from conformance.model.violation import Check

_BEHAVIOUR = Causes[Evidence]([*DEATHS, *ACCEPTED, *STREAM, *JOINING, *FAILURES, *CALLING])
_OF_SUMS = Causes[Comparison]([*sums.TERMS, *values.VALUES])
# Enough ranks and elements, and orders different enough, to tell ways of summing apart.
TELLING_ROUNDS = """
    world 5, port is rank 0
    2 joins
    4 joins
    0 allreduce 200
    3 writes frame 200
    wait
    1 writes frame 200
    wait
    4 writes frame 200
    wait
    2 writes frame 200
"""


def diagnose(e: Evidence) -> Diagnosis | None:
    if simpler := simpler_failure(e):
        # One fault spoils many cases, and is easier to name where least else is going on.
        return ADAPTER.first(simpler.violation) or _diagnose_here(simpler) or diagnose_content(e)
    if diagnosis := ADAPTER.first(e.violation):
        return diagnosis
    if e.kind in ("unsupported", "malformed") or e.check is Check.ASSERTION:
        return None
    if diagnosis := CIRCUMSTANCES.first(e):
        return diagnosis
    if not e.calls:
        return diagnose_content(e)
    if e.rule_id == "stream.combined" and e.control_passes:
        # So much is going on that any one cause would be a guess. The trigger has the combination.
        return None
    is_bad_frame = e.sketch.surplus or e.sketch.ends_at is not None
    if e.violation.rule and is_bad_frame and e.kind != "wrong" and e.passes(e.sketch):
        # The port refuses such a frame, so something earlier in the scenario has upset it.
        return None
    if e.needs_time_or_history:
        return TIMERS.first(e)
    if e.is_among_processes and e.check is not Check.UNCHANGED_BUFFER:
        return diagnose_content(e)
    return _diagnose_here(e)


def diagnose_without_experiments(e: Evidence) -> Diagnosis | None:
    """For a world of several implementations, of which no single one is at fault."""
    return ADAPTER.first(e.violation) or diagnose_content(e)


def diagnose_content(e: Evidence) -> Diagnosis | None:
    """From the wrong bytes or values alone, with no experiment."""
    arrays = e.violation.arrays
    return wrong_encoding(e) or (compare(Comparison.of(e, arrays)) if arrays else None)


@np.errstate(all="ignore")
def compare(c: Comparison) -> Diagnosis | None:
    if len(c.seen) != len(c.expected):
        return values.LENGTHS.first(c)
    if special := _special(c):
        return special
    if sums.is_misrounded(c):
        return sums.ROUNDINGS.only(c) or sums.SOME_ROUNDING.first(c)
    if c.is_telling:
        return (_OF_SUMS if c.arrays.addends else values.VALUES).only(c)
    return None


@np.errstate(all="ignore")
def is_misrounded(e: Evidence) -> bool:
    if e.violation.arrays is None:
        return False
    c = Comparison.of(e, e.violation.arrays)
    return sums.is_misrounded(c) and not _special(c)


def _special(c: Comparison) -> Diagnosis | None:
    is_sum = bool(c.arrays.addends)
    if is_sum and (diagnosis := sums.SPECIAL_SUMS.first(c)):
        return diagnosis
    # A wider accumulator, or another order, also keeps a sum finite that should overflow.
    return None if sums.is_misrounded(c) else values.SPECIAL.first(c)


def _diagnose_here(e: Evidence) -> Diagnosis | None:
    if is_misrounded(e):
        telling = e.experiments.play_text("coordinator", TELLING_ROUNDS)
        return diagnose_content(e.of(telling) if telling else e)
    return (
        wrong_encoding(e)
        or _BEHAVIOUR.first(e)
        or diagnose_content(e)
        or _diagnose_with_fresh_values(e)
        or LATE.first(e)
    )


def _diagnose_with_fresh_values(e: Evidence) -> Diagnosis | None:
    """In a small world, on special values or at a round length, several mistakes look alike."""
    sketch = replace(e.sketch.control(), exact_sums=True)
    if e.violation.arrays:
        failure = e.experiments.play(replace(sketch, size=max(sketch.size, TELLING_SIZE)))
    elif e.check is Check.FRAME and e.history and not e.is_cut_short:
        failure = e.experiments.play(sketch.alone(length=e.length | 0x101))
    else:
        return None
    return diagnose_content(e.of(failure)) if failure else None
