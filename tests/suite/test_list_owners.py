"""A run may rewrite a list of known failures only if it tests the port that the list is for."""

from pathlib import Path

import pytest

from conformance.cli.rewriting import ListRewriter
from conformance.config.file import from_command, load_config
from conformance.config.settings import Settings
from conformance.model.implementation import Implementation
from conformance.model.results import CaseResult
from conformance.runner.planning import cases_of
from tests.command import refusal_of

CONFIG = """
[implementations]
mine = { command = "./adapter", known-failures = "known.txt" }
other = { command = "./other" }
"""
WRITE = "--write-known-failures=known.txt"
KNOWN = Path("known.txt")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewritten(settings, failing):
    """Rewrite the list after a run in which only the cases that match `failing` fail; return it."""
    results = [
        CaseResult(case, "fail" if case.matches(failing) else "pass", diagnosis="why")
        for case in cases_of(settings)
    ]
    ListRewriter(KNOWN, settings, None, is_named=True).write(results)
    return KNOWN.read_text()


def matrix(*names):
    return Settings([Implementation(name) for name in names], interop=True)


@pytest.mark.parametrize(
    "words",
    [
        ["run", WRITE, "reference"],
        ["run", WRITE, "other"],
        ["run", WRITE, "--", "./third"],
        ["interop", WRITE, "mine"],
    ],
    ids=" ".join,
)
def test_a_configured_list_belongs_to_its_implementation(words):
    Path("tcpreduce.toml").write_text(CONFIG)
    KNOWN.write_text("mismatch.*\n")
    assert "it is the list of mine" in refusal_of(*words)


def test_a_configured_list_is_recognised_from_another_folder_and_through_a_link(monkeypatch):
    for folder in ("port", "elsewhere"):
        Path(folder).mkdir()
    Path("port/tcpreduce.toml").write_text(CONFIG)
    Path("port/known.txt").write_text("mismatch.*\n")
    monkeypatch.chdir("elsewhere")
    KNOWN.symlink_to("../port/known.txt")
    assert "it is the list of mine" in refusal_of("run", "reference", WRITE)


def test_a_written_list_remembers_whose_it_is():
    settings = Settings([from_command(["./adapter", "two\nlines"])])
    heading = "# Known failures of: run ./adapter 'two lines'\n"
    assert rewritten(settings, "info.rank/worker/1") == f"{heading}info.rank/worker/1  # why\n"
    for words in (["run", WRITE, "reference"], ["run", WRITE, "--", "./other"]):
        assert "it is the list of `run ./adapter" in refusal_of(*words)
    assert rewritten(settings, "info.rank/worker/1").count(heading) == 1


def test_the_configuration_prevails_over_the_heading():
    Path("tcpreduce.toml").write_text(CONFIG)
    KNOWN.write_text("# Known failures of: run ./adapter\nsum.*\nlimit.*\n")
    settings = Settings([load_config().find("mine")])
    assert rewritten(settings, "sum.*") == "# Known failures of: run mine\nsum.*\n"


def test_a_list_without_an_owner_is_changed_only_by_a_run_that_names_its_port():
    KNOWN.write_text("mismatch.*\nsum.*\n")
    assert "this run would judge the reference" in refusal_of("run", WRITE)
    assert "it lists cases of `run`" in refusal_of("interop", "reference", WRITE)
    # The user may have named the wrong port, so every dropped line is kept as a comment.
    kept = "# Known failures of: run reference\n# no longer listed: mismatch.*\nsum.*\n"
    assert rewritten(Settings(), "sum.*") == kept


def test_a_default_run_does_not_rewrite_the_list_of_a_thorough_one():
    Path("tcpreduce.toml").write_text(CONFIG)
    thorough = Settings([load_config().find("mine")], thorough=True)
    for _ in range(2):
        assert rewritten(thorough, "time.idle").startswith(
            "# Known failures of: run mine --thorough"
        )
    assert "only under --thorough" in refusal_of("run", "mine", WRITE)


def test_a_matrix_may_grow_but_not_shrink():
    KNOWN.write_text("*/pair/*+go\n")
    assert rewritten(matrix("go", "c"), "*/pair/*+go").endswith("interop c go\n*/pair/*+go\n")
    assert "the list of `interop c go`" in refusal_of("interop", "go", WRITE)
    assert "the list of `interop c go`" in refusal_of("run", "go", WRITE)
    assert rewritten(matrix("go", "c", "node"), "nothing") == ""


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["run", "reference"], "frame.any-length/pair/go+c"),
        (["interop", "reference"], "deadline.*/pair/*"),
        (["interop", "reference"], "frame.any-length/pair/go+c"),
        (["run", "reference"], "dedline.*"),
        (["run", "reference"], "*.pyc"),
    ],
)
def test_a_line_that_the_run_cannot_test_is_refused(words, line):
    KNOWN.write_text(f"# ours\n{line}\n")
    said = refusal_of(*words, WRITE)
    assert "known.txt:2: not rewritten" in said
    assert f"{line} matches no case" in said
