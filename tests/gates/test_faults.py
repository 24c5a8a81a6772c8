"""Runs the checks of the `mutants` command on fewer cases. `tox -e mutants` runs these tests."""

from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from conformance.config.settings import Settings
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.results import Run
from conformance.runner.execution import Scheduling, execute
from conformance.runner.planning import make_plan
from conformance.spec.rules import RULES
from conformance.tools.scoring import score
from tests.suite import odd_ports

pytestmark = pytest.mark.timeout(900)

FAULTS = [mutant.name for mutant in all_mutants().values() if mutant.rule]
# These faults meet the whole suite. The first breaks a `should` rule, so it must pass every `must`
# case on the way.
WHOLE_RUN = [
    "duplicates-in-a-bit-mask",
    "end-is-an-empty-frame",
    "worker-trusts-length",
    "ignores-bad-ranks",
    "adds-own-values-last",
    "peers-in-connect-order",
    "waits-for-a-spare-worker",
]

# Each fault also fails these cases, which are about something else but must get its cause.
SPOILT = {
    "partial-write": [
        *("stream.queued-before-close/worker/held-close", "time.idle/coordinator/after-troubles"),
        *("process.many-descriptors/worker/1100", "stream.combined/worker/send-huge"),
    ],
    "short-count": ["allreduce.loopback-pair/world/beyond-buffers"],
    "full-buffer-is-an-error": [
        *("deadline.default/worker/send", "process.stop-and-continue/worker/send-with-deadline"),
    ],
    "reads-ahead-of-frame": ["mismatch.is-an-error/worker/read-ahead-shorter"],
    "peers-in-connect-order": [
        *("sum.rank-order/coordinator/connect-21", "allreduce.real-processes/world/connect-132"),
        "message.names-the-rank/coordinator/rank-37-mismatch-short",
    ],
    "bad-index-closes": [
        *("stream.combined/coordinator/send-tiny", "history.long-life/worker/many-bad-calls"),
    ],
    "end-is-an-empty-frame": ["stream.combined/worker/send-empty"],
    "drops-writes-when-full": ["stream.slow-reader/worker/filled-by-301"],
    "abortive-close": ["stream.close-over-unread/worker/one-frame"],
    "one-second-timeout": ["deadline.default/worker/allreduce"],
    "skips-empty-send": ["peer.index-in-range/coordinator/send-first-beyond"],
}

MUSTS = [
    rule_id
    for rule_id in RULES
    if RULES[rule_id].level == "must" and rule_id != "history.long-life"
]
LEGAL = [mutant.name for mutant in all_mutants().values() if mutant.rule is None]
WRITING = [
    *("frame.*", "allreduce.star", "mismatch.no-result", "failure.dead-peer", "peer.independent"),
    *("stream.slow-reader", "stream.write-before-read", "stream.queued-before-close"),
    *("stream.combined", "range.frame-size", "history.backlog"),
]
ROUNDS = [
    *("allreduce.star", "allreduce.empty", "allreduce.world-of-one", "allreduce.real-processes"),
    *("sum.rank-order", "mismatch.*", "failure.*", "range.world-size", "time.long-wait"),
    *("stream.split", "stream.slow-reader", "stream.write-before-read", "stream.combined"),
]
JOINING = ["join.*", "peer.index-follows-rank", "range.world-size"]
WAITING = ["time.*", "stream.split", "stream.slow-reader", "stream.queued-before-close"]
# Each legal port meets only the rules that its unusual behaviour could affect. A port that is not
# listed meets all of MUSTS.
TOUCHED = {
    "queues-writes": [*WRITING, *WAITING, "mismatch.*", "failure.*"],
    "writes-in-crumbs": [*WRITING, "join.rank-little-endian", "join.no-answer"],
    "works-backwards": ROUNDS,
    "thread-for-each-worker": ROUNDS,
    "sends-count-early": [*ROUNDS, "frame.no-extra-bytes"],
    "drains-and-stays-usable": [*ROUNDS, "frame.no-extra-bytes", "join.*"],
    "mismatch-at-the-count": ["mismatch.*", "failure.*", "frame.no-extra-bytes"],
    "retries-forever": ["join.*", "allreduce.real-processes"],
    "accepts-all-then-reads": [*JOINING, "stream.split", "stream.coalesced", "time.long-wait"],
    "drops-overdue-ranks": [*JOINING, "stream.split", "time.long-wait"],
    "canonical-nan-in-sums": ["sum.*", "frame.bits-preserved", "allreduce.any-sequence"],
    "narrow-but-in-range": [
        *(*JOINING, "info.*", "range.*", "allreduce.world-of-one", "allreduce.real-processes"),
        *("frame.count-little-endian", "mismatch.is-an-error", "failure.huge-count"),
    ],
    "closes-gracefully": [
        *("frame.no-extra-bytes", "join.starts-afresh", "allreduce.real-processes"),
        *("mismatch.no-result", "failure.*", "stream.queued-before-close"),
    ],
    "chatty": ["frame.count-little-endian", "allreduce.real-processes", "history.backlog"],
    "has-its-own-deadline": [*WAITING, "join.nobody-listening"],
    "very-slow": [
        *("join.*", "peer.independent", "allreduce.star", "sum.rank-order", "mismatch.no-result"),
        *("failure.dead-peer", "stream.split", "stream.slow-reader", "stream.queued-before-close"),
    ],
}


def assert_labels_are_met(name, *, whole_run):
    scored = score(all_mutants()[name], whole_run=whole_run)
    first = scored.first_failure
    assert scored.is_right, (first and first.case.id, scored.cause, scored.trigger)


def musts_matching(glob):
    return [rule for rule in MUSTS if fnmatchcase(rule, glob)]


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_gets_its_cause(name):
    assert_labels_are_met(name, whole_run=False)


@pytest.mark.parametrize(
    ("port", "outcome", "cause"),
    [
        (odd_ports.HasALargeReceiveBuffer, "pass", None),
        (
            odd_ports.PipelinesBehindALargeReceiveBuffer,
            "fail",
            all_mutants()["blocking-pipeline"].cause,
        ),
    ],
    ids=["correct", "faulty"],
)
def test_a_large_receive_buffer_changes_no_verdict(port, outcome, cause):
    members = [odd_ports.implementation(port)]
    settings = Settings(members, case_globs=["stream.write-before-read"], timeout=3)
    run = Run(port.__name__)
    execute(make_plan(settings, None, print), Scheduling(), run, lambda _: None)
    assert [(result.outcome, result.diagnosis) for result in run.results] == [(outcome, cause)]


@pytest.mark.parametrize("name", LEGAL)
def test_the_legal_port_passes_the_rules_that_it_touches(name):
    rules = [rule for glob in TOUCHED.get(name, ["*"]) for rule in musts_matching(glob)]
    # Reusing processes can hide a fault in their first use, but legal ports have no such fault.
    settings = Settings([replace(all_mutants()[name].implementation, reuse=True)], case_globs=rules)
    run = Run(name)
    execute(make_plan(settings, None, print), Scheduling(stop_at_first=True), run, lambda _: None)
    assert [
        (result.case.id, result.full_message) for result in run.results if run.gates(result)
    ] == []
    assert {result.case.rule.id for result in run.results} == set(rules)


def test_the_table_names_only_legal_ports_and_must_rules():
    assert set(TOUCHED) <= set(LEGAL)
    assert [glob for globs in TOUCHED.values() for glob in globs if not musts_matching(glob)] == []


@pytest.mark.parametrize("name", WHOLE_RUN)
def test_no_other_rule_fails_first(name):
    assert_labels_are_met(name, whole_run=True)


@pytest.mark.parametrize("name", SPOILT)
def test_a_port_with_one_bug_is_told_of_one_bug(name):
    mutant, cases = all_mutants()[name], SPOILT[name]
    settings = Settings(
        [mutant.implementation],
        case_globs=cases,
        timeout=2,
        every_hang=True,
        trigger_seconds=0,
        shrink_seconds=0,
    )
    run = Run(name)
    execute(make_plan(settings, None, print), Scheduling(), run, lambda _: None)
    told = {result.case.id: result.diagnosis for result in run.results}
    assert told == dict.fromkeys(cases, mutant.cause)
    assert not any(" 12 s " in (result.trigger or "") for result in run.results)
