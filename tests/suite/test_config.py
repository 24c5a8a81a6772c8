"""Tests finding and reading the configuration file, and the errors for mistakes in it."""

import json
from argparse import Namespace

import pytest

from conformance.cli.choosing import choose_one
from conformance.config.file import load_config
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from tests.command import A_SHOULD, mutant_command, refusal_of, run_command

SAMPLE = """\
# Our port
[implementations.mine]
command = ["./adapter", "--flag"]
build = "make && true"
folder = "café port"
environment = { MODE = "fast", LEVEL = 2 }
known-failures = "known failures.txt"
timeout = 7
"""
SAVED_AS = {
    "plain": SAMPLE.encode(),
    "bom and crlf": SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": SAMPLE.encode("utf-16"),
    "stray spaces": SAMPLE.replace("\n", "  \t\n  ").encode(),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_is_read_as_people_save_it(tmp_path, content):
    (tmp_path / "café port").mkdir()
    (tmp_path / "tcpreduce.toml").write_bytes(content)
    assert load_config(tmp_path / "tcpreduce.toml").find("mine") == Implementation(
        "mine",
        command=["./adapter", "--flag"],
        build=["/bin/sh", "-c", "make && true"],
        folder=str(tmp_path / "café port"),
        environment={"MODE": "fast", "LEVEL": "2"},
        known_failures=str(tmp_path / "known failures.txt"),
        timeout=7,
    )


def test_the_nearest_file_is_found_and_pyproject_counts(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "tcpreduce.toml").write_text('[implementations.far]\ncommand = "x"')
    (tmp_path / "a/pyproject.toml").write_text('[tool.tcpreduce.implementations.near]\ncommand="x"')
    (tmp_path / "a/b/pyproject.toml").write_text('[project]\ndependencies = ["tcpreduce"]')
    monkeypatch.chdir(tmp_path / "a/b")
    assert list(load_config().implementations) == ["near"]


def test_a_pyproject_in_utf_16_counts_and_an_unrelated_one_may_be_invalid(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    table = '[tool.tcpreduce.implementations.far]\ncommand = "x"'
    (tmp_path / "pyproject.toml").write_text(table, encoding="utf-16")
    (tmp_path / "a/pyproject.toml").write_text("café [", encoding="latin-1")
    monkeypatch.chdir(tmp_path / "a")
    assert list(load_config().implementations) == ["far"]


def chosen_without_a_name():
    return choose_one(Namespace(config=None, names=[], adapter=None)).name


def test_with_no_name_the_configured_port_is_judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert chosen_without_a_name() == "reference"
    (tmp_path / "tcpreduce.toml").write_text('[implementations]\nmine.command = "false"\n')
    (tmp_path / "src").mkdir()
    monkeypatch.chdir("src")
    assert chosen_without_a_name() == "mine"
    for verb in ("run", "soak"):
        assert "the adapter of mine failed `hello`" in refusal_of(verb)


def test_a_configuration_that_is_nearly_right_is_not_taken_for_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own, shared = tmp_path / "tcpreduce.toml", tmp_path / "pyproject.toml"
    shared.write_text('[tool.tcpreduce-conformance.implementations.mine]\ncommand = "x"')
    assert "pyproject.toml:1: unknown table" in refusal_of("run")
    shared.write_text('[tool.tcpreduce.implementations.mine]\ncommand = "x"')
    own.symlink_to("gone")
    assert "cannot read" in refusal_of("run")
    (tmp_path / "gone").touch()
    assert chosen_without_a_name() == "mine"


def test_with_several_ports_and_no_name_they_are_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = '[tool.tcpreduce.implementations]\none.command = "x"\ntwo.command = "y"\n'
    (tmp_path / "pyproject.toml").write_text(config)
    for verb in ("run", "soak"):
        assert "has several implementations: one, two" in refusal_of(verb)


def test_a_rust_source_is_found_from_the_file(tmp_path):
    config = '[implementations.next]\nrust-source = "yscv"\nreuse = true'
    (tmp_path / "tcpreduce.toml").write_text(config)
    found = load_config(tmp_path / "tcpreduce.toml").find("next")
    assert (found.command, found.rust_source, found.reuse) == ([], str(tmp_path / "yscv"), True)


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ('[implementations.a]\ncommand = "x"\n[implementations.b]\ncomand = "x"', 4, "command?"),
        ('[implementations.a]\ncommand = "x"\nknown_failures = "f"', 3, "known-failures?"),
        ('\n[implementation.a]\ncommand = "x"', 2, "did you mean implementations?"),
        ('[implementations.go]\ncommand = "x"', 1, "built-in name"),
        ('[implementations.java]\ncommand = "x"', 1, "call yours my-java"),
        ('[implementations."a b"]\ncommand = "x"', 1, "is not a valid name"),
        ("[implementations.a]\ntimeout = 1", 1, "has no command"),
        ("[implementations.a]\ncommand = []", 2, "list of words"),
        ('[implementations.a]\ncommand = "x"\ntimeout = "5s"', 3, "number of seconds"),
        ('[implementations.a]\ncommand = "x"\ntimeout = true', 3, "number of seconds"),
        ('[implementations.a]\ncommand = "x"\ntimeout = "5"', 3, "without quotes"),
        ('[implementations.a]\ncommand = "x"\ntimeout = 0', 3, "for example"),
        ('[implementations.a]\ncommand = "x"\nfolder = "nowhere"', 3, "no folder"),
        ('[implementations.a]\ncommand = "x"\nenvironment = { A = [] }', 3, "a string as value"),
        ('[implementations.a]\ncommand = "x"\ntimeout = 1e308', 3, "to a day"),
        ('[implementations.a]\ncommand = "x"\ntimeout = nan', 3, "to a day"),
        (f'[implementations.a]\ncommand = "x"\ntimeout = {10**100}', 3, "to a day"),
        ('[implementations.a]\ncommand = ["x", "\\u0000"]', 2, "NUL"),
        ('[implementations.a]\ncommand = "x\\u0000"', 2, "NUL"),
        ('[implementations.a]\ncommand = "x"\nenvironment = { A = "\\u0000" }', 3, "NUL"),
        ('[implementations.a]\ncommand = "x"\nenvironment = { "\\u0000" = "a" }', 3, "NUL"),
        ('[implementations.a]\ncommand = "x"\nfolder = "~nobody-at-all"', 3, "no folder"),
        (f'[implementations.a]\ncommand = "x"\nfolder = "{"long" * 99}"', 3, "no folder"),
        ('[implementations.a]\ncommand = "x"\nreuse = "yes"', 3, "true or false"),
        ('[implementations.a]\ncommand = "x"\npython = "m:C"', 3, "both command and python"),
        ('[implementations.a]\nrust-source = "."\nbuild = "make"', 3, "rust-source and build"),
        ('[implementations.a]\npython = "port.py:Transport"', 2, "MODULE:CLASS"),
        ("[implementations.a]\npython = 3", 2, "MODULE:CLASS"),
        ('[implementations]\na = "x"', 2, "must be a table"),
    ],
)
def test_a_mistake_gets_its_file_its_line_and_a_hint(tmp_path, text, line, said):
    path = tmp_path / "tcpreduce.toml"
    path.write_text(text)
    with pytest.raises(NoVerdictError) as caught:
        load_config(path)
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("content", "said"), [(b"a = \n", "line 1"), (b"\n# caf\xe9", ":2: .*UTF")]
)
def test_a_file_that_is_not_toml_is_refused_with_its_place(tmp_path, content, said):
    (tmp_path / "tcpreduce.toml").write_bytes(content)
    with pytest.raises(NoVerdictError, match=said):
        load_config(tmp_path / "tcpreduce.toml")


def test_every_key_takes_effect_in_a_run(tmp_path):
    (tmp_path / "the port").mkdir()
    (tmp_path / "known.txt").write_text(A_SHOULD)
    python = json.dumps(" ".join(mutant_command("$MUTANT")))
    (tmp_path / "tcpreduce.toml").write_text(
        f"""
        [implementations.mine]
        folder = "the port"
        build = '''echo "$MUTANT" >> builds; echo {python} > adapter'''
        command = "sh adapter"
        environment = {{ MUTANT = "worker-says-two" }}
        known-failures = "known.txt"
        timeout = 9
        """
    )
    finished = run_command(tmp_path, "run", "mine", "--strict", "-n2", "--case", A_SHOULD)
    assert (finished.status, finished.outcomes) == (0, {A_SHOULD: "known-failure"})
    assert "timeout 9 s" in finished.output
    assert (tmp_path / "the port/builds").read_text() == "worker-says-two\n"


def test_the_rerun_line_keeps_a_default_timeout_that_overrides_the_configured_one(tmp_path):
    command = json.dumps(mutant_command("worker-says-two"))
    config = f"[implementations.mine]\ncommand = {command}\ntimeout = 9"
    (tmp_path / "tcpreduce.toml").write_text(config)
    finished = run_command(tmp_path, "run", "mine", "--timeout=5", "--case", A_SHOULD)
    assert "--timeout=5" in finished.problems[0]["rerun"].split()


def test_a_failed_build_gives_its_output_and_no_verdict(tmp_path):
    config = '[implementations.mine]\ncommand = "x"\nbuild = "echo line 3: oops; exit 1"'
    (tmp_path / "tcpreduce.toml").write_text(config)
    finished = run_command(tmp_path, "run", "mine")
    assert finished.status == 2
    assert "| line 3: oops" in finished.output
