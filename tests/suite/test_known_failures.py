import pytest

from conformance.cases.registry import all_cases
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.runner.known_failures import (
    predicts_failure,
    read_for_rewriting,
    read_globs,
    updated_text,
)
from tests.command import A_MUST, A_SHOULD, greeting_then, run_command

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


def test_rewriting_a_list_keeps_what_still_holds():
    outcomes = {
        A_MUST: "pass",
        A_SHOULD: "fail",
        "limit.rank/worker/4294967296": "unsupported",
        "limit.rank/worker/4294967297": "pass",
        "address.ipv6/worker/loopback": "skipped",
    }
    results = [
        CaseResult(CASES[id_], outcome, diagnosis="why") for id_, outcome in outcomes.items()
    ]
    old = f"# ours\n{A_MUST}\ninfo.*  # on purpose\nlimit.rank/*\naddress.ipv6\n"
    new = "# ours\ninfo.*  # on purpose\naddress.ipv6\nlimit.rank/worker/4294967296  # why\n"
    assert updated_text(old, results) == new


def test_rewriting_loses_none_of_the_users_comments():
    old = f"# page\x0cbreak\n\n{A_MUST}  # ask Ann\n  # indented\ngone.rule # since May"
    new = updated_text(old, [CaseResult(CASES[A_MUST], "pass")])
    assert new.split("\n") == [
        "# page\x0cbreak",
        "",
        f"# no longer listed: {A_MUST}  # ask Ann",
        "  # indented",
        "# no longer listed: gone.rule # since May",
        "",
    ]
    assert updated_text(new, []) == new


def test_our_own_comments_do_not_pile_up():
    failures = [CaseResult(case, "fail") for case in all_cases()[:30]]
    assert updated_text(updated_text("", failures), []) == ""
    diagnosed = [CaseResult(case, "fail", diagnosis="one bug") for case in all_cases()[:30]]
    assert updated_text(updated_text("", diagnosed), []).count("\n") == 1


@pytest.mark.parametrize(
    "text",
    ["", "# soon\n", "*\n", "dedline.*\n", "frame.gone\n", "old.rule/pair/a+b\n", "sum.*\noops\n"],
)
def test_a_stale_or_misspelt_list_may_be_rewritten(tmp_path, text):
    (tmp_path / "known.txt").write_text(text)
    assert read_for_rewriting(tmp_path / "known.txt") == text


@pytest.mark.parametrize(
    "text",
    ["numpy\npytest\n", "*.pyc\nbuild/\n", "/*\n *\n */\nint x;\n", "# Notes\nBuy milk.\n", "{}"],
)
def test_another_kind_of_file_may_not_be_rewritten(tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(NoVerdictError, match=r"other:\d: this is not a known-failures list"):
        read_for_rewriting(tmp_path / "other")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("".join(f"*[!{n}]\n" for n in range(5001)), ":5001: .* limit of 5,000"),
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


LATER = "info.worker-world-size/worker/300"


@pytest.mark.parametrize(
    ("line", "outcome"),
    [("info.worker-world-size", "pass"), ("info.*/worker/*", "pass"), (LATER, "unexpected-pass")],
)
def test_a_later_case_that_passes_is_exempt_unless_listed_by_its_id(tmp_path, line, outcome):
    (tmp_path / "known.txt").write_text(f"{line}\n")
    flags = ["--known-failures=known.txt", "--case", LATER, "--case", A_SHOULD]
    first = "pass" if line == LATER else "unexpected-pass"
    assert run_command(tmp_path, "run", *flags).outcomes == {LATER: outcome, A_SHOULD: first}


def test_a_later_case_may_lack_the_request_that_a_listed_case_of_its_rule_lacks(tmp_path):
    (tmp_path / "known.txt").write_text("allreduce.loopback-pair/world/sum\n")
    cases = [
        "allreduce.loopback-pair/world/beyond-buffers",
        "deadline.call/worker/drip-reader-send",
    ]
    flags = ["--known-failures=known.txt", *(f"--case={it}" for it in cases)]

    def outcomes(reply):
        return run_command(tmp_path, "run", *flags, "--", greeting_then(tmp_path, reply)).outcomes

    assert outcomes("echo @unsupported") == {cases[0]: "known-failure", cases[1]: "unsupported"}
    assert outcomes("echo @error")[cases[0]] == "fail"


def test_rewriting_keeps_a_pattern_that_only_a_later_case_passes():
    failing, passing = CaseResult(CASES[A_SHOULD], "fail"), CaseResult(CASES[LATER], "pass")
    assert updated_text(f"info.*\n{LATER}\n", [failing, passing]) == "info.*\n"
    assert updated_text("info.*\n", [passing]) == ""


def test_the_first_releases_cases_are_all_known():
    assert sum(predicts_failure("*", case) for case in all_cases()) == 730
