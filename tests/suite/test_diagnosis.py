"""Mostly when a diagnosis is withheld. The mutants show when one is given."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.diagnosis.experiments import Experiments
from conformance.diagnosis.sums import Circumstances, diagnose_sum
from conformance.diagnosis.values import SHORT_READ, diagnose_result, diagnose_values
from conformance.diagnosis.wire import diagnose_frame
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.violation import Violation
from conformance.spec.arrays import bits, noise
from conformance.spec.oracle import frame, rank_order_sum
from tests.command import run_command

INPUTS = [noise(200, seed) for seed in range(4)]


def summed(*order):
    return rank_order_sum([INPUTS[rank] for rank in order])


@settings(database=None, deadline=None, derandomize=True)
@given(seed=st.integers(100, 2**32), length=st.integers(1, 200), size=st.integers(2, 4))
def test_garbage_gets_no_diagnosis(seed, length, size):
    garbage, inputs = noise(length, seed), [values[:length] for values in INPUTS[:size]]
    assert diagnose_sum(inputs, garbage, Circumstances()) is None
    assert diagnose_values(inputs[0], garbage) is None
    assert diagnose_result(inputs[0], inputs[1], garbage) is None
    assert diagnose_frame(inputs[0], frame(garbage)[::-1], reported_sent=True) is None


@pytest.mark.parametrize(
    ("seen", "circumstances", "cause"),
    [
        (summed(0, 3, 1, 2), Circumstances(arrival=(3, 1, 2)), "summed in arrival order"),
        (summed(0, 3, 1, 2), Circumstances(), "not summed in rank order"),
        (
            summed(0, 3, 1, 2),
            Circumstances((1, 2, 3), (3, 1, 2)),
            "summed in the order of connecting",
        ),
        (summed(0, 3, 2, 1), Circumstances((1, 2, 3), (3, 2, 1)), "not summed in rank order"),
        (summed(3, 2, 1, 0), Circumstances((1, 2, 3)), "summed in reverse rank order"),
        (summed(0, 1, 2), Circumstances(), "rank 3 was left out"),
    ],
)
def test_an_order_is_named_only_when_the_case_controlled_it(seen, circumstances, cause):
    assert diagnose_sum(INPUTS, seen, circumstances) == cause


def test_one_element_is_no_evidence_of_a_rounding():
    inputs = [bits([1e8]), bits([1]), bits([-1e8])]
    assert diagnose_sum(inputs, bits([1]), Circumstances()) is None


def test_one_flipped_bit_gets_no_diagnosis():
    seen = summed(0, 1, 2, 3)
    seen[17] ^= np.uint32(1 << 12)
    assert diagnose_sum(INPUTS, seen, Circumstances()) is None


def test_a_value_repeated_is_no_more_evidence_than_one():
    def uniform(value):
        return bits([value] * 100)

    ties = [uniform(1), uniform(2**-24), uniform(2**-24)]
    assert diagnose_sum(ties, uniform(1 + 2**-23), Circumstances()) is None
    assert diagnose_result(uniform(1), uniform(2), uniform(1)) is None
    largest = np.finfo(np.float32).max
    assert diagnose_values(uniform(np.inf), uniform(largest)) is None
    assert diagnose_values(uniform(largest), uniform(np.inf)) is None


def test_a_maximum_is_named_only_if_it_mixes_ranks():
    inputs = [bits([5, 6, 7]), bits([1, 2, 3])]
    assert diagnose_sum(inputs, inputs[0], Circumstances()) is None
    inputs[1] = bits([1, 9, 3])
    assert "largest value" in diagnose_sum(inputs, bits([5, 9, 7]), Circumstances())


@pytest.mark.parametrize(
    ("port", "suspicion", "stands"),
    [
        ("plain", "a guess", True),
        ("averages", "a guess", False),
        ("short-read-of-rank", "a guess", False),
        ("short-read-of-rank", SHORT_READ, True),
        ("reads-ahead-of-frame", "a guess", False),
    ],
)
def test_a_suspicion_stands_only_if_no_more_basic_fault_shows(port, suspicion, stands):
    violation = Violation("wrong", "this", "that")
    violation.suspicion = suspicion
    experiments = Experiments(all_mutants()[port].implementation, "coordinator", timeout=100)
    assert experiments.diagnose(violation) == (suspicion if stands else None)


@pytest.mark.parametrize(
    ("mutant", "cause"),
    [
        ("averages", "divided by the world size"),
        ("accumulates-in-double", "accumulated in float64"),
    ],
)
def test_one_fault_gets_one_diagnosis_whatever_the_values(tmp_path, mutant, cause):
    finished = run_command(tmp_path, "run", f"mutant:{mutant}", "--case=sum.*/coordinator/*")
    diagnoses = [case["diagnosis"] for case in finished.problems]
    assert set(diagnoses) - {None} == {cause}
    assert diagnoses.count(cause) > 2 * diagnoses.count(None)


def test_a_generated_failure_shrinks_and_repeats(tmp_path):
    arguments = ["run", "mutant:receives-positive-zero", "--case=frame.bits*/worker/generated"]
    examples = [
        run_command(tmp_path, *arguments, "--thorough").problems[0]["example"] for _ in "12"
    ]
    assert examples == ["recv [80000000]"] * 2


def test_a_generated_hang_ends_in_a_failure_with_an_example(tmp_path):
    case = "--case=allreduce.any-sequence/worker/generated"
    flags = [case, "--thorough", "--timeout=1"]
    finished = run_command(tmp_path, "run", "mutant:skips-empty-send", *flags)
    failure = finished.problems[0]
    assert failure["kind"] == "hang"
    assert "send 0 []" in failure["example"]
    assert ("shrunk from a hang" in failure["example"]) == ("a shortened wait" in failure["seen"])
