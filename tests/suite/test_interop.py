"""Tests which pairings `interop` fails, and which side it blames."""

import pytest

from tests.command import mutant_command, run_command


def red_cells(finished):
    """Map each failed pairing to the sides at fault."""
    cells = {}
    for case in finished.problems:
        cells.setdefault(case["id"].split("/")[2], set()).update(case["at_fault"])
    return cells


def test_a_faulty_port_turns_exactly_its_row_and_column_red(tmp_path):
    bad = "mutant:big-endian-values"
    finished = run_command(tmp_path, "interop", "reference", "mutant:plain", bad)
    coordinating, working = f"{bad} as coordinator", f"{bad} as worker"
    assert finished.status == 1
    assert red_cells(finished) == {
        f"{bad}+reference": {coordinating},
        f"{bad}+mutant:plain": {coordinating},
        f"reference+{bad}": {working},
        f"mutant:plain+{bad}": {working},
        f"{bad}+{bad}": {coordinating, working},
        f"{bad}+all": {coordinating, working},
        "reference+all": {working},
        "mutant:plain+all": {working},
    }


def test_hangs_in_some_cells_leave_no_other_without_a_verdict(tmp_path):
    bad = "mutant:waits-for-world-size"
    arguments = ["interop", bad, "reference", "--timeout=0.5", "--case=*/pair/*"]
    finished = run_command(tmp_path, *arguments)
    assert red_cells(finished).keys() == {f"{bad}+{bad}", f"reference+{bad}"}
    assert list(finished.outcomes.values()).count("pass") == 10


def test_a_fault_of_one_role_turns_only_its_row_red(tmp_path):
    adapter = mutant_command("averages")
    only = "--case=allreduce.*/pair/*"
    finished = run_command(tmp_path, "interop", "reference", only, "--", *adapter)
    blame = {"command as coordinator"}
    assert red_cells(finished) == {"command+reference": blame, "command+command": blame}
    assert "divided by the world size" in finished.output


@pytest.mark.parametrize("names", [[], ["reference", "go"]], ids=["unnamed", "named"])
def test_a_missing_toolchain_is_listed_unless_it_was_asked_for(tmp_path, names):
    only = "--case=allreduce.*/pair/*"
    finished = run_command(tmp_path, "interop", *names, only, environment={"PATH": str(tmp_path)})
    assert finished.status == (2 if names else 0)
    assert "install Go" in finished.output
    assert len(finished.outcomes) == (0 if names else 1)
