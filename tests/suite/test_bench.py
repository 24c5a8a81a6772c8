"""The `bench` command, and the measuring behind it."""

import json

import pytest

from conformance.model.measurement import Measurement
from conformance.tools.bench import Sample, expected_checksum, measure
from tests.command import greeting_then, run_command

QUICK = ["--turns=2", "--turn-seconds=0.001", "--json=times.json"]


def test_the_columns_are_those_of_nccl_tests():
    row = Measurement("x", 4, 10**6, microseconds=[9000, 2000, 1000], wrong=0, checksum_ok=True)
    assert (row.size, row.time, row.algbw, row.busbw) == (4_000_000, 2000, 2.0, 3.0)


@pytest.mark.parametrize("count", [0, 1, 251, 600])
def test_the_checksum_is_that_of_the_adapter_protocol(count):
    total = sum(index % 251 + rank for index in range(count) for rank in range(3))
    assert expected_checksum(count, 3) == total


def test_contenders_take_turns_and_the_slowest_rank_counts():
    turns = []

    class Fake:
        def __init__(self, name):
            self.name = name

        def bench(self, count, rounds):
            turns.append(self.name)
            return [Sample(rounds * 10**9 * rank, expected_checksum(count, 2)) for rank in (1, 2)]

        def wrong_elements(self, count):
            return 0

    first, _ = measure([Fake("a"), Fake("b")], ranks=2, count=4, turns=3, turn_seconds=0.1)
    assert "".join(turns[2:]) == "ababab"
    assert first.microseconds == [2e6] * 3


def test_a_wrong_result_is_counted_and_fails_the_run(tmp_path):
    names = ["reference", "mutant:averages"]
    finished = run_command(tmp_path, "bench", *names, "--ranks=3", "--sizes=16,1K", *QUICK)
    results = json.loads((tmp_path / "times.json").read_text())["results"]
    assert finished.status == 1
    assert [(row["size"], row["wrong"], row["checksum_ok"]) for row in results] == [
        (16, 0, True),
        (16, 3 * 4, False),
        (1024, 0, True),
        (1024, 3 * 256, False),
    ]


def test_an_adapter_that_cannot_be_timed_is_named(tmp_path):
    adapter = greeting_then(tmp_path, "echo @unsupported")
    finished = run_command(tmp_path, "bench", "reference", *QUICK, "--", adapter)
    assert finished.status == 2
    assert "cannot time command" in finished.output


def test_a_size_that_is_no_whole_number_of_elements_is_refused(tmp_path):
    finished = run_command(tmp_path, "bench", "--sizes=16,7")
    assert finished.status == 2
    assert "'7' is not a multiple of 4 bytes" in finished.output
