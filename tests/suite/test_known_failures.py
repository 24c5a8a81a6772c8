"""Tests reading, applying and rewriting a list of known failures."""

import shlex

import pytest

from conformance.cases.registry import all_cases
from conformance.config.known_failures import read_globs, updated_text
from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.model.ending import WHOLE_RUN_CASES
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.runner.trial import run_trial
from tests.command import A_MUST, A_SHOULD, run_command

HEADING = "# Known failures of: run port\n"
CASES = {case.id: case for case in all_cases()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_list_is_read_as_people_save_it(tmp_path, encoding, line_end):
    lines = ["deadline.*\u00a0", "# déjà vu", "", f"\t {A_MUST}  # why", "limit.rank"]
    path = tmp_path / "known failures.txt"
    path.write_bytes(line_end.join(lines).encode(encoding))
    assert read_globs(str(path), all_cases()) == ["deadline.*", A_MUST, "limit.rank"]


@pytest.mark.parametrize(
    ("glob", "meant"),
    [
        ("frame.emtpy/*", "frame.empty/*"),
        ("frame.empty/wroker/*", "frame.empty/worker/*"),
        ("frame.empty/worker", "frame.empty/worker/*"),
        ("dedline.*", "deadline.*"),
        ("limit.rank/*/429496729", "limit.rank/*/429496729"),
    ],
)
def test_a_glob_that_matches_nothing_gets_its_place_and_spelling(tmp_path, glob, meant):
    path = tmp_path / "known.txt"
    path.write_text(f"# first\n{glob}\n")
    with pytest.raises(NoVerdictError) as caught:
        read_globs(str(path), all_cases())
    assert caught.value.cause.startswith(f"{path}:2: ")
    assert caught.value.hint.startswith(f"did you mean {meant}")


def test_a_listed_case_must_fail(tmp_path):
    (tmp_path / "known.txt").write_text(f"{A_MUST}\ndeadline.*\n")
    flags = ["--known-failures=known.txt", "--case", A_MUST]
    failing = run_command(tmp_path, "run", "mutant:big-endian-values", *flags)
    assert (failing.status, failing.outcomes) == (0, {A_MUST: "known-failure"})
    passing = run_command(tmp_path, "run", *flags)
    assert (passing.status, passing.outcomes) == (1, {A_MUST: "unexpected-pass"})
    assert (
        "`tcpreduce-conformance run reference --write-known-failures known.txt`" in passing.output
    )
    again = run_command(tmp_path, *shlex.split(passing.problems[0]["rerun"])[1:])
    assert (again.status, again.outcomes) == (1, {A_MUST: "unexpected-pass"})


def test_no_case_of_a_listed_rule_may_pass():
    # The outcomes of WHOLE_RUN_CASES are settled only at the end of a run.
    for case in set(all_cases()) - set(WHOLE_RUN_CASES):
        with World(REFERENCE, case.role, 5) as world:
            trial = run_trial(case, world, lambda: None, Settings(known_failures=[case.rule.id]))
        assert trial.result.outcome == "unexpected-pass", case.id


def test_the_advice_for_a_stale_shipped_list_is_to_write_a_new_file():
    settings = Settings(known_failures_file="builtin:rust", typed_choice=["next"], seed=3)
    command = "run next --write-known-failures known-failures.txt --seed=3"
    assert command in settings.advice_on_stale_list()


def test_rewriting_a_list_keeps_what_still_holds():
    outcomes = {
        A_MUST: "pass",
        A_SHOULD: "fail",
        "limit.rank/worker/4294967296": "unsupported",
        "limit.rank/worker/4294967297": "pass",
        "address.ipv6/worker/loopback": "skipped",
    }
    results = [
        CaseResult(CASES[case_id], outcome, diagnosis="why")
        for case_id, outcome in outcomes.items()
    ]
    old = f"# ours\n{A_MUST}\ninfo.*  # on purpose\nlimit.rank/*\naddress.ipv6\n"
    new = "# ours\ninfo.*  # on purpose\naddress.ipv6\nlimit.rank/worker/4294967296  # why\n"
    assert updated_text(old, results, "run port") == HEADING + new


def test_rewriting_loses_none_of_the_users_comments():
    old = f"# page\x0cbreak\n\n{A_MUST}  # ask Ann\n  # indented\nsum.* # since May"
    new = updated_text(old, [CaseResult(CASES[A_MUST], "pass")], "run port")
    assert new.removeprefix(HEADING).split("\n") == [
        "# page\x0cbreak",
        "",
        f"# no longer listed: {A_MUST}  # ask Ann",
        "  # indented",
        "sum.* # since May",
        "",
    ]
    assert updated_text(new, [], "run port") == new


def test_our_own_comments_do_not_pile_up():
    def list_after_fix(diagnosis):
        cases = all_cases()[:30]
        failures = [CaseResult(case, "fail", diagnosis=diagnosis) for case in cases]
        old = updated_text("", failures, "run port")
        return updated_text(old, [CaseResult(case, "pass") for case in cases], "run port")

    assert list_after_fix(None) == ""
    assert list_after_fix("one bug").count("\n") == 1


def test_a_skipped_case_stays_listed_when_its_pattern_goes():
    passing, skipped = (CASES[f"limit.rank/worker/{rank}"] for rank in (2**32, 2**32 + 1))
    results = [CaseResult(passing, "pass"), CaseResult(skipped, "skipped")]
    assert updated_text("limit.rank\n", results, "run port").startswith(HEADING + skipped.id)
    assert updated_text("", results, "run port") == ""


def test_a_failure_of_reuse_alone_is_not_listed():
    failure = CaseResult(CASES[A_MUST], "fail", is_only_when_reused=True)
    assert updated_text(f"{A_MUST}\n", [failure], "run port") == ""


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("".join(f"*[!{number}]\n" for number in range(5001)), ":5001: .* limit of 5,000"),
        ("\n" + "*a" * 151, ":2: .* limit of 300"),
        ("*?" * 149 + "!", "matches no case"),
        ("[" * 300, "matches no case"),
        ("[[:alpha:]--z-a]*", "matches no case"),
    ],
    ids=["many", "long", "stars", "brackets", "ranges"],
)
def test_an_unreasonable_list_is_refused(tmp_path, text, said):
    (tmp_path / "known.txt").write_text(text)
    with pytest.raises(NoVerdictError, match=said):
        read_globs(str(tmp_path / "known.txt"), all_cases())


def test_a_repeated_glob_counts_once(tmp_path):
    (tmp_path / "known.txt").write_text("sum.*\n" * 6000)
    assert read_globs(str(tmp_path / "known.txt"), all_cases()) == ["sum.*"]


def test_a_written_list_makes_the_same_run_green(tmp_path):
    interop = ["interop", "mutant:rank-bound-off-by-one", "--timeout=1"]
    assert run_command(tmp_path, *interop, "--write-known-failures=known.txt").status == 1
    gated = run_command(tmp_path, *interop, "--known-failures=known.txt")
    assert gated.status == 0
    assert set(gated.outcomes.values()) == {"pass", "known-failure"}
