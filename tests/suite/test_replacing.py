"""An output replaces only an empty file or an earlier output of its kind."""

import io
import json
import os
from argparse import Namespace
from pathlib import Path

import pytest

from conformance.cli.output_kinds import REPORTS, TIMINGS, VECTORS
from conformance.cli.outputs import require_replaceable, require_writable
from conformance.cli.reporting import reported
from conformance.model.errors import NoVerdictError
from conformance.reports import markdown, timings
from conformance.reports.formats import RENDERERS
from conformance.reports.terminal import Terminal
from tests.command import ROOT, refusal_of
from tests.suite.fixtures.captures import Wire, decoded
from tests.suite.fixtures.report_runs import (
    INCOMPLETE_RUNS,
    interop_run,
    result,
    run_of,
    unruly_run,
)

FIXTURES = Path(__file__).parent / "fixtures"
KINDS = {**REPORTS, "bench": TIMINGS, "vectors": VECTORS}
SUFFIXES = {"json": "json", "junit": "xml", "markdown": "md", "html": "html"}
# This maps each stored output of a release to its kind. Both releases wrote the same vectors.
STORED = {"vectors-0.1.0.json": "vectors"}
for release in ("0.1.0", "0.2.0"):
    STORED[f"bench-{release}.json"] = "bench"
    STORED |= {f"report-{release}.{suffix}": kind for kind, suffix in SUFFIXES.items()}
A_MARKDOWN_REPORT = (FIXTURES / "report-0.2.0.md").read_text(encoding="utf-8")
USERS_FILES = {
    "notes": b"# My port\n\nA year of notes.\n",
    "makefile": b"adapter: a.c\n\tcc a.c -o adapter\n",
    "package": b'{"name": "my-port"}',
    "results": b'{"schema": 1, "results": [{"loss": 0.25}]}',
    "json that holds a report": b'{"kept": %s}' % (FIXTURES / "report-0.2.0.json").read_bytes(),
    "two reports in one log": (FIXTURES / "report-0.2.0.json").read_bytes() * 2,
    "deep json": b'{"results": ' + b"[" * 100_000,
    "pytest's junit": b'<?xml version="1.0"?>\n<testsuites name="pytest tests"></testsuites>',
    "home page": b"<!doctype html><html><title>tcpreduce conformance</title></html>",
    "notes above a report": f"# Notes\n\n{A_MARKDOWN_REPORT}".encode(),
    "notes below a report": f"{A_MARKDOWN_REPORT}\n- ask about the count\n".encode(),
    "weights": b"PK\x03\x04\xff\xfeweights",
    "zeros": bytes(64),
    "capture": b"\xd4\xc3\xb2\xa1\x02\x00\x04\x00",
}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kinds_that_replace(content):
    Path("file").write_bytes(content)
    kinds = set(KINDS)
    for name, kind in KINDS.items():
        try:
            require_replaceable(Path("file"), kind)
        except NoVerdictError:
            kinds.remove(name)
    return kinds


@pytest.mark.parametrize(
    "words",
    [
        *(["run", f"--{name}"] for name in RENDERERS),
        ["run", "reference", "--write-known-failures"],
        ["interop", "--junit"],
        ["soak", "--html"],
        ["decode", "job.pcap", "--markdown"],
        ["bench", "--json"],
        ["vectors"],
    ],
    ids=" ".join,
)
def test_every_command_refuses_a_file_of_the_users(words):
    Path("README.md").write_bytes(USERS_FILES["notes"])
    assert "README.md" in refusal_of(*words, "README.md")


def test_probe_refuses_a_users_file_and_then_writes_no_report_at_all():
    Path("train.py").write_text("print()\n")
    said = refusal_of("probe", "--json=new", "--html=train.py", "--", "python3", "train.py")
    assert "train.py: it is neither empty nor an earlier HTML report" in said


@pytest.mark.parametrize("content", USERS_FILES.values(), ids=USERS_FILES)
def test_no_kind_of_output_replaces_a_file_of_the_users(content):
    assert kinds_that_replace(content) == set()


@pytest.mark.parametrize("content", [b"", b"\n", b"\xef\xbb\xbf\r\n"])
def test_any_output_replaces_an_empty_file(content):
    assert kinds_that_replace(content) == set(KINDS)


@pytest.mark.parametrize(("name", "kind"), STORED.items())
def test_an_output_of_any_release_is_replaced_by_its_own_kind_only(name, kind):
    text = (FIXTURES / name).read_text(encoding="utf-8")
    # git on Windows changes the line ends, and a PowerShell redirect writes UTF-16.
    for content in (text.encode(), text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
        assert kinds_that_replace(content) == {kind}


def test_a_json_report_may_have_been_reformatted():
    report = json.loads((FIXTURES / "report-0.2.0.json").read_text())
    assert kinds_that_replace(json.dumps(report, sort_keys=True).encode()) == {"json"}


def test_all_that_this_release_writes_is_recognised(monkeypatch):
    wire = Wire()
    wire.round(wire.world(3), 3)
    wire.round(wire.world(2, port=1234), 3, result=2)
    outcomes = ["pass", "known-failure", "skipped", "fail", "unsupported", "unexpected-pass"]
    mixed = run_of(*(result(outcome, "should", outcome, note="a note") for outcome in outcomes))
    runs = [mixed, run_of(), interop_run(), unruly_run(), decoded(wire), *INCOMPLETE_RUNS.values()]
    for run in runs:
        for name, render in RENDERERS.items():
            assert kinds_that_replace(render(run).encode()) == {name}, render(run)
    monkeypatch.setattr(markdown, "MOST_BYTES", 500)
    assert kinds_that_replace(markdown.render(mixed).encode()) == {"markdown"}
    assert kinds_that_replace(timings.as_json([], "1", "here").encode()) == {"bench"}


def test_a_huge_file_is_refused_without_being_read_whole():
    with Path("model.pt").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(NoVerdictError, match="neither empty nor"):
        require_replaceable(Path("model.pt"), VECTORS)
    Path("model.pt").unlink()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_is_the_file_behind_it(link):
    Path("notes").write_bytes(USERS_FILES["notes"])
    link(Path("link"), "notes")
    assert "neither empty nor" in refusal_of("run", "--json=link")


@pytest.mark.parametrize(
    "words",
    [
        ["--json=new", "--write-known-failures=./new"],
        ["--json=link", "--html=new"],
        ["--json=new", "--json=other"],
    ],
    ids=" ".join,
)
def test_each_output_needs_one_file_of_its_own(words):
    Path("link").symlink_to("new")
    assert "given twice" in refusal_of("run", *words)


def test_devices_and_pipes_are_neither_refused_nor_read():
    os.mkfifo("pipe")
    paths = list(map(Path, ["/dev/null", "/dev/null", "/dev/zero", "/dev/stdout", "pipe"]))
    require_writable(paths)
    for path in paths:
        require_replaceable(path, VECTORS)
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("name", ["mine", "go"])
def test_a_name_is_not_taken_for_the_file_of_a_report(name):
    Path("tcpreduce.toml").write_text("[implementations.mine]\ncommand = 'true'")
    assert f"write {name} --json FILE" in refusal_of("run", "--json", name)


def reporting(**paths):
    options = Namespace(names=["port"], strict=False, seed=0, **dict.fromkeys(RENDERERS) | paths)
    return reported(options, Terminal(io.StringIO()), verbose=False)


def test_a_file_that_appears_during_the_run_is_kept():
    with pytest.raises(NoVerdictError, match="neither empty nor"), reporting(json=Path("adapter")):
        Path("adapter").write_bytes(b"\x7fELF")
    assert Path("adapter").read_bytes() == b"\x7fELF"


def test_the_last_runs_pass_is_gone_before_a_run_can_be_killed():
    path = Path("r.json")
    with reporting(json=path) as run:
        run.results.append(result("pass"))
    assert json.loads(path.read_text())["verdict"] == "pass"
    with reporting(json=path):
        assert json.loads(path.read_text())["verdict"] == "error"


def test_the_shipped_list_is_kept():
    shipped = ROOT / "conformance/implementations/rust-known-failures.txt"
    assert "`run rust`" in refusal_of("run", "reference", "--write-known-failures", shipped)
    assert "is shipped" in refusal_of("run", "rust", "--write-known-failures=builtin:rust")
