"""Decides which causes are tried on a violation, and in what order."""

from dataclasses import replace

import numpy as np

from conformance.diagnosis.cause import Causes, Diagnosis
from conformance.diagnosis.causes import sums, values
from conformance.diagnosis.causes.adapter import ADAPTER
from conformance.diagnosis.causes.calls import CALLING, LAST_RESORT
from conformance.diagnosis.causes.circumstances import CIRCUMSTANCES
from conformance.diagnosis.causes.encodings import ACCEPTED, wrong_encoding
from conformance.diagnosis.causes.failures import CRASHES, FAILURES
from conformance.diagnosis.causes.joining import JOINING
from conformance.diagnosis.causes.stream import STREAM
from conformance.diagnosis.causes.timers import TIMERS
from conformance.diagnosis.comparison import Comparison
from conformance.diagnosis.evidence import Evidence
from conformance.diagnosis.simpler import simpler_failure
from conformance.diagnosis.sketch import TELLING_SIZE
from conformance.model.violation import Check

_BEHAVIOUR = Causes[Evidence]([*CRASHES, *ACCEPTED, *STREAM, *JOINING, *FAILURES, *CALLING])
_SUM_CAUSES = Causes[Comparison]([*sums.TERMS, *values.VALUES])
# This scenario tells ways of summing apart. It has five ranks and 200 elements, and its rank order,
# order of connecting and order of arrival all differ.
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


def diagnose(evidence: Evidence) -> Diagnosis | None:
    """Return the cause of a violation, or None if no known cause fits. May run experiments."""
    if simpler := simpler_failure(evidence):
        # One fault fails many cases, and is easiest to name in the simplest run that shows it.
        return (
            ADAPTER.first(simpler.violation)
            or _diagnose_directly(simpler)
            or diagnose_content(evidence)
        )
    if diagnosis := ADAPTER.first(evidence.violation):
        return diagnosis
    if evidence.kind in ("unsupported", "malformed") or evidence.check is Check.ASSERTION:
        return None
    if diagnosis := CIRCUMSTANCES.first(evidence):
        return diagnosis
    if not evidence.calls:
        return diagnose_content(evidence)
    if evidence.rule_id == "stream.combined" and evidence.control_passes:
        # These cases combine several conditions, so any single cause would be a guess. The trigger
        # reports the combination.
        return None
    is_bad_frame = evidence.sketch.surplus or evidence.sketch.ends_at is not None
    if (
        evidence.violation.rule
        and is_bad_frame
        and evidence.kind != "wrong"
        and evidence.passes(evidence.sketch)
    ):
        # The port refuses this bad frame in the sketch, so an earlier step of the scenario must be
        # at fault.
        return None
    if evidence.needs_time_or_history:
        return TIMERS.first(evidence)
    if evidence.is_among_processes and evidence.check is not Check.UNCHANGED_BUFFER:
        return diagnose_content(evidence)
    return _diagnose_directly(evidence)


def diagnose_without_experiments(evidence: Evidence) -> Diagnosis | None:
    """Return the cause that the violation alone shows.

    This is for runs under a debugger, and for interop failures with no single port at fault.
    """
    return ADAPTER.first(evidence.violation) or diagnose_content(evidence)


def diagnose_content(evidence: Evidence) -> Diagnosis | None:
    """Return the cause that the wrong bytes or values show, without running an experiment."""
    arrays = evidence.violation.arrays
    if diagnosis := wrong_encoding(evidence):
        return diagnosis
    return compare(Comparison.of(evidence, arrays)) if arrays else None


@np.errstate(all="ignore")
def compare(comparison: Comparison) -> Diagnosis | None:
    """Return the cause that explains how the seen array differs from the expected array."""
    if len(comparison.seen) != len(comparison.expected):
        return values.LENGTHS.first(comparison)
    if special := _diagnose_special_values(comparison):
        return special
    if sums.is_misrounded(comparison):
        return sums.ROUNDINGS.only(comparison) or sums.SOME_ROUNDING.first(comparison)
    if comparison.is_conclusive:
        return (_SUM_CAUSES if comparison.addends else values.VALUES).only(comparison)
    return None


@np.errstate(all="ignore")
def is_misrounded(evidence: Evidence) -> bool:
    """True if a sum is wrong only in its order or precision, and not through special values."""
    if evidence.violation.arrays is None:
        return False
    comparison = Comparison.of(evidence, evidence.violation.arrays)
    return sums.is_misrounded(comparison) and not _diagnose_special_values(comparison)


def _diagnose_special_values(comparison: Comparison) -> Diagnosis | None:
    if comparison.addends and (diagnosis := sums.SPECIAL_SUMS.first(comparison)):
        return diagnosis
    # A wider accumulator or another order can also keep a sum from overflowing, and must not be
    # reported as a mistake with special values.
    return None if sums.is_misrounded(comparison) else values.SPECIAL.first(comparison)


def _diagnose_directly(evidence: Evidence) -> Diagnosis | None:
    if is_misrounded(evidence):
        telling = evidence.experiments.play_text("coordinator", TELLING_ROUNDS)
        return diagnose_content(evidence.of(telling) if telling else evidence)
    return (
        wrong_encoding(evidence)
        or _BEHAVIOUR.first(evidence)
        or diagnose_content(evidence)
        or _diagnose_with_fresh_values(evidence)
        or LAST_RESORT.first(evidence)
    )


def _diagnose_with_fresh_values(evidence: Evidence) -> Diagnosis | None:
    """Diagnose a replay of the calls with other values, in a larger world or at an odd length.

    Several mistakes look alike in a small world, on special values, or at a length such as 256.
    """
    sketch = replace(evidence.sketch.control(), exact_sums=True)
    if evidence.violation.arrays:
        failure = evidence.experiments.play(replace(sketch, size=max(sketch.size, TELLING_SIZE)))
    elif evidence.check is Check.FRAME and evidence.history and not evidence.is_cut_short:
        failure = evidence.experiments.play(sketch.alone(length=evidence.length | 0x101))
    else:
        return None
    return diagnose_content(evidence.of(failure)) if failure else None
