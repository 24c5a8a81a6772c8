"""Telling an earlier output of the command, of any release, from a file of the user's own."""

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
# Every line that a report has outside its fenced blocks. Any other line is the user's addition.
_MARKDOWN_LINE = re.compile(
    r"|\|.*\||</?details.*|- (`|<code>|Note: |Since ).*|\*\*(Incomplete|No verdict):\*\*.*"
    r"|### (\S+ (Failure|Warning): .*|Port \d+: .*|Not judged|Known failures|Skipped)"
    r"|Rank \d+ kept the others waiting .*|_This summary is cut short.*"
)


@dataclass(frozen=True)
class Kind:
    name: str
    recognises: Callable[[str], object]


def _json_with(text: str, *keys: str) -> Any:
    """The text as one of our JSON documents, or None if it lacks one of the keys."""
    # Parsing a large data set only to refuse it would be slow.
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


# By the name of their flag.
REPORTS = {
    "json": Kind("JSON report", lambda text: _json_with(text, "verdict", "adapters", "cases")),
    "junit": Kind("JUnit report", _JUNIT.fullmatch),
    "markdown": Kind("Markdown report", _is_markdown_report),
    "html": Kind("HTML report", lambda text: _HTML.match(text) and text.endswith("</html>")),
}
TIMINGS = Kind("output of bench", _is_timings)
VECTORS = Kind("file of vectors", lambda text: _json_with(text, "ranks", "frames", "sums"))
