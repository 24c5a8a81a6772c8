"""Tests what a user is told about a failure: its rule, its cause and its trigger."""

import io
import sys
from dataclasses import replace

import pytest

from conformance.cases.registry import all_cases
from conformance.cases.samples import STRAYS
from conformance.config.settings import Settings
from conformance.diagnosis.diagnose import diagnose
from conformance.diagnosis.evidence import Evidence
from conformance.diagnosis.experiments import Experiments, OutOfTimeError
from conformance.diagnosis.sketch import PlainCall, Sketch
from conformance.diagnosis.trigger import find_trigger
from conformance.harness.world import World
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.implementation import Implementation
from conformance.model.results import CaseResult, Run
from conformance.reports.formats import RENDERERS
from conformance.reports.terminal import Terminal
from conformance.runner import judge
from conformance.runner.execution import Scheduling, execute, in_order_of_blame
from conformance.runner.planning import make_plan
from conformance.runner.trial import Trial
from conformance.spec.rules import RULES
from tests.command import run_command

PORT = """
import numpy as np
from conformance.implementations.mutants import adapter
from conformance.implementations.mutants.plain import Plain, PortError
from conformance.implementations.mutants.registry import legal

@legal
class Mine(Plain):
{body}

main = adapter.main
if __name__ == "__main__":
    main(["mine"])
"""
NO_LENGTH_CHECK = """
    def read_share(self, connection, length):
        return np.resize(self.read_frame(connection), length)
"""
SIZE_LIMIT = """
    def send(self, index, values):
        if len(values) > 750_000:
            raise PortError("over my limit")
        super().send(index, values)
"""
DIES_ON_A_FULL_BUFFER = """
    def write(self, connection, data):
        connection.setblocking(False)
        try:
            connection.sendall(data)
        except BlockingIOError:
            raise SystemExit(1)
        connection.setblocking(True)
"""
FAILS_ONCE_ON_A_SPLIT_COUNT = """
    def read_count(self, connection):
        import pathlib, time
        start, marker = self.read_some(connection, 4), pathlib.Path(__file__ + ".failed")
        if len(start) < 4 and not marker.exists():
            marker.touch()
            time.sleep(0.2)
            raise PortError("short count")
        return int.from_bytes(start + self.read(connection, 4 - len(start)), "little")
"""
FULL_BUFFER_CAUSE = "a frame that meets a full send buffer is not written correctly"


def port(folder, body):
    (folder / "port.py").write_text(PORT.format(body=body))
    return ["--", sys.executable, "port.py"]


@pytest.fixture
def forked_port(tmp_path, monkeypatch):
    """Return a function that writes a port whose adapter is forked, which is faster than a command.

    Fork servers are kept by module name, so each test's module has a name of its own.
    """

    def write(body):
        (tmp_path / f"{tmp_path.name}.py").write_text(PORT.format(body=body))
        monkeypatch.syspath_prepend(tmp_path)
        return Implementation("mine", ["mine"], module=tmp_path.name)

    return write


def implementation(mutant):
    return all_mutants()[mutant].implementation


def test_a_failure_in_a_set_up_step_does_not_blame_its_own_rule(tmp_path):
    case = "frame.no-extra-bytes/worker/after-mismatch"
    finished = run_command(tmp_path, "run", "--case", case, *port(tmp_path, NO_LENGTH_CHECK))
    [failure] = finished.problems
    assert (failure["id"], failure["rule"], failure["outcome"]) == (
        case,
        "frame.no-extra-bytes",
        "fail",
    )
    assert failure["message"].startswith("a set-up step failed on mismatch.is-an-error: expected")
    assert RULES["frame.no-extra-bytes"].text not in finished.output
    assert RULES["mismatch.is-an-error"].text in finished.output


def test_a_set_up_step_says_so_without_a_cause_too(tmp_path):
    body = "    def announce(self):\n        raise PortError('no')"
    finished = run_command(tmp_path, "run", "--case=frame.empty/worker/send", *port(tmp_path, body))
    assert finished.problems[0]["message"].startswith("a set-up step failed: expected `worker`")


@pytest.mark.parametrize("flags", [["-x"], ["-n0"], ["-n2"]], ids=" ".join)
def test_the_first_failure_is_of_the_rule_that_is_broken(tmp_path, flags):
    # The allreduce.star case runs first and fails on the rounding, which is sum.float32's fault.
    cases = [
        "allreduce.star/coordinator/size-3",
        "join.starts-afresh/*/after-working",
        "sum.float32/*/size-*",
    ]
    selection = [f"--case={case}" for case in cases]
    finished = run_command(tmp_path, "run", "mutant:accumulates-in-double", *selection, *flags)
    assert finished.problems[0]["id"] == "sum.float32/coordinator/size-3"
    assert len(finished.problems) == (1 if flags == ["-x"] else 4)
    assert "  case       sum.float32/" in finished.output


def test_a_set_up_failure_stands_if_its_rule_is_not_selected(tmp_path):
    case = "allreduce.star/coordinator/size-3"
    finished = run_command(tmp_path, "run", "mutant:accumulates-in-double", "-x", "--case", case)
    assert (finished.status, finished.outcomes) == (1, {case: "fail"})


def test_a_rule_whose_cases_all_pass_is_not_blamed():
    passing, failing = all_cases()[0], all_cases()[-1]
    blaming = CaseResult(failing, "fail", kind="wrong", other_rule=passing.rule)
    results = in_order_of_blame([blaming, CaseResult(passing, "pass")], all_cases())
    assert [(result.case, result.is_of_own_rule) for result in results] == [
        (passing, True),
        (failing, True),
    ]


def test_failures_with_one_trigger_are_one_cause_unless_they_are_diagnosed_apart():
    cases = list({case.rule: case for case in all_cases() if case.rule.level == "must"}.values())
    facts = [(None, "at 9"), (None, "at 9"), ("a cause", "at 9"), (None, "at 7"), (None, None)] * 2
    results = [
        CaseResult(case, "fail", kind="crash", diagnosis=diagnosis, trigger=trigger)
        for case, (diagnosis, trigger) in zip(cases, facts, strict=False)
    ]
    assert [len(cause.results) for cause in Run("mine", results=results).causes()] == [
        4,
        2,
        2,
        1,
        1,
    ]


def test_a_size_limit_gets_no_guess_but_its_message_and_its_size_in_every_report(forked_port):
    mine = forked_port(SIZE_LIMIT)
    settings = Settings([mine], case_globs=["stream.slow-reader/worker/send"], trigger_seconds=200)
    run, screen = Run("mine"), io.StringIO()
    execute(make_plan(settings, None, print), Scheduling(), run, lambda result: None)
    [failure] = run.results
    trigger = "passes with 750,000 elements and fails with 750,001"
    assert (failure.diagnosis, failure.trigger) == (None, trigger)
    Terminal(screen).report(run, verbose=False, stopped_early=False)
    for report in (screen.getvalue(), *(render(run) for render in RENDERERS.values())):
        assert trigger in report
        assert "over my limit" in report


@pytest.mark.parametrize(
    ("mutant", "rule"),
    [
        ("averages", "sum.*/coordinator/*"),
        ("accumulates-in-double", "sum.*/coordinator/*"),
        ("big-endian-values", "mismatch.*/*-3"),
    ],
)
def test_one_fault_gets_one_diagnosis_whatever_the_case(mutant, rule):
    cases, run = [rule, "frame.values*"], Run(mutant)
    settings = Settings(
        [implementation(mutant)], case_globs=cases, shrink_seconds=0, trigger_seconds=0
    )
    execute(make_plan(settings, None, print), Scheduling(), run, lambda result: None)
    diagnoses = [result.diagnosis for result in run.results if result.outcome != "pass"]
    assert set(diagnoses) - {None} == {all_mutants()[mutant].cause}
    assert diagnoses.count(None) < len(diagnoses) / 3


def test_a_case_is_not_blamed_for_a_bug_that_its_steps_meet_on_the_way(forked_port):
    experiments = Experiments(forked_port(DIES_ON_A_FULL_BUFFER), 30)
    violation = experiments.play(Sketch("worker", (PlainCall("send", 540_001),), stalls=True))
    # This rule's case also sends a long frame. Its control passes, since that has large buffers, so
    # the descriptors could be blamed by mistake.
    evidence = Evidence(violation, experiments, "process.many-descriptors")
    assert diagnose(evidence).text == FULL_BUFFER_CAUSE


def test_a_slow_error_on_a_split_frame_is_not_blamed_on_a_timeout(forked_port):
    experiments = Experiments(forked_port(FAILS_ONCE_ON_A_SPLIT_COUNT), 30)
    violation = experiments.play(Sketch("worker", (PlainCall("recv", 3),), cuts=(2,)), repeat=1)
    assert violation.kind == "error"
    evidence = Evidence(violation, experiments, "stream.split")
    assert diagnose(evidence) is None
    assert find_trigger(evidence, None, 60) is None


def test_a_real_timeout_inside_a_frame_is_blamed_on_the_pause(forked_port):
    experiments = Experiments(forked_port("    def time_left(self):\n        return 0.3"), 30)
    steps = "1 recv from 0\n0 writes frame 3 up to byte 6\nwait 1.2 s\n0 writes the rest"
    evidence = Evidence(experiments.play_text("worker", steps), experiments, "stream.split")
    assert evidence.pause_is_to_blame


def test_a_stale_round_shows_in_a_port_that_reads_in_arrival_order(tmp_path):
    case = "--case=mismatch.no-stale-round/coordinator/other-workers-frame"
    adapter = port(tmp_path, "    def after_failure(self):\n        pass")
    [failure] = run_command(tmp_path, "run", "--strict", case, *adapter).problems
    assert "returned [2105.0]" in failure["seen"]
    assert failure["diagnosis"] == "bytes of a failed round are used in the next one"


def test_a_search_that_runs_out_of_time_gives_the_nearest_pair_so_far():
    class TimingOutMidSearch(Experiments):
        def play(self, sketch, repeat=0):
            if sketch.steps and 100 < sketch.steps[0].length < 99_999:
                raise OutOfTimeError
            return super().play(sketch, repeat)

    experiments = TimingOutMidSearch(implementation("short-count"), timeout=30)
    violation = experiments.play(Sketch("worker", (PlainCall("send", 100_000),)))
    trigger = find_trigger(Evidence(violation, experiments), None, seconds=1000)
    assert trigger.text == "passes with 3 elements and fails with 99,999"


def test_no_experiment_starts_after_the_deadline():
    experiments = Experiments(implementation("short-count"), timeout=30)
    violation = experiments.play(Sketch("worker", (PlainCall("send", 100_000),)))
    assert find_trigger(Evidence(violation, experiments), None, seconds=-1) is None


def test_a_fault_in_the_diagnosis_changes_no_outcome(monkeypatch):
    members = [implementation("averages")]
    violation = Experiments(members[0], 30).play(Sketch.plain("coordinator", "allreduce"))
    failure = CaseResult(all_cases()[0], "fail")
    monkeypatch.setattr(judge, "diagnose", lambda evidence: 1 / 0)
    result = judge.Judge(Settings(members)).conclude(Trial(failure, violation))
    assert replace(result, log="") == failure
    assert "ZeroDivisionError" in result.log


def test_a_generated_failure_shrinks_and_repeats():
    settings = Settings(
        [all_mutants()["receives-positive-zero"].implementation],
        case_globs=["frame.bits*/worker/generated"],
        thorough=True,
        # A busy machine must not cut the shrinking short.
        shrink_seconds=200,
    )
    runs = [Run("first"), Run("second")]
    for run in runs:
        execute(make_plan(settings, None, print), Scheduling(), run, lambda result: None)
    assert [run.results[0].example for run in runs] == ["recv [80000000]"] * 2


def test_a_generated_hang_ends_in_a_failure_with_an_example(tmp_path):
    case = "--case=stream.split/worker/generated"
    flags = [case, "--thorough", "--timeout=1"]
    failure = run_command(tmp_path, "run", "mutant:drops-partial-float", *flags).problems[0]
    assert failure["kind"] == "hang"
    assert " elements, cut at " in failure["example"]
    assert ("shrunk from a hang" in failure["example"]) == ("a shortened wait" in failure["seen"])


def test_a_pause_before_a_stray_speaks_is_not_taken_for_a_timeout():
    port = all_mutants()["short-tls-hello-is-a-rank"].implementation

    def stray_after_a_pause():
        joining = world.start_coordinator(2)
        stray = world.connect("scripted stray")
        world.loop.pause(0.1)
        stray.write(STRAYS["short-tls"][0], "no rank")
        joining.expect_ok()

    with World(port, "coordinator", 30) as world:
        violation = world.attempt(stray_after_a_pause)
    evidence = Evidence(violation, Experiments(port, 30), "join.strays-ignored")
    assert diagnose(evidence).text == "a stray connection ends the join"


def test_a_kept_array_is_named_if_the_writer_has_overtaken_the_adapter(tmp_path):
    body = (
        "    def send(self, index, values):\n"
        "        if len(values) >= 2**20:\n"
        "            values[5_000:9_000] = -1\n"
        "        super().send(index, values)"
    )
    case = "--case=stream.slow-reader/coordinator/send"
    finished = run_command(tmp_path, "run", case, *port(tmp_path, body))
    assert "FAIL  send returns while it still needs its array" in finished.output
