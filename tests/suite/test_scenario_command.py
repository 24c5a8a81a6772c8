"""Tests `--scenario`, `--save-failures` and the key `scenarios` through the command."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest

from conformance.config.scenario_files import read_scenarios
from conformance.implementations.mutants.registry import all_mutants
from conformance.runner import keeping
from conformance.scenario.parsing import parse
from tests.command import A_MUST, ROOT, mutant_command, refusal_of, run_command

SCHEMA = json.loads((ROOT / "conformance/reports/report.schema.json").read_text())
EXAMPLES = re.findall(r"```scenario\n(.*?)```", (ROOT / "docs/scenarios.md").read_text(), re.S)
DEATH = EXAMPLES[0]
HALF_CLOSE = "world 2, port is rank 0\n1 half-closes\nwait\n0 send 3 to 1\n"


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # A busy machine must not cut a search short.
    monkeypatch.setattr(keeping, "SEARCH_SECONDS", 120)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def first_mutant_of(rule):
    return next(mutant.name for mutant in all_mutants().values() if mutant.rule == rule)


def run(*arguments):
    finished = run_command(".", "run", *arguments)
    jsonschema.validate(finished.report, SCHEMA)
    return finished


def test_the_examples_of_the_manual_and_a_file_of_version_1_pass_or_are_refused_as_they_say():
    *legal, refused = EXAMPLES
    for number, text in enumerate(legal):
        write(f"all/example {number}.scenario", text)
    shutil.copy(ROOT / "tests/suite/fixtures/every-step-1.scenario", "all")
    write("all/notes.txt", "no scenario")
    write("all/._example 0.scenario", "\0")
    finished = run("reference", "--strict", "--scenario=all")
    names = ["every-step-1", *(f"example-{number}" for number in range(len(legal)))]
    assert finished.outcomes == {f"stream.combined/scenario/{name}": "pass" for name in names}
    assert (finished.status, finished.report["complete"]) == (0, False)
    write("bad.scenario", refused)
    error = refusal_of("run", "reference", "--scenario=bad.scenario")
    assert "bad.scenario:3: " in error
    assert re.search("# Refused: (.*)", refused)[1] in error


def test_a_failure_names_its_rule_its_cause_and_its_line():
    write("death.scenario", DEATH)
    finished = run("mutant:adds-in-place", "--scenario=death.scenario")
    [case], mutant = finished.problems, all_mutants()["adds-in-place"]
    assert (finished.status, case["rule"], case["diagnosis"]) == (1, mutant.rule, mutant.cause)
    assert case["example"] == "death.scenario:3: 0 allreduce 67"
    assert run(*shlex.split(case["rerun"])[2:]).status == 1
    write("known.txt", "stream.combined/scenario/death\nstream.combined/scenario/elsewhere\n")
    write("wide.txt", "stream.combined\n")
    assert run("mutant:adds-in-place", "--scenario=.", "--known-failures=wide.txt").status == 1
    listed = run("mutant:adds-in-place", "--scenario=.", "--known-failures=known.txt")
    assert (listed.status, *listed.outcomes.values()) == (0, "known-failure")


def test_a_file_that_breaks_only_a_should_rule_gates_only_if_strict():
    write("half.scenario", HALF_CLOSE)
    name = first_mutant_of("stream.half-close")
    finished = run(f"mutant:{name}", "--scenario=half.scenario")
    [case] = finished.problems
    assert (finished.status, case["rule"], case["level"]) == (0, "stream.half-close", "should")
    assert run(*shlex.split(case["rerun"])[2:]).status == 1


def test_a_configured_folder_runs_beside_the_built_in_cases():
    write("kept/death.scenario", DEATH)
    command = json.dumps(mutant_command("adds-in-place"))
    write("tcpreduce.toml", f'[implementations.mine]\ncommand = {command}\nscenarios = "kept"\n')
    finished = run("--case", A_MUST, "--case=*/scenario/*", "-n2")
    assert finished.outcomes == {A_MUST: "pass", "stream.combined/scenario/death": "fail"}
    shutil.rmtree("kept")
    assert "scenarios are missing" in refusal_of("run")
    assert run("--case", A_MUST, "--save-failures=kept").status == 0


def test_a_saved_file_fails_the_faulty_port_passes_a_correct_one_and_replaces_nothing():
    arguments = [
        "mutant:adds-in-place",
        "--case=failure.buffer-unchanged/coordinator/rank-5-longer",
    ]
    assert run(*arguments).problems[0]["scenario"] is None
    [case] = run(*arguments, "--save-failures=a/b").problems
    [path] = Path("a/b").iterdir()
    assert path.read_text() == case["scenario"]
    assert case["scenario"].startswith("# failure.buffer-unchanged (must): ")
    assert case["diagnosis"] in case["scenario"]
    assert len(parse(case["scenario"])) <= 4
    assert run(*shlex.split(case["rerun"])[2:]).status == 1
    assert run("reference", "--scenario=a").status == 0
    path.unlink()
    write(f"a/b/old/{path.name}", DEATH)
    run(*arguments, "--save-failures=a/b")
    assert {saved.read_text() for saved in Path("a").rglob("*.scenario")} == {
        DEATH,
        case["scenario"],
    }
    assert len(read_scenarios(["a"], may_be_empty=False)) == 2


def test_a_failure_that_no_scenario_shows_is_not_saved_and_the_run_says_so():
    name = first_mutant_of("info.rank")
    finished = run(f"mutant:{name}", "--case=info.rank/*", "-x", "--save-failures=kept")
    assert (finished.status, finished.problems[0]["scenario"]) == (1, None)
    assert "not saved, as no scenario reproduces it" in finished.output
    assert not Path("kept").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_means_the_same_however_it_was_saved(encoding, line_end):
    Path("death.scenario").write_bytes(DEATH.replace("\n", line_end).encode(encoding))
    assert read_scenarios(["."], may_be_empty=False) == {"death": ["death.scenario", DEATH]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--scenario=missing"], "cannot read missing"),
        (["--scenario="], "is empty"),
        (["--scenario=empty"], "no file whose name ends in .scenario"),
        (["--scenario=a", "--scenario=b"], "would both be the case death"),
        (["--scenario=huge"], "limit of 1 MiB"),
        (["--save-failures=huge/kept"], "is not a folder"),
        (["--scenario=a", "--case=frame.*"], "--scenario: frame.* matches no case"),
        (["--save-failures="], "needs a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, words):
    write("a/death.scenario", DEATH)
    write("b/death.scenario", DEATH)
    write("empty/notes.txt", "")
    write("huge", "#" * (2**20 + 1))
    assert words in refusal_of("run", "reference", *arguments)
