"""Keeps the useful parts of a process's log, in bounded memory.

Two pieces of text are kept. The end is the log's last bytes. The start is the beginning of the last
crash or, if nothing has crashed, of what was logged since the last request. Checkers' reports are
picked out as the log arrives.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from conformance.model.ending import LEAK, CheckerReport
from conformance.system.checkers.scanner import Scanner

STDOUT, STDERR = 0, 1

# The start and the end are each at most this long.
_KEPT_BYTES, _KEPT_LINES = 2048, 20
_LONGEST_LINE = 2**16
# Runtimes and checkers begin a crash report with one of these.
_CRASH = re.compile(
    rb"^(?:panic: |fatal error: |Traceback \(most|Exception in thread |Fatal Python error"
    rb"|thread .{,200} (?:panicked at|has overflowed)|terminate called|# A fatal error"
    rb"|(?:Uncaught )?\w{,40}Error(?: \[\w+\])?: |FATAL ERROR|Unhandled exception|SIG[A-Z]+: "
    rb"|==\d+== ?(?:ERROR|WARNING|Invalid)|WARNING: (?:DATA RACE|ThreadSanitizer))",
    re.MULTILINE,
)


class LiveLines:
    """Passes one stream of a log to a callback, a line at a time."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._unfinished = b""

    def feed(self, chunk: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        for line in lines:
            self._on_line(line.decode(errors="backslashreplace").rstrip("\r").expandtabs())
        if len(self._unfinished) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._unfinished:
            self.feed(b"\n")


class Log:
    def __init__(self) -> None:
        self._scanners = Scanner(), Scanner()
        self._live: list[LiveLines] = []
        self.restart()

    def restart(self, on_line: Callable[[str], None] | None = None) -> None:
        """Forget the text so far, for a new case. Checkers' reports are kept."""
        self.flush()
        self._live = [LiveLines(on_line), LiveLines(on_line)] if on_line else []
        self.size = 0
        self._end = b""
        self._start, self._start_offset, self._start_is_crash = b"", 0, False
        self._has_crash_since_mark, self._is_at_mark = False, True

    def mark(self) -> None:
        """Note that a request is being sent, so that later output counts as that request's."""
        self._has_crash_since_mark, self._is_at_mark = False, True
        for scanner in self._scanners:
            scanner.mark()

    def feed(self, chunk: bytes, stream: int) -> None:
        if not chunk:
            return
        if self._live:
            self._live[stream].feed(chunk)
        self._scanners[stream].feed(chunk)
        self._keep_start(chunk)
        self.size += len(chunk)
        self._end = (self._end + chunk)[-_KEPT_BYTES:]

    def flush(self) -> None:
        for live in self._live:
            live.flush()

    def reports(self) -> list[CheckerReport]:
        """Return one report for each fault.

        Several checkers may report the fault that ends the process, so those reports are merged.
        """
        reports = [report for scanner in self._scanners for report in scanner.reports()]
        if fatal := next((report for report in reports if report.is_fatal), None):
            same = [
                report for report in reports if report.place == fatal.place and report.kind != LEAK
            ]
            # A bare crash, such as SEGV, says less than an earlier report about the same place.
            best = same[0] if fatal.is_abort else fatal
            return [
                replace(best, is_fatal=True),
                *(report for report in reports if report not in same),
            ]
        return reports

    @property
    def is_inside_fatal_report(self) -> bool:
        return any(scanner.is_inside_fatal_report for scanner in self._scanners)

    def final_report(self) -> CheckerReport | None:
        """Return the fatal report, or else the last report since `mark`."""
        fatal = next((report for report in self.reports() if report.is_fatal), None)
        return fatal or self._scanners[STDERR].latest() or self._scanners[STDOUT].latest()

    def excerpt(self) -> str:
        """Return the start and the end as text, with a note wherever bytes are left out."""
        end = b"\n".join(self._end.rstrip().split(b"\n")[-_KEPT_LINES:])
        end_offset = self.size - len(self._end) + len(self._end.rstrip()) - len(end)
        before_end = self._start[: max(end_offset - self._start_offset, 0)]
        start = b"".join(before_end.splitlines(keepends=True)[:_KEPT_LINES])
        first_offset = self._start_offset if start else end_offset
        gap = end_offset - first_offset - len(start)
        if gap:
            start = start.removesuffix(b"\n") + f"\n({gap:,} bytes are left out)\n".encode()
        text = (start + end).decode(errors="backslashreplace").replace("\r\n", "\n")
        return f"({first_offset:,} bytes are left out)\n{text}" if first_offset else text

    def _keep_start(self, chunk: bytes) -> None:
        # A crash's first line may have begun in the previous chunk.
        open_line = self._end.rpartition(b"\n")[2] if not self._is_at_mark else b""
        text = open_line + chunk
        if not self._has_crash_since_mark and (crash := _CRASH.search(text)):
            self._start = text[crash.start() :][:_KEPT_BYTES]
            self._start_offset = self.size - len(open_line) + crash.start()
            self._start_is_crash = self._has_crash_since_mark = True
        elif self._is_at_mark and not self._start_is_crash:
            self._start, self._start_offset = chunk[:_KEPT_BYTES], self.size
        else:
            self._start += chunk[: _KEPT_BYTES - len(self._start)]
        self._is_at_mark = False
