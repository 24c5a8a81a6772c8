"""The soak's verdicts, on schedules that are written out here."""

from collections import Counter
from dataclasses import replace

import pytest

from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.results import Run
from conformance.tools.soak import session
from conformance.tools.soak.findings import examine
from conformance.tools.soak.history import Failure, History
from conformance.tools.soak.schedule import FATAL, FAULTS, Episode, Fault, Step, generate
from conformance.tools.soak.shrink import shrink
from tests.suite import soak_ports

UP, DOWN = (1, True), (1, False)
JOIN = Step("join", 1)
MISMATCH = Step("mismatch", 2, 4, route=(2, True), odd_length=5)
STOP = Fault("stop", DOWN, 0, seconds=0.01)


def allreduce(*faults, length=40):
    return Step("allreduce", 3, length, faults=faults)


def mutant(name):
    return all_mutants()[name].implementation


def play(port, *steps, timeout=30, tally=None):
    with World(port, "world", timeout) as world:
        episode = Episode((port.name,) * 3, steps)
        return examine(world, episode, {port.name: port}, Counter() if tally is None else tally)


def test_a_schedule_follows_from_its_seed_and_number():
    episodes = [generate(7, number, ["a", "b"]) for number in range(100)]
    assert episodes == [generate(7, number, ["a", "b"]) for number in range(100)]
    assert len({*episodes, generate(8, 0, ["a", "b"])}) == 101
    steps = [step for episode in episodes for step in episode.steps]
    assert {fault.kind for step in steps for fault in step.faults} == set(FAULTS)
    assert {step.verb for step in steps} == {"join", "allreduce", "send", "mismatch"}
    assert {it.members[:2] for it in episodes} >= {("a", "a"), ("a", "b"), ("b", "a"), ("b", "b")}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_strikes_and_only_a_fatal_one_fails_a_call(kind):
    tally, fault = Counter(), Fault(kind, UP, 6, seconds=0.001, size=3)
    assert play(REFERENCE, JOIN, allreduce(fault), tally=tally) is None
    assert (tally[kind], tally["sums"]) == (1, 0 if kind in FATAL else 3)
    assert (tally["errors"] > 0) == (kind in FATAL)


@pytest.mark.parametrize("name", [it.name for it in all_mutants().values() if it.rule is None])
def test_a_legal_port_passes(name):
    chop = Fault("chop", DOWN, 1, seconds=0.001, size=1)
    assert play(mutant(name), JOIN, allreduce(chop), MISMATCH) is None


@pytest.mark.parametrize("name", ["keeps-connections-open", "reads-in-turn"])
def test_workers_need_not_learn_of_a_failure_at_once(name):
    assert play(mutant(name), JOIN, allreduce(Fault("cut", (2, True), 5))) is None


def test_a_join_that_loses_a_worker_need_not_end():
    assert play(mutant("plain"), replace(JOIN, faults=(Fault("cut", UP, 2),)), allreduce()) is None


@pytest.mark.parametrize(
    ("name", "step", "rule"),
    [
        # Every rank makes the same mistake, so only the bytes show it.
        ("big-endian-values", Step("send", 4, 3, UP), "frame.any-length"),
        ("says-goodbye", allreduce(), "frame.no-extra-bytes"),
        ("worker-adds-result", allreduce(), "allreduce.real-processes"),
        ("zero-read-is-end", allreduce(length=0), "allreduce.real-processes"),
        ("adds-in-place", allreduce(Fault("cut", (2, True), 9)), "failure.buffer-unchanged"),
        (
            "end-is-an-empty-frame",
            allreduce(Fault("cut", DOWN, 0), length=0),
            "failure.end-of-stream",
        ),
        ("dies-of-sigpipe", allreduce(Fault("reset", DOWN, 0)), "failure.dead-peer"),
        ("checks-first-worker-only", MISMATCH, "mismatch.is-an-error"),
    ],
)
def test_a_faulty_port_breaks_its_rule(name, step, rule):
    assert play(mutant(name), JOIN, step).rule.id == rule


def test_a_call_that_never_ends_is_a_hang():
    port = mutant("waits-for-world-size")
    violation = play(port, JOIN, allreduce(), timeout=0.5).violation
    assert violation.kind == "hang"
    assert f"rank 1 ({port.name}) in `worker`" in violation.seen


def test_a_deadline_excuses_an_error_only_if_the_call_was_kept_waiting():
    stall = Fault("stall", UP, 9, seconds=60)
    port = soak_ports.implementation(soak_ports.HasADeadline)
    assert play(port, JOIN, allreduce(stall)).rule.id == "deadline.default"
    port = soak_ports.implementation(soak_ports.DeadlocksUntilItsDeadline)
    assert play(port, JOIN, allreduce()).rule.level == "must"


@pytest.mark.parametrize(
    ("port", "strict", "status", "level"),
    [
        (soak_ports.implementation(soak_ports.FailsAfterAStop), False, 0, "should"),
        (soak_ports.implementation(soak_ports.FailsAfterAStop), True, 1, "should"),
        # It fails without the stop too.
        (mutant("remembers-first-length"), False, 1, "must"),
    ],
)
def test_an_error_that_needs_a_stop_gates_only_if_strict(monkeypatch, port, strict, status, level):
    episode = Episode((port.name,) * 2, (JOIN, allreduce(STOP), allreduce(length=2)))
    monkeypatch.setattr(session, "generate", lambda *_: episode)
    run = Run(port.name, strict=strict)
    session.Soak(Settings([port], timeout=30), run, lambda text: None).play(0, 0, lambda: None)
    [problem] = [it for it in run.results if it.is_problem]
    assert (run.exit_status, problem.case.rule.level) == (status, level)


def test_an_error_is_explained_only_by_what_came_before_it_at_a_neighbour():
    def failure(rank, start, end):
        return Failure(rank, start, end, waited=0, is_mismatch=False, violation=None)

    worker, coordinator, other = failure(1, 0, 2), failure(0, 1, 4), failure(2, 0, 3)
    assert History([worker, other, coordinator], severed={1: 1}).unexplained() is None
    assert History([worker, other], severed={1: 1}).unexplained() == (other, None)
    assert History([worker], severed={1: 3}).unexplained() == (worker, None)
    later = failure(0, 5, 6)
    assert History([worker, later], severed={0: 5}).unexplained() == (worker, None)


def test_shrinking_keeps_only_what_the_failure_needs():
    port = mutant("dies-of-sigpipe")
    fatal = allreduce(Fault("stall", UP, 0, seconds=0.001), Fault("reset", (2, False), 0))
    found = play(port, JOIN, allreduce(STOP), Step("send", 4, 9, UP), fatal)

    def replay(episode):
        with World(port, "world", 30) as world:
            return examine(world, episode, {port.name: port}, Counter())

    shortest = (JOIN, allreduce(Fault("reset", DOWN, 0), length=1))
    assert shrink(found, replay, 200).episode == Episode((port.name,) * 2, shortest)
    assert shrink(found, replay, -1) is found
