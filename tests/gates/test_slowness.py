"""Slowing a port down changes no verdict: a faulty port still fails, and a correct one passes."""

from dataclasses import replace

import pytest

from conformance.config.settings import Settings
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.results import Run
from conformance.runner.execution import Scheduling, execute
from conformance.runner.planning import make_plan

DELAY = "0.06"
# Each mutant's fault shows in its case only if the suite waits for the port to reach a certain
# point.
CASES = {
    "sums-in-arrival-order": "sum.rank-order/coordinator/arrival-21",
    "short-read-of-count": "stream.split/worker/recv-in-count",
    "short-read-of-rank": "stream.split/coordinator/rank-2",
    "drops-partial-float": "stream.split/coordinator/allreduce-in-values",
    "done-at-highest-rank": "join.waits-for-all/coordinator/3-descending",
    "ignores-refused-connect": "join.nobody-listening/worker/refused",
    "receives-from-anyone": "peer.independent/coordinator/queued-elsewhere",
    "abortive-close": "stream.queued-before-close/worker/own-close",
    "closes-over-unread-input": "stream.close-over-unread/worker/one-frame",
    "full-buffer-is-an-error": "stream.slow-reader/worker/send",
    "duplicates-in-a-bit-mask": "join.duplicate-rank/coordinator/65-of-70-last",
    "fails-when-interrupted": "process.stop-and-continue/worker/recv",
    "bad-index-drops-half-a-count": "stream.combined/coordinator/send-large",
    "send-overwrites-the-broadcast": "stream.combined/coordinator/allreduce-huge",
}


def outcomes(name, cases, delay=DELAY):
    port = replace(all_mutants()[name].implementation, command=[name, delay])
    settings = Settings([port], strict=True, case_globs=cases, trigger_seconds=0)
    run = Run(name)
    execute(make_plan(settings, None, print), Scheduling(workers="0"), run, lambda _: None)
    return {result.outcome for result in run.results}


@pytest.mark.parametrize(("name", "case"), CASES.items(), ids=CASES)
def test_slowing_a_faulty_port_does_not_save_it(name, case):
    assert outcomes(name, [case]) == {"fail"}


def test_a_correct_port_that_is_as_slow_passes_those_cases():
    assert outcomes("plain", list(CASES.values())) == {"pass"}


@pytest.mark.timeout(900)
def test_a_pool_that_fills_is_no_leak():
    assert outcomes("very-slow", ["growth.*"], delay="") == {"pass"}
