"""An adapter's output, sorted into replies and log in bounded memory."""

import re
from collections import deque
from dataclasses import dataclass

from conformance.spec.rules import MAX_ELEMENTS

# The longest legal reply holds two arrays.
LONGEST_REPLY = 2 * 8 * MAX_ELEMENTS + 1024
_KEPT_LOG_BYTES = 2048
_KEPT_LOG_LINES = 20
_REPLY_START = re.compile(rb"^@(ok|error|unsupported)(?= |\r?\n)", re.MULTILINE)
_LONGEST_START = len(b"@unsupported\r\n")


@dataclass(frozen=True)
class Reply:
    status: str
    rest: bytes

    @property
    def text(self) -> str:
        return self.rest.decode(errors="backslashreplace")

    def __str__(self) -> str:
        shown = self.rest[:160].decode(errors="backslashreplace")
        return f"@{self.status} {shown}{'...' if len(self.rest) > 160 else ''}".rstrip()


class Output:
    def __init__(self) -> None:
        self.replies: deque[Reply] = deque()
        self.logged_bytes = 0
        # Standard output since its last line break.
        self.unfinished = bytearray()
        self.unfinished_log_bytes = 0
        self._log = b""

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of standard output."""
        if self.unfinished_log_bytes:
            rest_of_line, line_break, chunk = chunk.partition(b"\n")
            self.log(rest_of_line + line_break)
            self.unfinished_log_bytes += len(rest_of_line)
            if not line_break:
                return
            self.unfinished_log_bytes = 0
        lines, line_break, start_of_next = chunk.rpartition(b"\n")
        if line_break:
            self.unfinished += lines + line_break
            self._sort(self.unfinished)
            self.unfinished.clear()
        if len(self.unfinished) <= LONGEST_REPLY:
            self.unfinished += start_of_next
        start = self.unfinished[:_LONGEST_START]
        if len(start) == _LONGEST_START and not _REPLY_START.match(start):
            self.log(bytes(self.unfinished))
            self.unfinished_log_bytes = len(self.unfinished)
            self.unfinished.clear()

    def log(self, chunk: bytes) -> None:
        self.logged_bytes += len(chunk)
        self._log = (self._log + chunk)[-_KEPT_LOG_BYTES:]

    def log_tail(self) -> str:
        lines = self._log.decode(errors="backslashreplace").rstrip().split("\n")
        kept = "\n".join(line.rstrip("\r") for line in lines[-_KEPT_LOG_LINES:])
        if self.logged_bytes > len(self._log) or len(lines) > _KEPT_LOG_LINES:
            return f"(the end of {self.logged_bytes:,} bytes)\n{kept}"
        return kept

    def _sort(self, lines: bytearray) -> None:
        position = 0
        while start := _REPLY_START.search(lines, position):
            self.log(bytes(lines[position : start.start()]))
            position = lines.index(b"\n", start.end()) + 1
            # A line may be 64 MiB, so it is copied only once.
            rest = bytes(memoryview(lines)[start.end() + 1 : position - 1]).rstrip(b" \r")
            self.replies.append(Reply(start[1].decode(), rest))
        self.log(bytes(lines[position:]))
