"""Recognises the files that any release of the command has written, by their content.

An output may replace only an earlier output of its kind, never a file that the user wrote.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_JUNIT = re.compile(
    r'<\?xml [^>]*>\s*<testsuites name="tcpreduce-conformance".*</testsuites>', re.S
)
_HTML = re.compile(r"<!doctype html>.*? - tcpreduce conformance</title>", re.S)
_MARKDOWN_HEAD = re.compile(r"## \S+ tcpreduce (conformance|interop) of .*\n\n.* in [\d.]+ s; .*")
_FENCED_BLOCK = re.compile(r"^(```+)text\n.*?^\1$", re.M | re.S)
# This matches each line that a report can have outside its fenced blocks. A file with any other
# line has been edited by the user.
_MARKDOWN_LINE = re.compile(
    r"|\|.*\||</?details.*|- (`|<code>|Note: |Since ).*|\*\*(Incomplete|No verdict):\*\*.*"
    r"|### (\S+ (Failure|Warning): .*|Port \d+: .*|Not judged|Known failures|Skipped)"
    r"|Rank \d+ kept the others waiting .*|_This summary is cut short.*"
)


@dataclass(frozen=True)
class OutputKind:
    name: str
    recognises: Callable[[str], object]


def _json_with(text: str, *keys: str) -> Any:
    """Return the text parsed as a JSON object, or None unless it has `schema` and these keys."""
    # The substring search avoids parsing a large data set only to refuse it.
    if all(f'"{key}"' in text for key in keys):
        with suppress(ValueError, RecursionError):
            document = json.loads(text)
            if isinstance(document, dict) and document.keys() >= {"schema", *keys}:
                return document
    return None


def _is_timings(text: str) -> bool:
    rows = (_json_with(text, "results") or {}).get("results")
    return isinstance(rows, list) and all(isinstance(row, dict) and "busbw" in row for row in rows)


def _is_markdown_report(text: str) -> bool:
    if not (head := _MARKDOWN_HEAD.match(text)):
        return False
    lines = _FENCED_BLOCK.sub("", text[head.end() :]).split("\n")
    return all(map(_MARKDOWN_LINE.fullmatch, lines))


# The keys are the names of the reports' flags.
REPORTS = {
    "json": OutputKind(
        "JSON report", lambda text: _json_with(text, "verdict", "adapters", "cases")
    ),
    "junit": OutputKind("JUnit report", _JUNIT.fullmatch),
    "markdown": OutputKind("Markdown report", _is_markdown_report),
    "html": OutputKind("HTML report", lambda text: _HTML.match(text) and text.endswith("</html>")),
}
TIMINGS = OutputKind("output of bench", _is_timings)
VECTORS = OutputKind("file of vectors", lambda text: _json_with(text, "ranks", "frames", "sums"))
