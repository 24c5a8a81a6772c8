"""A process's log, in bounded memory: its end, the start of any crash, and checkers' reports."""

import re
from collections.abc import Callable
from dataclasses import replace

from conformance.model.ending import LEAK, CheckerReport
from conformance.system.checkers.scanner import Scanner

STDOUT, STDERR = 0, 1

# Each of the two parts that are kept is at most this long.
_KEPT_BYTES, _KEPT_LINES = 2048, 20
_LONGEST_LINE = 2**16
# How runtimes and checkers begin their last words.
_CRASH = re.compile(
    rb"^(?:panic: |fatal error: |Traceback \(most|Exception in thread |Fatal Python error"
    rb"|thread .{,200} (?:panicked at|has overflowed)|terminate called|# A fatal error"
    rb"|(?:Uncaught )?\w{,40}Error(?: \[\w+\])?: |FATAL ERROR|Unhandled exception|SIG[A-Z]+: "
    rb"|==\d+== ?(?:ERROR|WARNING|Invalid)|WARNING: (?:DATA RACE|ThreadSanitizer))",
    re.MULTILINE,
)


class LiveLines:
    """Passes on one stream of a log, a line at a time."""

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
        """Forget the text so far, for a new case. Checkers' reports stay."""
        self.flush()
        self._live = [LiveLines(on_line), LiveLines(on_line)] if on_line else []
        self.size = 0
        self._end = b""
        # Where the last crash began. Without one, where the log of the last request began.
        self._start, self._start_offset, self._start_is_crash = b"", 0, False
        self._has_crash_since_mark, self._is_at_mark = False, True

    def mark(self) -> None:
        """A request is going out."""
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
        """One for each fault. Several checkers may report the one that ends the process."""
        reports = [report for scanner in self._scanners for report in scanner.reports()]
        if fatal := next((report for report in reports if report.is_fatal), None):
            same = [it for it in reports if it.place == fatal.place and it.kind != LEAK]
            # A report of the signal alone says less than the one before it.
            best = same[0] if fatal.is_abort else fatal
            return [replace(best, is_fatal=True), *(it for it in reports if it not in same)]
        return reports

    @property
    def is_inside_fatal_report(self) -> bool:
        return any(scanner.is_inside_fatal_report for scanner in self._scanners)

    def last_words(self) -> CheckerReport | None:
        """The fatal report, or else the last one since `mark`."""
        fatal = next((report for report in self.reports() if report.is_fatal), None)
        return fatal or self._scanners[STDERR].latest() or self._scanners[STDOUT].latest()

    def excerpt(self) -> str:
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
        # A crash's first line may have begun in the last chunk.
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
