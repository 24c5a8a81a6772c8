"""Tests the Markdown report, as a CommonMark parser with tables reads it."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from conformance.reports import markdown
from tests.suite.fixtures.report_runs import (
    INCOMPLETE_RUNS,
    UNRULY_SHOWN,
    interop_run,
    result,
    run_of,
    unruly_run,
)


def page(run):
    html = MarkdownIt("commonmark").enable("table").render(markdown.render(run))
    return ElementTree.fromstring(f"<body>{html.replace('<details open>', '<details>')}</body>")


def texts(element, path):
    return ["".join(found.itertext()) for found in element.findall(path)]


def rows(table):
    return [texts(row, "*") for row in table.iter("tr")]


def test_a_pass_gives_the_verdict_and_the_groups():
    shown = page(run_of(result("pass"), result("pass", variant="two")))
    assert texts(shown, "h2") == ["✅ tcpreduce conformance of port: PASS"]
    assert rows(shown.find("table"))[1:] == [["frame", "✅ 2/2", "-", ""]]
    assert not texts(shown, "h3")


def test_each_cause_comes_once_with_its_evidence_and_failures_first():
    alike = [
        result("fail", variant=variant, diagnosis="swapped", rerun=f"again {variant}")
        for variant in "ab"
    ]
    shown = page(run_of(result("fail", "should", diagnosis="slow"), *alike))
    assert texts(shown, "h3") == ["❌ Failure: swapped", "⚠️ Warning: slow"]
    assert texts(shown, "details/summary")[0] == "2 cases of frame.count-little-endian"
    assert "again a" in texts(shown, "details/pre")[0]


def test_the_matrix_names_the_side_at_fault():
    failed = "❌ fail: bad as worker"
    assert rows(page(interop_run()).find("table"))[1:] == [
        ["good", "✅ pass", failed, failed],
        ["bad", "✅ pass", failed, failed],
    ]


def test_known_failures_and_skips_give_their_reasons():
    shown = page(run_of(result("known-failure"), result("skipped", message="no IPv6")))
    assert texts(shown, "h3") == ["Known failures", "Skipped"]
    reasons = [rows(table)[1][2] for table in shown.findall("table")[1:]]
    assert reasons == ["why one is known-failure", "no IPv6"]


def test_a_run_without_a_verdict_says_why():
    shown = page(run_of(error="cannot start\nhint: build it", total=5))
    assert texts(shown, "p")[0].startswith("no case ran")
    assert texts(shown, "h2")[0].endswith("NO VERDICT (incomplete)")
    assert texts(shown, "pre") == ["cannot start\nhint: build it\n"]


@pytest.mark.parametrize("run", INCOMPLETE_RUNS.values(), ids=INCOMPLETE_RUNS)
def test_an_incomplete_run_is_marked(run):
    assert texts(page(run), "h2")[0].endswith("(incomplete)")


def test_an_adapters_text_stays_text():
    shown = page(unruly_run())
    assert not {"script", "img", "a", "h1"} & {element.tag for element in shown.iter()}
    assert not shown.findall(".//code/*")
    assert texts(shown, "pre") == [f"{UNRULY_SHOWN}\n"]
    on_one_line = UNRULY_SHOWN.replace("\n", "\\n")
    assert texts(shown, "h2/code") == texts(shown, "h3/code") == [on_one_line]
    assert rows(shown.find("table"))[0][1:] == ["good", on_one_line, "mixed"]


@pytest.mark.parametrize("text", ["a|b", "a\\|b", "`a`", "a\\", "<b>a</b>", "*a* &lt;", " "])
def test_a_table_cell_keeps_its_text(text):
    table = page(run_of(result("skipped", message=text))).findall("table")[-1]
    assert rows(table)[1][2] == text


def test_long_evidence_is_cut_but_keeps_the_rerun_command():
    case = result("fail", log="\n".join(["x" * 2000] * 500), rerun="again")
    [evidence] = texts(page(run_of(case)), "details/pre")
    assert "more lines)" in evidence
    assert evidence.endswith("again\n")


def test_any_number_of_causes_fits_a_job_summary():
    log = "\n".join(["😀" * 500] * 20)
    run = run_of(
        *(
            result("fail", variant=f"v{number}", diagnosis=f"d{number}", log=log)
            for number in range(40)
        )
    )
    assert len(markdown.render(run).encode()) <= markdown.MOST_BYTES < 2**20 / 4
    shown = page(run)
    assert texts(shown, "h3")[0] == "❌ Failure: d0"
    assert "cut short" in texts(shown, "p")[-1]
