"""Tests each verdict of `probe`. tests/gates/test_probe.py tries many more programs."""

import os
import tempfile
from functools import partial
from itertools import cycle
from operator import is_
from pathlib import Path

import pytest

from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, Violation
from conformance.tools.probe.trials import Unsettled, settle
from tests.command import run_command
from tests.probing import (
    COORDINATOR,
    WORKER,
    first_failure,
    probed,
    problems,
    rounds,
)


@pytest.fixture(autouse=True)
def _in_a_small_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_right_program_passes_in_both_roles():
    run = probed(rounds("half-closes", "1"))
    assert (problems(run), run.exit_status, run.remarks) == ([], 0, [])
    assert {result.case.role for result in run.results} == {"worker", "coordinator"}
    assert "sum.rank-order" not in run.unjudged
    assert len({result.case.id for result in run.results}) == len(run.results)


STOP = Violation(Check.SUCCESS, "wrong", "a result", "it exited with status 0")
WRONG = Violation(Check.VALUES, "wrong", "a sum", "it is another")
CRASH = Violation(Check.ALIVE, "crash", "a result", "it crashed")
UNREACHED = Violation(Check.SUCCESS, "error", "a result", "it failed", in_setup=True)


@pytest.mark.parametrize(
    ("scene", "control", "outcome"),
    [
        ([WRONG], [None], WRONG),
        ([STOP], [None], STOP),
        ([STOP, CRASH], [None], CRASH),
        ([WRONG], [CRASH], CRASH),
        ([STOP, WRONG], [STOP, None], WRONG),
        ([STOP, STOP, None], [None], None),
        ([WRONG, None], [None], Unsettled(WRONG)),
        ([WRONG], [None, None, WRONG], Unsettled(WRONG)),
        ([STOP], [None, None, STOP], Unsettled(STOP)),
        ([UNREACHED], [None], Unsettled(UNREACHED)),
    ],
)
def test_a_failure_counts_if_it_repeats_and_its_control_passes(scene, control, outcome):
    plays = cycle(scene).__next__, cycle(control).__next__
    assert settle(*plays, is_certain=partial(is_, CRASH), is_stop=partial(is_, STOP)) == outcome


def test_the_order_of_a_sum_shows_even_in_a_round_of_one_element():
    first = first_failure(rounds("connect-order", "1"), role="coordinator", length=1)
    assert first.case.rule.id == "sum.rank-order"


def test_a_broken_should_rule_is_a_warning():
    run = probed(rounds("duplicates", "20"), **COORDINATOR)
    cases = [result.case.id for result in problems(run)]
    assert (cases, run.exit_status) == (["join.duplicate-rank/coordinator/rank-1-twice"], 0)


SAVER = """
cat data/train ../shared .venv/tool && [ "$(cat model)" = trained ] && mkdir lock || exit
echo spoilt > model; echo spoilt > "$0"; echo spoilt > "$OUT/best"; echo spoilt > latest; rm -r data
exec "$@"
"""


def test_the_program_reads_its_folder_afresh_each_time_and_spoils_nothing(tmp_path, monkeypatch):
    job = tmp_path / "job"
    names = ["model", "other", "best", "data/train", "../shared", ".venv/tool", ".venv/pyvenv.cfg"]
    for name in names:
        (job / name).parent.mkdir(parents=True, exist_ok=True)
        (job / name).write_text("trained")
    (job / "latest").symlink_to(job / "best")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    (tmp_path / "alias").symlink_to(job)
    monkeypatch.setenv("PWD", str(tmp_path / "alias"))
    monkeypatch.setenv("OUT", str(tmp_path / "alias"))
    monkeypatch.chdir(job)
    before = sorted(tmp_path.rglob("*"))
    run = probed(["sh", "-c", SAVER, str(job / "other"), *rounds("", "3")], **WORKER)
    assert run.exit_status == 0
    assert {(job / name).read_text() for name in names} == {"trained"}
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_that_is_too_large_to_copy_is_refused(tmp_path):
    (tmp_path / "data").touch()
    os.truncate(tmp_path / "data", 2**30 + 1)
    with pytest.raises(NoVerdictError, match="holds more than 1 GiB"):
        probed(rounds())


def test_the_command_writes_its_reports_however_it_ends(tmp_path):
    flags = [f"--{name}={name}" for name in ("junit", "markdown", "html")]
    for command, status, said in [
        (rounds("big-rank"), 1, "the rank is big-endian"),
        (["true"], 2, "never spoke the protocol"),
    ]:
        finished = run_command(tmp_path, "probe", *flags, "--", *command)
        texts = [finished.output, str(finished.report), *map(Path.read_text, tmp_path.iterdir())]
        assert (finished.status, [said in text for text in texts]) == (status, [True] * 5)


def test_the_rerun_line_repeats_the_flags_that_decide_the_verdict(tmp_path):
    flags = ["--strict", "--role=worker", "--timeout=7"]
    finished = run_command(tmp_path, "probe", *flags, "--", *rounds("big-rank"))
    assert finished.problems[0]["rerun"].split()[2:6] == [*flags, "--"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "probe needs a program"),
        (["./program"], "go after `--`"),
        (["--length", "-1", "--", "true"], "not a whole number from 0"),
    ],
)
def test_a_mistaken_command_line(tmp_path, words, said):
    finished = run_command(tmp_path, "probe", *words)
    assert (finished.status, said in finished.output) == (2, True)
