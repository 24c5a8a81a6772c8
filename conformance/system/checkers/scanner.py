"""Finds checkers' reports in one stream of a log as it arrives, in bounded memory."""

import re

from conformance.model.ending import LEAK, CheckerReport
from conformance.system.checkers.formats import LAST_LINE, has_clue, is_heading, report_of

# This many bytes are kept at each end of a long line, since a heading may follow other text.
_LINE_END = 500
_MOST_LINES = 120
_MOST_FINDINGS = 200
_FATAL_HEADING = re.compile(r"==\d+==(?:ERROR|WARNING): ")
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")


class Scanner:
    def __init__(self) -> None:
        self._unfinished = b""
        # These are the lines so far of the report that is arriving.
        self._lines: list[str] = []
        self._reports: dict[str, CheckerReport] = {}
        self._has_leak = False
        # This is the last complete report that began after `mark`.
        self._latest: CheckerReport | None = None
        self._began_after_mark = False

    def feed(self, chunk: bytes) -> None:
        text, line_break, unfinished = (self._unfinished + chunk).rpartition(b"\n")
        self._unfinished = _shortened(unfinished)
        if line_break and (self._lines or has_clue(text)):
            for line in text.split(b"\n"):
                may_be_heading = has_clue(line)
                if may_be_heading or self._lines:
                    plain = _COLOUR.sub(b"", _shortened(line)).decode(errors="backslashreplace")
                    self._take(plain.rstrip(), may_be_heading)

    def reports(self) -> list[CheckerReport]:
        """Return one report for each finding so far, including a report that is still arriving."""
        reports = dict(self._reports)
        if arriving := self._arriving():
            reports.setdefault(arriving.finding, arriving)
        return list(reports.values())

    @property
    def is_inside_fatal_report(self) -> bool:
        """True if a sanitizer has printed a fatal heading, and has yet to finish the report."""
        return bool(self._lines and _FATAL_HEADING.search(self._lines[0]))

    def mark(self) -> None:
        self._latest, self._began_after_mark = None, False

    def latest(self) -> CheckerReport | None:
        """Return the last report that began after `mark`."""
        return (self._arriving() if self._began_after_mark else None) or self._latest

    def _take(self, line: str, may_be_heading: bool) -> None:
        if may_be_heading and is_heading(line):
            self._close()
            # An indirect leak follows from a direct one, so it counts only if it is the first leak.
            if not (self._has_leak and "Indirect leak of" in line):
                self._lines, self._began_after_mark = [line], True
        elif self._lines:
            self._lines.append(line)
            if len(self._lines) >= _MOST_LINES or LAST_LINE.search(line):
                self._close()

    def _arriving(self) -> CheckerReport | None:
        return report_of(self._lines) if self._lines else None

    def _close(self) -> None:
        if report := self._arriving():
            self._has_leak |= report.kind == LEAK
            if self._began_after_mark:
                self._latest = report
            if len(self._reports) < _MOST_FINDINGS:
                self._reports.setdefault(report.finding, report)
        self._lines = []


def _shortened(line: bytes) -> bytes:
    return line if len(line) <= 2 * _LINE_END else line[:_LINE_END] + b" " + line[-_LINE_END:]
