"""Outcomes, exit statuses and usage errors of a run."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.cases.registry import all_cases
from conformance.config.file import from_command
from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.model.results import CaseResult, Run
from conformance.runner.trial import run_trial, try_case
from conformance.runner.worlds import world_for
from tests.command import A_MUST, A_SHOULD, greeting_then, refusal_of, run_command

CASES = {case.id: case for case in all_cases()}


@pytest.mark.parametrize(
    ("outcome", "must", "should", "strict_should"),
    [
        ("pass", 0, 0, 0),
        ("known-failure", 0, 0, 0),
        ("skipped", 0, 0, 0),
        ("fail", 1, 0, 1),
        ("unsupported", 1, 0, 1),
        ("unexpected-pass", 1, 1, 1),
        ("error", 2, 2, 2),
    ],
)
def test_the_exit_status_of_each_outcome(outcome, must, should, strict_should):
    def status(case_id, strict):
        results = [CaseResult(CASES[A_MUST], "pass"), CaseResult(CASES[case_id], outcome)]
        return Run("x", strict=strict, results=results).exit_status

    assert (status(A_MUST, False), status(A_SHOULD, False)) == (must, should)
    assert (status(A_MUST, True), status(A_SHOULD, True)) == (must, strict_should)


def test_a_run_without_results_has_no_verdict():
    assert Run("x").verdict == "error"
    assert Run("x", results=[CaseResult(CASES[A_SHOULD], "skipped")]).verdict == "error"


def test_a_filtered_run_passes_but_is_incomplete(tmp_path):
    finished = run_command(tmp_path, "run", "--case", A_MUST)
    assert (finished.status, finished.outcomes) == (0, {A_MUST: "pass"})
    assert (finished.report["verdict"], finished.report["complete"]) == ("pass", False)


def test_a_should_failure_warns_and_does_not_stop_the_run(tmp_path):
    cases = ["--case", A_SHOULD, "--case", "address.rebind/*/after-close"]
    lenient = run_command(tmp_path, "run", "mutant:worker-says-two", "-x", *cases)
    assert (lenient.status, list(lenient.outcomes.values())) == (0, ["fail", "pass"])
    assert "warning" in lenient.output
    strict = run_command(tmp_path, "run", "mutant:worker-says-two", "-x", "--strict", *cases)
    assert (strict.status, list(strict.outcomes.values())) == (1, ["fail"])


@pytest.mark.parametrize("reply", ["@ok", "@error no", "@unsupported"])
def test_an_adapter_that_always_says_the_same_passes_no_must_case(tmp_path, reply):
    adapter = from_command([str(greeting_then(tmp_path, f"echo '{reply}'"))])
    rules = ["join.*", "mismatch.*/*/4-gets-3", "failure.huge-count/*/*fff"]
    settings = Settings([adapter], timeout=0.1, case_globs=rules, shrink_seconds=0)

    def outcome(case):
        with world_for(case, settings, None, print) as world:
            return try_case(case, world, settings).result.outcome

    musts = [
        case for case in CASES.values() if settings.selects(case) and case.rule.level == "must"
    ]
    with ThreadPoolExecutor(4) as pool:
        outcomes = set(pool.map(outcome, musts))
    assert outcomes == {"unsupported" if reply == "@unsupported" else "fail"}


@pytest.mark.parametrize(
    ("action", "kind", "said"),
    [
        ("echo @error refused", "error", "replied @error refused"),
        ("echo last words >&2; exit 7", "crash", "| last words"),
        ("kill -PIPE $$", "crash", "killed by SIGPIPE"),
        ("sleep 60", "hang", "gave none"),
    ],
)
def test_errors_crashes_and_hangs_are_told_apart(tmp_path, action, kind, said):
    adapter = greeting_then(tmp_path, action)
    timeout = "0.7" if kind == "hang" else "30"
    finished = run_command(tmp_path, "run", "--timeout", timeout, "--case", A_MUST, "--", adapter)
    assert (finished.status, finished.problems[0]["kind"]) == (1, kind)
    assert said in finished.output


def test_an_error_that_is_followed_by_an_exit_is_no_rejection(tmp_path):
    adapter = greeting_then(tmp_path, "echo '@error world_size must be > 0'; exit 1")
    case = "message.original-wording/coordinator/world-size-zero"
    [failure] = run_command(tmp_path, "run", "--case", case, "--", adapter).problems
    assert run_command(tmp_path, *shlex.split(failure["rerun"])[1:]).outcomes == {case: "fail"}


@pytest.mark.parametrize("workers", [1, 3])
def test_a_port_that_always_hangs_uses_up_one_budget_for_all_workers(tmp_path, workers):
    adapter = greeting_then(tmp_path, "sleep 60")
    # Over a hundred cases of many rules, none of which goes to the background.
    flags = [f"-n{workers}", "--timeout=0.3", "--case=frame.[a-m]*", "--case=sum.*"]
    finished = run_command(tmp_path, "run", *flags, "--", adapter)
    assert (finished.status, finished.report["complete"]) == (1, False)
    assert 1 < len(finished.outcomes) < 12 + 2 * workers
    assert "not run" in finished.output


def test_a_failure_shows_its_evidence_and_a_command_that_repeats_it(tmp_path):
    flags = ["--case", "frame.count-little-endian/*/send-*", "--seed=7"]
    finished = run_command(tmp_path, "run", *flags, "mutant:big-endian-count")
    assert finished.output.count("diagnosis  the count is big-endian") == 1
    for evidence in ("a little-endian u32", "03000000 (count 3)", "^^ byte 0 should be 03"):
        assert evidence in finished.output
    first = finished.problems[0]
    again = run_command(tmp_path, *shlex.split(first["rerun"])[1:])
    assert (again.status, again.outcomes, again.report["seed"]) == (1, {first["id"]: "fail"}, 7)


def test_an_adapters_text_cannot_drive_the_terminal(tmp_path):
    action = r"printf '::error::log\n@error [red]\033[2J\377\n'"
    finished = run_command(tmp_path, "run", "--case", A_MUST, "--", greeting_then(tmp_path, action))
    assert r"@error [red]\x1b[2J\xff" in finished.output
    assert "| ::error::log" in finished.output


def trial_of(body, **settings):
    with World(from_command(["true"]), "worker", 5) as world:
        return run_trial(CASES[A_MUST], world, lambda: body(world), Settings(**settings)).result


@pytest.mark.parametrize(
    "body",
    [lambda world: {}["ours"], lambda world: world.try_to_connect("too early")],
    ids=["exception", "assertion of the harness"],
)
def test_a_fault_of_the_suite_is_an_error_even_if_the_case_is_listed(body):
    assert trial_of(body, known_failures=["*"]).outcome == "error"


def test_a_plain_assert_in_a_case_is_an_ordinary_failure():
    def case(world):
        assert world.role == "coordinator"

    result = trial_of(case)
    assert (result.outcome, result.kind) == ("fail", "wrong")
    assert result.expected == '`assert world.role == "coordinator"` to hold'


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "--case", "frame.emty"], "did you mean frame.empty?"),
        (["run", "rsut"], "did you mean rust?"),
        (["run", "nosuch"], "called nosuch: it is not built in, and no tcpreduce.toml was found"),
        (["run", "./adapter"], "-- ./adapter"),
        (["run", "go", "--strict", "c"], "judges one implementation"),
        (["run", "--"], "command follows"),
        (["run", "--timeout", "nan"], "not a number of seconds"),
        (["run", "-n", "-1"], "neither a number nor auto"),
        (["run", "--json", "no/such/folder.json"], "there is no folder"),
        (["run", "--json", "a", "--html", "a"], "given twice"),
        (["run", "-x", "--write-known-failures", "a"], "needs a complete run"),
        (["run", "port:Transport"], "--python port:Transport"),
        (["run", "--debug"], "--debug runs one case"),
        (["run", "--python", "a:B", "go"], "judges one implementation"),
        (["run", "--python=a:B", "--python=c:D"], "--python is given twice"),
        (["run", "--rust-source=yscv"], "applies only to the name rust"),
        (["interop", "reference", "--rust-source=yscv"], "applies only to the name rust"),
        (["bench", "reference", "--rust-source=yscv"], "applies only to the name rust"),
        (["mutants", "avrages"], "did you mean averages?"),
    ],
)
def test_bad_usage_is_refused_before_any_case(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    assert said in refusal_of(*arguments)


def test_an_argument_with_no_effect_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = refusal_of("interop", "reference", "reference", "--seed=1", "--seed=2", "--case=no")
    assert "--seed 1 is ignored: only the last --seed counts" in said
    assert "reference is named 2 times, and counts once" in said
