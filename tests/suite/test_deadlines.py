"""The deadline cases give the same verdict when the suite is late, or the port is slow."""

import inspect
import sys

import pytest

from conformance.cases.deadlines import (
    DISTANT_MILLISECONDS,
    nudging,
    replies_despite,
    with_deadline,
)
from conformance.cases.registry import all_cases, body_of
from conformance.config.file import from_command
from conformance.config.settings import Settings
from conformance.harness.rank import AdapterCall
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.implementations.mutants.registry import all_mutants
from conformance.runner.trial import run_trial, try_case

CASES = {case.id: case for case in all_cases()}
RESTARTS = "the deadline starts again whenever bytes arrive"
[PER_READ] = [
    mutant.implementation for mutant in all_mutants().values() if mutant.cause == RESTARTS
]
BLOCKED_ROUND = "deadline.call/coordinator/drip-reader-allreduce"
# This is the plain port, with an extra statement at the start of one method.
DELAYED = """
import time
from conformance.implementations.mutants import adapter
from conformance.implementations.mutants.plain import Plain, PortError

def delayed(self, *arguments, method=Plain.{method}):
    {statement}
    return method(self, *arguments)

Plain.{method} = delayed
adapter.main(["plain"])
"""


def be_late(world, is_chosen, times):
    """Make the first `times` chosen pauses last until the call replies, as on a busy host.

    Return a list that collects the intended length of each such pause.
    """
    pause, late = world.loop.pause, []

    def pause_too_long(seconds, until=lambda: False):
        call = getattr(until, "__self__", None)
        if isinstance(call, AdapterCall) and is_chosen(seconds, call) and len(late) < times:
            late.append(seconds)
            return pause(60, until)
        return pause(seconds, until)

    world.loop.pause = pause_too_long
    return late


def outcome(port, variant, late_calls):
    def is_a_gap(seconds, call):
        return call.verb == "recv" and 0 < seconds < 1

    with World(port, "worker", timeout=1) as world:
        late = be_late(world, is_a_gap, late_calls)
        result = try_case(CASES[f"deadline.call/worker/{variant}"], world, Settings()).result
    assert late
    return result.outcome


@pytest.mark.parametrize("variant", ["drip-recv", "drip-long-recv"])
def test_a_late_nudge_changes_no_verdict(variant):
    assert outcome(PER_READ, variant, late_calls=1) == "fail"
    assert outcome(REFERENCE, variant, late_calls=1) == "pass"


def test_a_host_that_never_keeps_time_gives_no_verdict(monkeypatch):
    monkeypatch.setattr("conformance.cases.deadlines._LONGEST_NUDGED_MILLISECONDS", 720)
    assert outcome(PER_READ, "drip-recv", late_calls=9) == "error"


def test_a_late_nudge_triples_the_deadline_in_use():
    given = []

    @nudging(80)
    def needs_a_longer_one(world, milliseconds):
        given.append(milliseconds)
        if len(given) == 1:
            scripted = ScriptedWorld.join(world, rank=with_deadline(world, 720))
            call = scripted.rank.recv(0)
            assert replies_despite(call, [call.wait], gap=0)

    with World(REFERENCE, "worker", timeout=5) as world:
        needs_a_longer_one(world)
    assert given == [80, 3 * 720]


def test_nudges_end_with_the_connection_and_the_reply_is_awaited():
    with World(REFERENCE, "worker", timeout=5) as world:
        scripted = ScriptedWorld.join(world, rank=with_deadline(world, DISTANT_MILLISECONDS))
        peer, call = scripted.peers[0], scripted.rank.recv(0)
        nudges = [peer.close, pytest.fail]
        assert replies_despite(call, nudges, gap=0, has_hung_up=lambda: peer.ended)
        assert call.has_replied()


@pytest.mark.parametrize("late_pause", [5 / 6, 3.5 / 6], ids=["before the step", "after it"])
@pytest.mark.parametrize(("port", "expected"), [(PER_READ, "fail"), (REFERENCE, "pass")])
def test_lateness_around_a_single_step_changes_no_verdict(port, expected, late_pause):
    def is_that_pause(seconds, call):
        return seconds == pytest.approx(late_pause * call.rank.deadline)

    case = CASES["deadline.call/worker/late-count-recv"]
    # Run the same test with a deadline of 0.3 s, since its own deadline takes long to expire.
    quick = nudging(300)(inspect.unwrap(body_of(case).func))
    with World(port, "worker", timeout=5) as world:
        late = be_late(world, is_that_pause, times=1)
        trial = run_trial(case, world, lambda: quick(world, verb="recv"), Settings())
    assert late
    assert trial.result.outcome == expected


def result_of_delayed(case_id, method, statement, timeout):
    port = from_command([sys.executable, "-c", DELAYED.format(method=method, statement=statement)])
    with World(port, "coordinator", timeout) as world:
        return try_case(CASES[case_id], world, Settings()).result


@pytest.mark.parametrize(
    ("case_id", "method", "seconds"),
    [
        (BLOCKED_ROUND, "add", 0.73),
        ("deadline.call/coordinator/silent-recv", "gather", 0.25),
        ("message.names-the-rank/coordinator/stalled-worker", "collect", 0.1),
    ],
)
def test_a_port_that_is_slower_than_a_cases_deadline_gets_a_longer_one(case_id, method, seconds):
    computes = f"end = time.monotonic() + {seconds}\n    while time.monotonic() < end: pass"
    result = result_of_delayed(case_id, method, computes, timeout=max(seconds, 0.7))
    assert result.outcome == "pass", result.message


@pytest.mark.parametrize(
    ("statement", "timeout", "kind"),
    [("raise PortError('at once')", 2, "error"), ("time.sleep(self.time_left())", 0.3, "hang")],
    ids=["an early error", "waiting for nothing"],
)
def test_a_longer_deadline_does_not_save_a_port_that_never_finishes_the_set_up(
    statement, timeout, kind
):
    result = result_of_delayed(BLOCKED_ROUND, "add", statement, timeout)
    assert (result.outcome, result.kind) == ("fail", kind)
