"""Separates an adapter's output into replies and log, in bounded memory.

A reply is a line of standard output that starts with `@ok`, `@error` or `@unsupported`. Every other
line, and all of standard error, is log. A line is buffered only while it could be a reply.
"""

import os
import re
from collections import deque
from dataclasses import dataclass

from conformance.model.events import KEPT_REPLY_BYTES, Reply
from conformance.model.violation import OutputState
from conformance.spec.rules import MAX_ELEMENTS
from conformance.system.log import STDERR, STDOUT, Log
from conformance.system.loop import Loop

# The longest legal reply holds two arrays, at 8 hex digits for each element.
LONGEST_REPLY = 2 * 8 * MAX_ELEMENTS + 1024
_REPLY_START = re.compile(rb"^@(ok|error|unsupported)(?= |\r?\n)", re.MULTILINE)
_REPLY_ANYWHERE = re.compile(rb"@(?:ok|error|unsupported)[ \r\n]")
_LONGEST_START = len(b"@unsupported\r\n")
PIPE_CHUNK_BYTES = 2**18


def read_pipe(loop: Loop, fd: int) -> bytes | None:
    """Read without blocking. Return None if the pipe is empty, and stop watching it at its end."""
    try:
        chunk = os.read(fd, PIPE_CHUNK_BYTES)
    except BlockingIOError:
        return None
    if not chunk:
        loop.watch(fd)
    return chunk


@dataclass(frozen=True)
class ReplyLine:
    status: str
    rest: bytes

    @property
    def text(self) -> str:
        return self.rest.decode(errors="backslashreplace")

    def as_event(self, lane: str, verb: str = "") -> Reply:
        return Reply(lane, verb, self.status, self.rest[:KEPT_REPLY_BYTES], len(self.rest))


class AdapterOutput:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.replies: deque[ReplyLine] = deque()
        # The current line of standard output, while it could still be a reply.
        self.unfinished = bytearray()
        # The length of the current line if it has proved to be log, and otherwise 0.
        self.unfinished_log_bytes = 0
        self.start_request()

    def start_request(self) -> None:
        """Reset the evidence that `state` returns, so that it concerns only the new request."""
        self.log.mark()
        self._stdout_start = self._stdout_tail = b""
        self._has_reply_inside_line = self._has_reply_on_stderr = False

    @property
    def is_inside_reply(self) -> bool:
        return bool(_REPLY_START.match(self.unfinished[:_LONGEST_START]))

    def state(self, seconds: float) -> OutputState:
        """Return the evidence about a reply that has not come after this many seconds."""
        return OutputState(
            self._stdout_start,
            bytes(self.unfinished[:_LONGEST_START]),
            len(self.unfinished) + self.unfinished_log_bytes,
            self.log.size,
            seconds,
            self._has_reply_inside_line,
            self._has_reply_on_stderr,
        )

    def feed_errors(self, chunk: bytes) -> None:
        self._has_reply_on_stderr |= bool(_REPLY_START.search(chunk))
        self.log.feed(chunk, STDERR)

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of standard output."""
        self._stdout_start += chunk[: _LONGEST_START - len(self._stdout_start)]
        if self.unfinished_log_bytes:
            rest_of_line, line_break, chunk = chunk.partition(b"\n")
            self._log_stdout(rest_of_line + line_break)
            self.unfinished_log_bytes += len(rest_of_line)
            if not line_break:
                return
            self.unfinished_log_bytes = 0
        lines, line_break, start_of_next = chunk.rpartition(b"\n")
        if line_break:
            self.unfinished += lines + line_break
            self._split_lines(self.unfinished)
            self.unfinished.clear()
        if len(self.unfinished) <= LONGEST_REPLY:
            self.unfinished += start_of_next
        start = self.unfinished[:_LONGEST_START]
        if len(start) == _LONGEST_START and not _REPLY_START.match(start):
            self._log_stdout(bytes(self.unfinished))
            self.unfinished_log_bytes = len(self.unfinished)
            self.unfinished.clear()

    def _log_stdout(self, chunk: bytes) -> None:
        if chunk:
            # Include the end of the previous chunk, since a reply's first word may span both.
            text = self._stdout_tail + chunk
            self._has_reply_inside_line |= bool(_REPLY_ANYWHERE.search(text))
            self._stdout_tail = text[-_LONGEST_START:]
            self.log.feed(chunk, STDOUT)

    def _split_lines(self, lines: bytearray) -> None:
        """Queue the replies among these complete lines, and log the other lines."""
        position = 0
        while start := _REPLY_START.search(lines, position):
            self._log_stdout(bytes(lines[position : start.start()]))
            position = lines.index(b"\n", start.end()) + 1
            # A line may be 64 MiB, so it is copied only once.
            rest = bytes(memoryview(lines)[start.end() + 1 : position - 1]).rstrip(b" \r")
            self.replies.append(ReplyLine(start[1].decode(), rest))
        self._log_stdout(bytes(lines[position:]))
