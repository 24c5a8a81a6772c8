"""No output may replace a file that the user gave."""

import signal
from argparse import Namespace
from pathlib import Path

import pytest

from conformance.cli import main
from conformance.cli.clashes import require_harmless
from conformance.model.errors import NoVerdictError
from conformance.reports import timings
from conformance.reports.formats import RENDERERS
from conformance.runner.known_failures import SHIPPED
from tests.suite.fixtures.report_runs import interop_run, result, run_of

CONFIG = """
[implementations.listed]
command = ["./unbuilt", "--script=a script.lua", "--log", "/dev/stdout", "results"]
known-failures = "known.txt"

[implementations.scripted]
folder = "port"
environment = { MAIN = "main.js" }
command = "node $MAIN; python -m pkg.adapter"
build = "cd src && cc *.c;sh 'my build.sh'"
"""
CONFIGURED = ["known.txt", "a script.lua", "port/main.js", "port/src/a.c"]
FOUND_WHEN_LOADED = ["port/src/my build.sh", "port/pkg/adapter.py", "port/pkg/__init__.py"]
RUST = "yscv/crates/yscv-model/src/tcp_transport.rs"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in [*CONFIGURED, *FOUND_WHEN_LOADED, RUST, "pyproject.toml", "other", "bin/tool"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("# mine\n")
    (tmp_path / "tcpreduce.toml").write_text(CONFIG)
    (tmp_path / "bin/tool").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refused(capsys):
    """Run the command in this process, and check that it refuses and changes no file."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def run(*words, said="given twice"):
        before = contents()
        assert main(words) == 2
        assert said in capsys.readouterr().err
        assert contents() == before

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    "words",
    [
        *(["run", f"--{name}"] for name in RENDERERS),
        ["interop", "--write-known-failures"],
        ["soak", "--html"],
        ["bench", "--json"],
        ["vectors"],
    ],
    ids=" ".join,
)
def test_no_command_writes_over_the_configuration(refused, words):
    refused(*words, "tcpreduce.toml", said="it is a configuration file")


@pytest.mark.parametrize("name", [*CONFIGURED, *FOUND_WHEN_LOADED, "pyproject.toml", "unbuilt"])
def test_what_a_configuration_names_is_kept(refused, name):
    refused("run", "--json", name)


@pytest.mark.parametrize("name", ["tcpreduce.toml", *CONFIGURED])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_what_a_broken_configuration_names_is_kept(refused, name, encoding):
    Path("tcpreduce.toml").write_text(f"{CONFIG}\n[oops", encoding=encoding)
    refused("run", "listed", "--json", name)


def test_our_part_of_a_long_broken_pyproject_is_found(refused):
    ours = "[tool.tcpreduce.implementations.p]\nknown-failures = other"
    Path("pyproject.toml").write_text("# theirs\n" * 10_000 + ours)
    refused("run", "--json", "other")


def test_a_configuration_in_a_folder_above_is_kept(refused, monkeypatch):
    monkeypatch.chdir("port")
    refused("run", "--json", "../known.txt")
    refused("run", "--json", "tcpreduce.toml")


@pytest.mark.parametrize(
    "words",
    [
        ["--json=other", "--config=other"],
        ["--json=other", "--known-failures=other"],
        ["--json=other", "--known-failures=other", "--write-known-failures=new"],
        ["--json=new", "--write-known-failures=./new"],
        ["--json=new", "--html=port/../new"],
        ["--json=other", "--rust-source=other"],
        [f"--json={RUST}", "--rust-source=yscv"],
        ["--json=other", "--", "sh", "-c", "sh <other"],
        ["--json=bin/tool", "--", "tool"],
        ["--write-known-failures=other", "--", "sh", "other"],
    ],
    ids=" ".join,
)
def test_what_a_flag_names_is_kept(refused, words):
    refused("run", *words)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_is_the_same_file(refused, link):
    link(Path("link"), "known.txt")
    refused("run", "--json=link")


def test_a_link_to_a_new_output_is_that_output(refused):
    Path("link").symlink_to("new")
    refused("run", "--json=link", "--html=new")


def test_a_file_that_is_no_list_is_not_rewritten(refused):
    Path("other").write_text("Dear diary\n")
    refused("run", "--write-known-failures=other", "--json=new", said="not a known-failures list")


def test_the_shipped_list_is_kept():
    with pytest.raises(NoVerdictError, match="builtin:rust"):
        require_harmless(Namespace(), [], SHIPPED["builtin:rust"])


def test_the_module_of_a_python_class_and_a_configured_source_are_kept(refused):
    Path("tcpreduce.toml").write_text(
        "[implementations]\n"
        "a = { python = 'pkg.adapter:Mine', folder = 'port' }\n"
        "b = { rust-source = 'yscv' }\n"
    )
    refused("run", "--json=port/pkg/adapter.py", said="the module of pkg.adapter:Mine")
    refused("run", f"--json={RUST}", said="the Rust source")
    Path("mine.py").touch()
    refused("run", "--python=mine:Mine", "--json=mine.py", said="the module of mine:Mine")


def accepts(*reports, listing=None, **options):
    require_harmless(Namespace(**options), list(map(Path, reports)), listing and Path(listing))
    return True


def test_what_harms_nothing_is_accepted():
    assert accepts("other", "new", "results", "/dev/null", "/dev/null", "/dev/stdout")
    assert accepts("/dev/null", known_failures="/dev/null", adapter=["x" * 5000, "it's", "~nobody"])
    assert accepts(listing="known.txt", known_failures="known.txt")
    Path("tcpreduce.toml").write_text(f"{CONFIG}\n[oops")
    assert accepts("other", listing="known.txt")


def test_an_old_report_may_be_replaced_even_if_a_command_has_its_name():
    runs = [run_of(result("pass")), interop_run()]
    for old in [timings.as_json([]), *(it(run) for it in RENDERERS.values() for run in runs)]:
        Path("results").write_text(old, encoding="utf-8")
        assert accepts("results"), old[:200]


@pytest.mark.parametrize(
    ("name", "content"), [("transport.py", b"x = 1"), ("tool", b"#!/bin/sh"), ("elf", b"\x7fELF")]
)
def test_code_that_no_command_names_is_not_replaced(refused, name, content):
    Path(name).write_bytes(content)
    refused("run", "--json", name, said="a program, or the source of one")
    refused("vectors", name, said="a program, or the source of one")


def test_a_name_is_not_taken_for_the_file_of_a_report(refused):
    refused("run", "--json", "listed", said="write listed --json FILE")
