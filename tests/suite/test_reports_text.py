"""Tests what all reports share, such as escaping CI commands and naming the Rust source."""

import io
import json
import re

import pytest

from conformance.reports.escaping import printable
from conformance.reports.formats import RENDERERS
from conformance.reports.terminal import Terminal
from tests.command import run_command
from tests.suite.fixtures.report_runs import result, run_of
from tests.suite.test_reports_json import valid_report

COMMANDS = {
    "a ##[warning]x": r"a #\x23[warning]x",
    "###[error]x": r"##\x23[error]x",
    "##vso[task.complete]": r"#\x23vso[task.complete]",
    "##teamcity[buildProblem]": r"#\x23teamcity[buildProblem]",
    "::error::x": r"\x3a:error::x",
    "a\n \u00a0::stop-commands::x": "a\n \u00a0\\x3a:stop-commands::x",
    "\x1b[0Ksection_start:1:x\r": r"\x1b[0Ksection_start\x3a1:x\r",
    "[[ATTACHMENT|secret]]": r"[[ATTACHMENT\x7csecret]]",
}
OBEYED = re.compile(r"##\w*\[|^\s*::.*::|section_start:|\[\[ATTACHMENT\|", re.MULTILINE)
SOURCES = {"rust": {"origin": "yscv-model 0.1.11", "sha256": "5e" * 32}}


def on_a_terminal(run):
    stream = io.StringIO()
    terminal = Terminal(stream)
    terminal.header(run, 5)
    terminal.report(run, verbose=True, stopped_early=False)
    return stream.getvalue()


EVERY_REPORT = pytest.mark.parametrize(
    "render", [on_a_terminal, *RENDERERS.values()], ids=["terminal", *RENDERERS]
)


def commanding_run():
    text = "\n".join(["", *COMMANDS])
    fields = ("message", "expected", "seen", "diagnosis", "log", "rerun", "note")
    return run_of(
        result("fail", **dict.fromkeys(fields, text)),
        result("skipped", message=text),
        error=text,
        greetings={"port": text},
        left_out={"go": text},
        sources={"rust": {"origin": text, "sha256": ""}},
    )


@pytest.mark.parametrize(("text", "shown"), COMMANDS.items())
def test_a_command_is_escaped_once(text, shown):
    assert printable(text) == printable(shown) == shown


@pytest.mark.parametrize("text", ["## Title [x]", "::1 refused", "std::io::Error", "a[0] # b"])
def test_ordinary_text_is_left_alone(text):
    assert printable(text) == text


@EVERY_REPORT
def test_no_command_is_left_in_a_report(render):
    text = render(commanding_run())
    assert "warning]x" in text
    assert not OBEYED.search(text)


def test_json_still_holds_the_exact_text():
    run = commanding_run()
    assert json.loads(RENDERERS["json"](run))["error"] == run.error


def test_no_command_is_left_in_the_output_of_bench(tmp_path):
    (tmp_path / "tcpreduce.toml").write_text(
        "[implementations.p]\ncommand = 'true'\nbuild = 'echo \"##[error]x\"; false'\n"
    )
    finished = run_command(tmp_path, "bench", "p")
    assert r"| #\x23[error]x" in finished.output
    assert not OBEYED.search(finished.output)


@EVERY_REPORT
def test_a_report_names_the_source_and_its_hash(render):
    text = render(run_of(result("pass"), sources=SOURCES))
    assert all(value in text for value in SOURCES["rust"].values())


def test_json_has_sources_only_if_there_are_any():
    assert valid_report(run_of(result("pass"), sources=SOURCES))["sources"] == SOURCES
    assert "sources" not in valid_report(run_of(result("pass")))


def test_a_warning_is_not_counted_as_a_failure():
    warnings = [result("fail", "should", "a"), result("unsupported", "should", "b")]
    run = run_of(result("pass"), *warnings, suite_version="1.2.3", platform="here")
    for text in (on_a_terminal(run), RENDERERS["html"](run), RENDERERS["markdown"](run)):
        assert "2 warning, 1 pass" in text
        assert "tcpreduce 1.2.3 on here" in text
        assert not re.search(r'1 fail|>fail<|"fail"', text)
    run.strict = True
    assert "FAIL: 1 pass, 1 fail, 1 unsupported" in on_a_terminal(run)


@pytest.mark.parametrize("level", ["must", "should"])
def test_a_real_failure_stands_above_a_stale_list_and_hides_no_advice(level):
    stale = result("unexpected-pass", variant="listed")
    run = run_of(stale, result("fail", level, "real"), strict=True)
    stream = io.StringIO()
    Terminal(stream).report(run, verbose=False, stopped_early=False)
    for text in (stream.getvalue(), RENDERERS["markdown"](run), RENDERERS["html"](run)):
        assert text.index("why real is fail") < text.index("why listed is unexpected-pass")


def test_the_terminal_lists_unjudged_rules_only_without_a_failure():
    unjudged = {"sum.float32": "it is not on the wire"}
    assert "not judged" in on_a_terminal(run_of(result("pass"), unjudged=unjudged))
    assert "not judged" not in on_a_terminal(run_of(result("fail"), unjudged=unjudged))
