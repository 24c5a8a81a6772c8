"""Tests the player's verdicts, and the shrinker, on short scenarios with real processes."""

from collections import Counter

import pytest

from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.violation import Check, Violation
from conformance.scenario.history import Failure, History
from conformance.scenario.parsing import parse
from conformance.scenario.player import play
from conformance.scenario.replay import Replayer
from tests.suite import odd_ports

REAL = "world 3, port is every rank\n"
SCRIPTED = "world 3, port is rank 0\n"
ROUND = "0..2 allreduce 40\n"
MISMATCH = "0..1 allreduce 4\n2 allreduce 5\n"
FAULTS = {
    **{kind: f"{kind} 0.001 s" for kind in ("delay", "stall", "partition")},
    "chop": "chop 3",
    "throttle": "throttle 3",
    "stop": "stop 0 for 0.001 s",
    "reset": "reset",
    "cut": "cut",
    "kill": "kill 0",
}


def mutant(name):
    return all_mutants()[name].implementation


def failure(port, text, timeout=30, **options):
    with World(port, "world", timeout) as world:
        return world.attempt(lambda: play(world, parse(text), then_finish=True, **options))


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_strikes_and_only_a_fatal_one_fails_a_call(kind):
    tally, is_fatal = Counter(), kind in ("reset", "cut", "kill")
    text = f"{REAL}1 to 0 at byte 6: {FAULTS[kind]}\n{ROUND}"
    assert failure(REFERENCE, text, tally=tally) is None
    assert (tally[kind], tally["sums"], tally["errors"] > 0) == (1, 0 if is_fatal else 3, is_fatal)


@pytest.mark.parametrize(
    "name", [port.name for port in all_mutants().values() if port.rule is None]
)
def test_a_legal_port_passes(name):
    text = f"{REAL}0 to 1 at byte 1: chop 1\n{ROUND}{MISMATCH}"
    assert failure(mutant(name), text) is None


@pytest.mark.parametrize("name", ["keeps-connections-open", "reads-in-turn"])
def test_workers_need_not_learn_of_a_failure_at_once(name):
    assert failure(mutant(name), f"{REAL}2 to 0 at byte 5: cut\n{ROUND}") is None


def test_a_join_that_loses_a_worker_need_not_end():
    assert failure(mutant("plain"), f"{REAL}1 to 0 at byte 2 of the rank: cut\n{ROUND}") is None


@pytest.mark.parametrize(
    ("name", "text", "rule"),
    [
        # Every rank makes the same mistake, so only the bytes on the wire show it.
        ("big-endian-values", f"{REAL}1 send 3 to 0\n0 recv from 1", "frame.any-length"),
        ("says-goodbye", REAL + ROUND, "frame.no-extra-bytes"),
        ("worker-adds-result", REAL + ROUND, "allreduce.real-processes"),
        ("zero-read-is-end", f"{REAL}0..2 allreduce 0", "allreduce.real-processes"),
        ("adds-in-place", f"{REAL}2 to 0 at byte 9: cut\n{ROUND}", "failure.buffer-unchanged"),
        (
            "end-is-an-empty-frame",
            f"{REAL}0 to 1 at byte 0: cut\n0..2 allreduce 0",
            "failure.end-of-stream",
        ),
        (
            "checks-first-worker-only",
            f"{SCRIPTED}0 allreduce 4\n1 writes frame 4\n2 writes frame 5",
            "mismatch.is-an-error",
        ),
        ("says-goodbye", f"{SCRIPTED}0 close", "frame.no-extra-bytes"),
        ("skips-empty-send", f"{SCRIPTED}0 send 0 to 1", "frame.empty"),
        ("peers-in-connect-order", f"{SCRIPTED}2 joins\n0 send 3 to 1", "frame.no-extra-bytes"),
        ("ignores-bad-ranks", f"{SCRIPTED}2 joins as rank 0", "join.rank-in-range"),
        (
            "bad-index-closes",
            f"{SCRIPTED}0 recv from index 2\n0 send 3 to 1",
            "peer.index-in-range",
        ),
        (
            "dies-of-sigpipe",
            f"{SCRIPTED}1 resets\nrepeat 3\n0 send 3 to 1\nend",
            "failure.dead-peer",
        ),
        (
            "short-read-of-count",
            f"{SCRIPTED}0 recv from 1\n1 writes frame 3 up to byte 2\n1 writes the rest",
            "stream.split",
        ),
    ],
)
def test_a_faulty_port_breaks_the_rule_that_the_model_names(name, text, rule):
    assert failure(mutant(name), text, timeout=1).rule.id == rule


def test_a_call_that_never_ends_is_a_hang():
    violation = failure(mutant("waits-for-world-size"), REAL + ROUND, timeout=0.5)
    assert violation.kind == "hang"
    assert "rank 1 in `worker`" in violation.seen


def test_an_error_that_comes_before_its_cause_is_a_violation():
    port = odd_ports.implementation(odd_ports.FailsEveryRecv)
    violation = failure(port, f"{SCRIPTED}0 recv from 1\n1 closes")
    assert (violation.check, violation.kind, violation.line) == (Check.WAITING, "error", 2)


@pytest.mark.parametrize(
    ("port", "steps", "rule"),
    [
        (
            odd_ports.HasADeadline,
            f"{REAL}1 to 0 at byte 9: stall 60 s\n{ROUND}",
            "deadline.default",
        ),
        (odd_ports.DeadlocksUntilItsDeadline, REAL + ROUND, "allreduce.real-processes"),
    ],
)
def test_a_deadline_excuses_an_error_only_if_the_call_was_kept_waiting(port, steps, rule):
    assert failure(odd_ports.implementation(port), steps).rule.id == rule


def test_a_should_rule_counts_only_if_it_is_asked_for_and_hides_no_must_rule():
    port = odd_ports.implementation(odd_ports.FailsAfterAStop)
    text = f"{SCRIPTED}wait\n0 is stopped and continued\n0 allreduce 3\n1..2 writes frame 3\n"
    assert failure(port, text).rule.id == "process.stop-and-continue"
    assert failure(port, text, shoulds=()) is None
    port = odd_ports.implementation(odd_ports.FailsAfterAStopAndEveryRecv)
    more = f"{SCRIPTED}1 writes frame 3\n0 recv from 1"
    assert failure(port, text + more).rule.level == "must"


def test_a_world_that_a_should_rule_ends_hides_no_later_world():
    rounds = [f"{SCRIPTED}0 {verb} 3\n1..2 writes frame 3\n" for verb in ("aggregate", "allreduce")]
    assert failure(mutant("averages"), rounds[0]).rule.level == "should"
    assert failure(mutant("averages"), "".join(rounds)).rule.level == "must"


def test_a_real_worker_that_has_left_excuses_a_send_as_a_scripted_one_does():
    text = f"{REAL}0 sleeps 0.05 s\n0 send 3 to 1\n1 recv from 0"
    port = odd_ports.implementation(odd_ports.SendsOnlyOnceAWorkerHasLeftAndFails)
    assert failure(port, text).rule.id == "peer.outlives-others"


def test_a_queued_frame_must_not_wait_for_another_peer():
    text = "world 3, port is rank 0, small buffers\n1 stops reading\n0 send 540001 to 1..2\nwait"
    port = odd_ports.implementation(odd_ports.HasOneWriterForAllPeers)
    assert failure(port, text, timeout=0.5).rule.id == "peer.independent"


def test_after_a_failure_a_send_that_succeeds_must_arrive():
    text = f"{SCRIPTED}1 closes\n0 recv from 1\n0 send 3 to 2"
    port = odd_ports.implementation(odd_ports.SendsIntoTheVoid)
    assert failure(port, text).check is Check.FRAME
    port = odd_ports.implementation(odd_ports.SendsIntoTheVoidAndSaysSoAtClose)
    assert failure(port, text) is None


def test_an_error_is_explained_only_by_what_came_before_it_at_a_neighbour():
    def error(rank, start, end):
        return Failure(rank, start, end, 0, Violation(Check.SUCCESS, "error", "", ""))

    worker, coordinator, other = error(1, 0, 2), error(0, 1, 4), error(2, 0, 3)
    assert History([worker, other, coordinator], severed={1: 1}).unexplained() is None
    assert History([worker, other], severed={1: 1}).unexplained() is other.violation
    assert History([worker], severed={1: 3}).unexplained() is worker.violation
    assert History([worker, error(0, 5, 6)], severed={0: 5}).unexplained() is worker.violation


def test_shrinking_keeps_only_what_the_failure_needs():
    text = """
        world 2, port is rank 1
        1 send 5 to 0
        world 6, port is rank 0, small buffers
        4 joins
        1..3 writes frame 300
        0 recv from 1..3
        5 stops reading
        0 allreduce 700
        1..4 writes frame 700
        5 writes frame 700 up to byte 1000
        5 resets
    """
    with World(mutant("adds-in-place"), "world", 30) as world:
        replayer = Replayer(world)
        first = replayer.replay(parse(text))
        shortest = replayer.shorten(parse(text), first, 200).scenario
        assert replayer.shorten(parse(text), first, -1) is None
    assert shortest == "world 3, port is rank 0\n0 allreduce 1\n1 writes frame 1\n2 resets\n"
