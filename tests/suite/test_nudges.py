"""A timeout for each read must not pass for a deadline because the suite itself was late."""

import inspect

import pytest

from conformance.cases.deadlines import nudging
from conformance.cases.registry import all_cases, body_of
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.events import Request
from conformance.runner.settings import Settings
from conformance.runner.trial import run_trial, try_case

CASES = {case.id: case for case in all_cases()}
RESTARTS = "the deadline starts again whenever bytes arrive"
[PER_READ] = [it.implementation for it in all_mutants().values() if it.cause == RESTARTS]


def outcome(port, variant, late_calls):
    """In that many calls, the suite does not nudge again until the port has given up."""
    with World(port, "worker", timeout=1) as world:
        pause, late = world.loop.pause, []

        def pause_too_long(seconds, until=lambda: False):
            call = getattr(until, "__self__", None)
            is_a_gap = isinstance(getattr(call, "request", None), Request) and 0 < seconds < 1
            if is_a_gap and call.verb == "recv" and len(late) < late_calls:
                late.append(call)
                return pause(60, until)
            return pause(seconds, until)

        world.loop.pause = pause_too_long
        result = try_case(CASES[f"deadline.call/worker/{variant}"], world, Settings()).result
    assert late
    return result.outcome


@pytest.mark.parametrize("variant", ["drip-recv", "drip-long-recv"])
def test_a_late_nudge_changes_no_verdict(variant):
    assert outcome(PER_READ, variant, late_calls=1) == "fail"
    assert outcome(REFERENCE, variant, late_calls=1) == "pass"


def test_a_host_that_never_keeps_time_gives_no_verdict(monkeypatch):
    monkeypatch.setattr("conformance.cases.deadlines._LONGEST_NUDGED_MILLISECONDS", 300)
    assert outcome(PER_READ, "drip-recv", late_calls=9) == "error"


@pytest.mark.parametrize(("port", "expected"), [(PER_READ, "fail"), (REFERENCE, "pass")])
def test_a_single_late_step_changes_no_verdict(port, expected):
    case = CASES["deadline.call/worker/late-count-recv"]
    # The same test with a deadline of 0.3 s, since its own takes long to pass.
    quick = nudging(300)(inspect.unwrap(body_of(case).func))
    with World(port, "worker", timeout=5) as world:
        pause, late = world.loop.pause, []

        def pause_too_long(seconds, until=lambda: False):
            if seconds == pytest.approx(0.25) and not late:
                late.append(seconds)
                return pause(60, until)
            return pause(seconds, until)

        world.loop.pause = pause_too_long
        trial = run_trial(case, world, lambda: quick(world, verb="recv"), Settings())
    assert late
    assert trial.result.outcome == expected
