"""Which processes `--reuse` keeps, and how it reports a failure in a reused process."""

from dataclasses import replace

import psutil
import pytest

from conformance.cases.registry import all_cases
from conformance.config.settings import Settings
from conformance.harness.scripted_world import ScriptedWorld
from conformance.implementations.builtin import REFERENCE
from conformance.runner.trial import ONLY_WHEN_REUSED, run_trial
from conformance.runner.worlds import world_for
from conformance.system.exits import await_exits
from conformance.system.spares import Spares
from tests.command import A_MUST, run_command

CASES = {case.id: case for case in all_cases()}
A_LEAK_CASE = "growth.over-calls/worker/memory"


class CaseSequence:
    """Runs bodies as cases that share spare processes, and records each case's process id."""

    def __init__(self):
        self.spares, self.pids = Spares(), []

    def run(self, then=lambda scripted: None, case_id=A_MUST, reuse=True, **settings):
        def body():
            scripted = ScriptedWorld.join(world)
            self.pids.append(scripted.rank.process.pid)
            then(scripted)

        wanted = Settings([replace(REFERENCE, reuse=reuse)], timeout=30, **settings)
        with world_for(CASES[case_id], wanted, self.spares, print) as world:
            return run_trial(CASES[case_id], world, body, wanted)


@pytest.fixture
def sequence():
    sequence = CaseSequence()
    yield sequence
    sequence.spares.close()
    await_exits()
    assert not any(map(psutil.pid_exists, sequence.pids))


def fail(scripted):
    scripted.rank.recv(9).expect_ok()


@pytest.mark.parametrize(("reuse", "processes"), [(True, 1), (False, 3)])
def test_a_process_serves_again_only_if_asked(sequence, reuse, processes):
    for _ in range(3):
        assert sequence.run(ScriptedWorld.check_usable, reuse=reuse).result.outcome == "pass"
    assert len(set(sequence.pids)) == processes


@pytest.mark.parametrize(
    "spend",
    [
        lambda scripted: scripted.rank.offer_deadline(60_000),
        lambda scripted: scripted.rank.recv(0),
        ScriptedWorld.shut_down,
        fail,
    ],
    ids=["deadline", "unfinished call", "shut down", "failed"],
)
def test_a_process_that_is_unfit_for_reuse_is_ended(sequence, spend):
    sequence.run(spend)
    await_exits()
    assert not psutil.pid_exists(sequence.pids[0])
    assert sequence.run().result.outcome == "pass"


@pytest.mark.parametrize("settings", [{"case_id": A_LEAK_CASE}, {"known_failures": [A_MUST]}])
def test_some_cases_get_a_fresh_process_and_leave_the_spare(sequence, settings):
    sequence.run()
    sequence.run(**settings)
    sequence.run()
    assert sequence.pids[0] == sequence.pids[2] != sequence.pids[1]


def test_only_cases_that_limit_memory_share_a_limited_process(sequence):
    def limit(scripted):
        if not scripted.rank.process.limit_memory_growth(2**30):
            pytest.skip("this system cannot limit another process's memory")

    for _ in range(2):
        sequence.run()
        sequence.run(limit, case_id="limit.huge-count/worker/recv-10000000")
    assert sequence.pids[0] == sequence.pids[2] != sequence.pids[1] == sequence.pids[3]


def test_a_failure_that_repeats_in_a_fresh_process_is_an_ordinary_one(sequence):
    sequence.run()
    trial = sequence.run(fail)
    assert (trial.result.outcome, trial.result.diagnosis) == ("fail", None)
    assert trial.violation
    assert sequence.pids[0] == sequence.pids[1] != sequence.pids[2]


def test_a_spare_that_dies_between_cases_is_reported(sequence):
    sequence.run()
    psutil.Process(sequence.pids[0]).kill()
    result = sequence.run().result
    assert (result.outcome, result.kind, result.diagnosis) == ("fail", "crash", ONLY_WHEN_REUSED)


WEARS_OUT = """
from tcpreduce import TcpTransport

class Port:
    joins = 0

    @classmethod
    def worker(cls, address, rank, world_size):
        cls.joins += 1
        if cls.joins == 3:
            raise OSError("worn out")
        return TcpTransport.worker(address, rank, world_size)
"""


def test_a_failure_only_in_a_reused_process_fails_the_run_and_says_so(tmp_path):
    (tmp_path / "port.py").write_text(WEARS_OUT)
    (tmp_path / "tcpreduce.toml").write_text('[implementations.p]\npython="port:Port"\nreuse=true')
    finished = run_command(tmp_path, "run", "p", "--case=frame.empty/worker/*")
    (failure,) = finished.problems
    assert (finished.status, finished.report["reused"]) == (1, True)
    assert (failure["diagnosis"], failure["trigger"]) == (ONLY_WHEN_REUSED, "after 2 cases")
    assert "worn out" in failure["seen"]
    assert failure["rerun"].endswith("run p --reuse -n0 '--case=frame.empty/worker/*'")
