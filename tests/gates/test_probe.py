"""Tests `probe` on many correct programs, faulty ones, and ones that it cannot judge."""

import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from conformance.implementations.rust_source import published_source
from conformance.model.errors import NoVerdictError
from conformance.model.results import Run
from conformance.spec.rules import RULES
from conformance.tools.probe import script
from tests.command import ROOT, run_command
from tests.probing import (
    BRIEF,
    COORDINATOR,
    MANY,
    PLACE,
    PROGRAMS,
    WORKER,
    first_failure,
    probed,
    problems,
    rounds,
)
from tests.suite.test_reports_json import VALIDATOR
from tests.support import require_program

UNREFUSED = "a frame of another length than the buffer's is not refused"
UNREPORTED = "the end of the stream is not reported as an error"
SWALLOWED = "the program exits with status 0 after bad input"
CRASHES = "the program crashes in place of an error"
AT_CLOSE = "bytes are written at close"
IN_PIECES = "a frame that arrives in pieces is not read correctly"


@pytest.fixture(autouse=True)
def _in_a_small_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_passes_and_the_report_says_what_was_not_judged(tmp_path):
    example = ROOT / "examples" / "data_parallel.py"
    finished = run_command(tmp_path, "probe", "--strict", "--", sys.executable, example)
    report = finished.report
    VALIDATOR.validate(report)
    assert (finished.status, report["verdict"], report["complete"]) == (0, "pass", False)
    assert "300 rounds of length 97" in finished.output
    assert "PASS (incomplete)" in finished.output
    judged = {case["rule"] for case in report["cases"]}
    assert judged >= {"sum.rank-order", "join.rank-in-range", "stream.split", "mismatch.no-result"}
    assert sorted([*judged, *report["unjudged"]]) == sorted(RULES)
    assert len(finished.outcomes) == len(report["cases"])


def test_a_program_on_the_original_passes_with_its_one_known_warning(tmp_path):
    (tmp_path / "tcp_transport.rs").write_bytes(published_source(print))
    shutil.copy(PROGRAMS / "rounds.rs", tmp_path)
    build = [require_program("rustc"), "--edition=2021", "rounds.rs"]
    subprocess.run(build, cwd=tmp_path, check=True)
    finished = run_command(tmp_path, "probe", "--", "./rounds", "{address}", *PLACE[1:])
    assert finished.status == 0, finished.output
    assert [problem["rule"] for problem in finished.problems] == ["join.duplicate-rank"]
    assert "sum.rank-order/coordinator/world-of-5" in finished.outcomes


@pytest.mark.parametrize(
    ("quirks", "lengths", "options"),
    [
        ("crumbs random 0:large", "0,2,30", {}),
        ("checks-sums lengths-by-size 0:counts-early", "3,3,4", {}),
        ("flag whim feeds-back stops-if-diverged", MANY, {}),
        ("0:whim w:takes-close 0:tiny", MANY, {}),
        ("w:whim 0:serves", MANY, {}),
        ("flag budget random lengths-by-sum", MANY, WORKER),
        ("worker-only half-closes", "20,0", WORKER),
        ("coordinator-only feeds-back", "20,20", COORDINATOR),
    ],
)
def test_a_right_program_gets_not_even_a_warning(quirks, lengths, options):
    run = probed(rounds(quirks, lengths), **options)
    assert (problems(run), run.exit_status, run.remarks) == ([], 0, [])
    assert {result.case.role for result in run.results} == (
        {options["role"]} if options else {"worker", "coordinator"}
    )
    assert ("sum.rank-order" in run.unjudged) == (options == WORKER)
    assert len({result.case.id for result in run.results}) == len(run.results)


def test_a_right_program_that_never_ends_passes_with_a_note(monkeypatch):
    monkeypatch.setattr(script, "MOST_ROUNDS", 20)
    monkeypatch.setattr(script, "FOLLOWED_TIMEOUTS", 0.01)
    run = probed(rounds("endless", "5"))
    assert (problems(run), run.exit_status) == ([], 0)
    assert ["its end was not judged" in remark for remark in run.remarks] == [True]


def test_the_end_of_a_run_counts_even_beyond_the_rounds_that_are_kept(monkeypatch):
    monkeypatch.setattr(script, "MOST_ROUNDS", 3)
    assert first_failure(rounds("0:segfaults-at-exit", MANY)).kind == "crash"


@pytest.mark.parametrize(
    ("quirks", "lengths"),
    [("lengths-by-port", "3,3"), ("lengths-by-sum random", "3,3,3"), ("0:spikes", "3,3,3")],
)
def test_a_right_program_that_never_repeats_itself_does_not_fail(quirks, lengths):
    run = Run("program")
    with suppress(NoVerdictError):
        probed(rounds(quirks, lengths), run=run)
    assert run.results
    assert [result for result in problems(run) if not result.is_uncertain] == []


@pytest.mark.parametrize(
    ("quirks", "options", "rule", "diagnosis"),
    [
        ("big-rank", {}, "join.rank-little-endian", "the rank is big-endian"),
        ("big-rank", COORDINATOR, "join.rank-little-endian", "the rank is big-endian"),
        ("answers", {}, "join.no-answer", "the coordinator answers a worker's rank"),
        ("w:writes-big-count", BRIEF, "frame.count-little-endian", "the count is big-endian"),
        ("0:writes-big-count", {}, "frame.count-little-endian", "the count is big-endian"),
        ("w:reads-big-count", {}, "frame.count-little-endian", "the count is big-endian"),
        ("0:reads-big-count", {}, "frame.count-little-endian", "the count is big-endian"),
        ("byte-count", BRIEF, "frame.count-little-endian", "the count is in bytes"),
        ("w:goodbye", {}, "frame.no-extra-bytes", AT_CLOSE),
        ("0:reads-big-values", {}, "frame.values-little-endian", "the values are big-endian"),
        ("0:writes-big-values", {}, "frame.values-little-endian", "the values are big-endian"),
        ("averages", COORDINATOR, "allreduce.star", "divided by the world size"),
        (
            "rank-order-only",
            COORDINATOR,
            "allreduce.star",
            "the program works only if the workers connect and send in rank order",
        ),
        ("connect-order", COORDINATOR, "sum.rank-order", "summed in the order of connecting"),
        ("own-last", COORDINATOR, "sum.rank-order", "the coordinator's values are not added first"),
        ("doubles", COORDINATOR, "sum.float32", "accumulated in float64"),
        ("flushes", COORDINATOR, "sum.subnormals", "subnormals are flushed to zero"),
        (
            "any-rank",
            COORDINATOR,
            "join.rank-in-range",
            "rank 0 does not end the join with an error",
        ),
        ("short-read", WORKER, "stream.split", IN_PIECES),
        ("short-read", COORDINATOR, "stream.split", IN_PIECES),
        (
            "reads-ahead",
            {"role": "worker", **BRIEF},
            "stream.coalesced",
            "bytes that are read beyond the end of the frame are lost",
        ),
        ("any-length", WORKER, "mismatch.is-an-error", UNREFUSED),
        ("any-length", COORDINATOR, "mismatch.is-an-error", UNREFUSED),
        ("later-any-length", WORKER, "mismatch.is-an-error", UNREFUSED),
        ("later-averages", COORDINATOR, "allreduce.star", "divided by the world size"),
        ("later-0:quits", {}, "allreduce.star", None),
        ("swallows", WORKER, "mismatch.is-an-error", SWALLOWED),
        ("takes-close", WORKER, "failure.end-of-stream", UNREPORTED),
        ("segfaults", WORKER, "mismatch.is-an-error", CRASHES),
        ("divides-on-bad-rank", COORDINATOR, "join.rank-in-range", CRASHES),
        ("acknowledges", {}, "join.no-answer", "the coordinator answers a worker's rank"),
        ("0:trailer", {}, "frame.no-extra-bytes", None),
        ("0:goodbye lingers", {}, "frame.no-extra-bytes", AT_CLOSE),
        ("w:empty-goodbye", {}, "frame.no-extra-bytes", AT_CLOSE),
        ("no-own", {}, "allreduce.star", "rank 0's values are left out"),
        ("averages checks-sums", {}, "allreduce.star", "divided by the world size"),
        ("0:short-read dawdles", COORDINATOR, "stream.split", IN_PIECES),
        ("pads", WORKER, "failure.end-of-stream", UNREPORTED),
        ("pads", COORDINATOR, "failure.end-of-stream", UNREPORTED),
        (
            "spins",
            {"role": "worker", **BRIEF},
            "failure.end-of-stream",
            "the end of the stream is missed",
        ),
    ],
)
def test_a_fault_fails_first_under_its_rule(quirks, options, rule, diagnosis):
    first = first_failure(rounds(quirks, "20,20"), **options)
    assert (first.case.rule.id, first.diagnosis) == (rule, diagnosis)


@pytest.mark.parametrize(
    ("quirks", "case", "said"),
    [
        ("0:segfaults-at-exit", "coordinator/plain", "rank 0 was killed by SIGSEGV"),
        ("w:segfaults-at-exit", "worker/plain", "rank 1 was killed by SIGSEGV"),
        ("0:bad-status flag 0:whim", "coordinator/plain", "exited with status 3"),
        ("w:bad-status", "worker/plain-in-a-world-of-2", "exited with status 3"),
        ("once-0:one-short", "coordinator/plain", "after round 9, but it has 3"),
        ("late-spoils", "coordinator/scale-in-round-10", "NaN from round 10 on"),
        ("once-averages", "coordinator/large-values-in-round-10", "divided by the world size"),
        ("late-averages feeds-back", "coordinator/large-values-in-round-18", "divided by"),
        ("once-stale-for-last", "coordinator/world-of-5-in-round-10", "get different results"),
        ("later-rank-3-quits", "coordinator/plain-in-a-world-of-5", "0 after round 1"),
        ("0:segfaults-in-a-crowd", "coordinator/plain-in-a-world-of-5", "killed by SIGSEGV"),
    ],
)
def test_a_fault_after_many_good_rounds_fails_under_its_rule(quirks, case, said):
    first = first_failure(rounds(quirks, MANY))
    assert f"{first.case.role}/{first.case.variant}" == case
    assert said in f"{first.message} {first.diagnosis}"


@pytest.mark.parametrize("quirks", ["swallows", "short-read", "any-rank", "any-length"])
def test_one_bug_has_one_cause(quirks):
    run = probed(rounds(quirks, "20,20"))
    assert (len(run.causes()), run.exit_status, run.remarks) == (1, 1, [])


def test_an_exit_status_that_comes_after_the_timeout_is_still_judged():
    command = rounds("swallows hangs-up slow-to-fail", "3")
    assert first_failure(command, role="worker", timeout=0.7).diagnosis == SWALLOWED


def test_a_failure_stands_although_the_other_role_has_no_verdict():
    run = probed(rounds("worker-only any-length"))
    assert (run.exit_status, run.causes()[0].title) == (1, UNREFUSED)
    assert "never spoke the protocol" in run.remarks[0]


@pytest.mark.parametrize(
    ("quirks", "options", "case"),
    [
        ("no-own from-zero", COORDINATOR, "allreduce.star/coordinator/own-values"),
        ("nan", COORDINATOR, "allreduce.star/coordinator/scale-in-round-1"),
        ("pairs-only", COORDINATOR, "sum.rank-order/coordinator/world-of-4"),
        ("writes-big-values", WORKER, "frame.values-little-endian/worker/plain"),
    ],
)
def test_what_may_be_innocent_is_a_warning_and_no_pass(quirks, options, case):
    run = Run("program")
    with pytest.raises(NoVerdictError):
        probed(rounds(quirks, "20"), run=run, **options)
    assert [(result.case.id, run.gates(result)) for result in problems(run)] == [(case, False)]
    assert "sum.float32" in run.unjudged


BROADCAST = """
import numpy, tcpreduce
tcpreduce.TcpTransport.from_env().broadcast(numpy.ones(3, "f4"))
"""


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        (["true"], {}, ["never spoke the protocol", "exited with status 0"]),
        (["sleep", "60"], BRIEF, ["never spoke the protocol", "did not connect"]),
        (["true"], COORDINATOR, ["never spoke the protocol", "--role worker"]),
        (["./absent"], {}, ["cannot start ./absent"]),
        (rounds("hello-first"), BRIEF, ["as if it waited for a frame", "decode"]),
        (rounds("hello-first"), COORDINATOR, ["a frame that no worker has asked for", "decode"]),
        (rounds("sends-only", "4,5"), {}, ["more than all-reduce rounds", "decode"]),
        ([sys.executable, "-c", BROADCAST], {}, ["as in `broadcast`", "decode"]),
        (rounds("worker-only"), {}, ["| not in this world", "give --role worker"]),
        (rounds("coordinator-only"), {}, ["give --role coordinator --length N"]),
        (rounds(), {"role": "coordinator", "length": 21}, ["| length mismatch", "--length"]),
        (rounds(), {"length": 21}, ["--length is 21, but the program's first round has 20"]),
        (rounds("", "20,7"), COORDINATOR, ["| length mismatch", "all its rounds"]),
        (rounds("", "0"), WORKER, ["rounds are empty"]),
        (rounds("bad-status"), {}, ["fails as a worker", "status 3"]),
        (rounds("aborts", "3"), WORKER, ["SIGABRT", "an error or a crash"]),
        (rounds("hangs-up never-exits", "3"), WORKER | BRIEF, ["hung up", "no exit status"]),
        (rounds("guards", "20"), COORDINATOR, ["no result for huge", "| diverged"]),
        (rounds("late-keeps-total", MANY), {}, ["in round 10", "left over"]),
        (rounds("checks-sums", "3"), WORKER, ["fails as a worker", "| a wrong sum"]),
    ],
)
def test_no_verdict_comes_with_the_reason_and_a_hint(command, options, words):
    with pytest.raises(NoVerdictError) as raised:
        probed(command, **options)
    assert [word for word in words if word not in str(raised.value)] == [], str(raised.value)
