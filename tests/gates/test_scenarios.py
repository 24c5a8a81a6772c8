"""Tests that saved scenarios fail their mutants, and that generated ones find subtle bugs."""

from random import Random

import pytest

from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.results import Run
from conformance.runner import keeping
from conformance.runner.execution import Scheduling, execute
from conformance.runner.planning import make_plan
from conformance.scenario.long_lives import LONG_LIVES
from conformance.scenario.replay import Replayer
from conformance.scenario.scripted_generator import departure, held_backlog, scripted_scenario
from tests.command import run_command
from tests.suite import odd_ports

pytestmark = pytest.mark.timeout(900)

# There is one mutant, with a case that it fails, for each kind of failure that can be saved.
SAVED = {
    "short-count": "frame.count-little-endian/worker/send-66051",
    "sums-in-reverse": "sum.rank-order/coordinator/arrival-12",
    "skips-blocks-of-zeros": "sum.signed-zero/coordinator/*",
    "checks-first-worker-only": "mismatch.is-an-error/coordinator/rank-2-longer",
    "short-read-of-rank": "stream.split/coordinator/rank-1",
    "end-is-an-empty-frame": "failure.end-of-stream/worker/empty-recv-0",
    "drops-the-frame-that-does-not-fit": "history.backlog/worker/short-frames",
    "one-second-timeout": "stream.split/world/long-pauses",
    "send-overwrites-the-broadcast": "stream.combined/coordinator/allreduce-huge",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_is_short_fails_its_mutant_and_passes_the_reference(
    monkeypatch, tmp_path, name
):
    monkeypatch.setattr(keeping, "SEARCH_SECONDS", 120)
    run_command(tmp_path, "run", f"mutant:{name}", "-x", "--case", SAVED[name], "--save-failures=s")
    [path] = (tmp_path / "s").iterdir()
    assert path.read_text().count("\n") < 15
    assert run_command(tmp_path, "run", f"mutant:{name}", "--scenario=s").status == 1
    assert run_command(tmp_path, "run", "reference", "--strict", "--scenario=s").status == 0


@pytest.mark.parametrize(
    "port",
    [
        odd_ports.HoldsAPermitInsideAFrame,
        odd_ports.LeavesATornFrameToTheNextRecv,
        odd_ports.ClosesBeforeALongQueueIsEmpty,
        odd_ports.LeaksASlotInEachRefusedSend,
        odd_ports.SkipsALongFrameOfZeroBytes,
        odd_ports.FinishesATornFrameFromTheLastOne,
    ],
)
def test_the_generated_cases_find_a_bug_that_lies_between_the_other_cases(port):
    settings = Settings(
        [odd_ports.implementation(port)],
        case_globs=[
            "stream.combined/*/generated*",
            "allreduce.any-sequence/*/generated",
            "*/*/burst-then-*",
        ],
        timeout=2,
        trigger_seconds=0,
    )
    run = Run(port.__name__)
    execute(make_plan(settings, None, print), Scheduling(stop_at_first=True), run, lambda _: None)
    assert [result.outcome for result in run.results if result.is_problem] == ["fail"]


@pytest.mark.parametrize(
    ("port", "scenario", "rule"),
    [
        (
            odd_ports.ReportsAFailedSendAfterTheNextSum,
            departure(Random(0), "coordinator", "resets", "send"),
            "failure.buffer-unchanged",
        ),
        (
            odd_ports.DropsALongBacklogASecondAfterItsClose,
            held_backlog(Random(0), "worker", 1_030, 1.1),
            "history.backlog",
        ),
    ],
    ids=["departure", "held backlog"],
)
def test_a_peer_that_leaves_its_frames_behind_finds_a_fault(port, scenario, rule):
    with World(odd_ports.implementation(port), "world", 30) as world:
        assert Replayer(world).replay(scenario).rule.id == rule


def test_a_long_life_exhausts_a_budget_that_mixed_calls_would_refill():
    port = odd_ports.implementation(odd_ports.RefundsCreditOnlyInRounds)
    with World(port, "world", 30) as world:
        violation = Replayer(world).replay(LONG_LIVES[0].scenario())
    assert (violation.rule.id, violation.kind) == ("history.long-life", "error")


@pytest.mark.parametrize(
    "name", [port.name for port in all_mutants().values() if port.rule is None]
)
def test_a_legal_port_passes_generated_scenarios(name):
    roles = ("coordinator", "coordinator", "worker")
    steps = []
    for number in range(45):
        steps += scripted_scenario(Random(number), roles[number % 3], 60)
    with World(all_mutants()[name].implementation, "world", 30) as world:
        assert Replayer(world, shoulds=()).replay(tuple(steps)) is None
