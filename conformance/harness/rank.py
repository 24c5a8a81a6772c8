"""One adapter process as a case sees it: requests go in, and each gives a `Call`."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from conformance.diagnosis.values import diagnose_values
from conformance.harness.output import LONGEST_REPLY, Output, Reply
from conformance.harness.transcript import Transcript
from conformance.model.violation import Kind, Violation, WrongValues
from conformance.spec.arrays import (
    SHOWN,
    Bits,
    differences,
    from_word,
    show,
    show_element,
    to_word,
)
from conformance.system.loop import Loop
from conformance.system.processes import AdapterProcess, fatal_signal

Argument = int | str | Bits
Explain = Callable[[Bits], str | None]

PROTOCOL_VERSION = 1
# A runtime may take this many timeouts to start.
START_FACTOR = 6
_FLOOD_BYTES = 2**20
_CHUNK = 2**18


class Rank:
    def __init__(
        self, name: str, process: AdapterProcess, loop: Loop, transcript: Transcript
    ) -> None:
        self.name = name
        self.process = process
        self.loop = loop
        self.transcript = transcript
        self.output = Output()
        self.pending: Call | None = None
        self.is_attached = True
        self._unsent = memoryview(b"")
        self._output_ended = False
        loop.watch(process.output, read=self._read_output)
        loop.watch(process.errors, read=self._read_errors)
        loop.alarms.append(self.check_health)

    def request(self, verb: str, *arguments: Argument) -> "Call":
        assert self.pending is None, "one request at a time"
        # An adapter that dies as it starts is reported by the wait for its greeting.
        if verb != "hello":
            self.check_health()
        words, shown = [verb.encode()], [verb]
        for argument in arguments:
            if isinstance(argument, int | str):
                words += [b" ", str(argument).encode()]
                shown.append(str(argument))
            else:
                self.loop.allow_for(len(argument))
                words += [b" ", to_word(argument)]
                shown.append(show(argument))
        call = self.pending = Call(self, verb)
        if verb != "hello":
            self.transcript.add(f"{self.name} is asked", " ".join(shown))
        self._unsent = memoryview(b"".join([*words, b"\n"]))
        if len(self._unsent) > _CHUNK:
            self.process.widen_pipes(_CHUNK)
        self._write()
        return call

    def hello(self) -> "Call":
        return self.request("hello", PROTOCOL_VERSION)

    def send(self, peer: int, values: Bits) -> "Call":
        return self.request("send", peer, values)

    def recv(self, peer: int) -> "Call":
        return self.request("recv", peer)

    def allreduce(self, values: Bits) -> "Call":
        return self.request("allreduce", values)

    def close(self) -> "Call":
        return self.request("close")

    def expect_buffer_unchanged(self, values: Bits) -> None:
        def explain(seen: Bits) -> str | None:
            is_that_buffer = len(seen) == len(values)
            return (
                "the caller's buffer is written before the round has succeeded"
                if is_that_buffer
                else None
            )

        self.request("buffer").expect_values(values, explain=explain)

    def check_health(self) -> None:
        """Raise if the adapter has died or broken the adapter protocol."""
        if self.output.replies:
            seen = f"{self.name} also replied {self.output.replies[0]}"
            diagnosis = "the adapter replies more than once to a request"
            raise Violation("malformed", "one reply to each request", seen, diagnosis)
        if len(self.output.unfinished) > LONGEST_REPLY:
            seen = f"{self.name} wrote over {LONGEST_REPLY:,} bytes with no line break"
            raise Violation("malformed", "a reply line", seen, "the adapter's reply never ends")
        # Only a child that keeps the pipe open hides an exit, and asking is slow.
        if self._output_ended or (self.loop.is_quiet and self.process.exit_status() is not None):
            self._report_exit()

    def drain(self) -> None:
        """Take in what is already in the pipes."""
        for _ in range(4):
            self._read_output()
            self._read_errors()

    def detach(self) -> None:
        """Stop judging this adapter's health; its exit is expected."""
        if self.is_attached:
            self.loop.alarms.remove(self.check_health)
        self.is_attached = False

    def _report_exit(self) -> None:
        awaited = self.pending
        self.drain()
        if awaited is not self.pending:
            # It replied before it died; the next request or wait reports the death.
            return
        self.detach()
        self.loop.poll(self.loop.timeout, lambda: self.process.exit_status() is not None)
        status = self.process.exit_status()
        diagnosis = None
        if status is None:
            fate = "closed its standard output"
        elif signal_name := fatal_signal(status):
            diagnosis = f"killed by {signal_name}"
            fate = f"was {diagnosis}"
        else:
            fate = f"exited with status {status}"
        expected = f"a reply to `{awaited.verb}`" if awaited else "the adapter to go on serving"
        raise Violation("crash", expected, f"{self.name} {fate}", diagnosis)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self.process.input, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        self.loop.watch(self.process.input, write=self._write if self._unsent else None)

    def _read(self, fd: int) -> bytes | None:
        try:
            chunk = os.read(fd, _CHUNK)
        except BlockingIOError:
            return None
        if not chunk:
            self.loop.watch(fd)
        return chunk

    def _read_errors(self) -> None:
        self.output.log(self._read(self.process.errors) or b"")

    def _read_output(self) -> None:
        chunk = self._read(self.process.output)
        if chunk == b"":
            self._output_ended = True
        elif chunk:
            self.output.feed(chunk)
        if self.pending and self.output.replies:
            reply = self.pending.reply = self.output.replies.popleft()
            if self.pending.verb != "hello":
                self.transcript.add(f"{self.name} replies", _decoded(self.pending.verb, reply))
            self.pending = None


@dataclass
class Call:
    """A request, and its reply once that has come. A crash or a hang is never a reply."""

    rank: Rank
    verb: str
    reply: Reply | None = None

    def wait(self, factor: float = 1) -> Reply:
        if not self.rank.loop.wait(lambda: self.reply, factor):
            raise self.hang()
        assert self.reply is not None
        if self.reply.status == "unsupported":
            seen = f"{self.rank.name} replied @unsupported"
            raise Violation("unsupported", f"`{self.verb}` to be carried out", seen)
        return self.reply

    def succeeds(self) -> bool:
        """For a call that may legally go either way."""
        return self.wait().status == "ok"

    def expect_ok(self, factor: float = 1) -> Reply:
        reply = self.wait(factor)
        if reply.status != "ok":
            raise Violation("error", f"`{self.verb}` to succeed", self._replied())
        return reply

    def expect_error(self) -> str:
        """Expect an error reply, and return its message."""
        reply = self.wait()
        if reply.status != "error":
            raise Violation("wrong", f"`{self.verb}` to fail", self._replied())
        return reply.text

    def expect_waiting(self, why: str, seconds: float = 0.002) -> None:
        """No reply may come yet, so that a later one is for the right reason."""
        if self.rank.loop.pause(seconds, until=lambda: self.reply):
            kind: Kind = "wrong" if self.succeeds() else "error"
            raise Violation(kind, f"`{self.verb}` to wait {why}", self._replied())

    def arrays(self, count: int) -> list[Bits]:
        words = self.expect_ok().rest.split(b" ")
        try:
            if len(words) == count:
                return [from_word(word) for word in words]
        except ValueError:
            pass
        expected = f"`@ok{' VALUES' * count}` for `{self.verb}`"
        raise Violation("malformed", expected, self._replied())

    def values(self) -> Bits:
        return self.arrays(1)[0]

    def expect_values(
        self, expected: Bits, *, any_nan: bool = False, explain: Explain | None = None
    ) -> None:
        self.compare(expected, self.values(), any_nan=any_nan, explain=explain)

    def compare(
        self, expected: Bits, seen: Bits, *, any_nan: bool, explain: Explain | None = None
    ) -> None:
        who = self.rank.name
        if len(seen) != len(expected):
            wanted = f"{len(expected)} elements from `{self.verb}`"
            got = f"{who} gave {len(seen)}: {show(seen)}"
        elif (wrong := differences(expected, seen, any_nan=any_nan)).size:
            index = int(wrong[0])
            wanted = f"{show_element(expected, index)} as element {index} from `{self.verb}`"
            got = f"{who} gave {show_element(seen, index)}; {wrong.size} of {len(seen)} differ"
            self.rank.transcript.add("", f"^^ element {index} is {show_element(seen, index)}")
        else:
            return
        diagnosis = explain(seen) if explain else diagnose_values(expected, seen)
        raise WrongValues(wanted, got, diagnosis)

    def hang(self) -> Violation:
        output = self.rank.output
        seen = f"{self.rank.name} gave none in {self.rank.loop.last_wait}"
        diagnosis = None
        if output.unfinished_log_bytes > _FLOOD_BYTES:
            diagnosis = "the adapter writes an endless line instead of a reply"
        elif output.logged_bytes > _FLOOD_BYTES * self.rank.loop.waited + _FLOOD_BYTES:
            diagnosis = "the adapter floods its log instead of replying"
        elif output.unfinished.startswith(b"@"):
            diagnosis = "the adapter's reply is not finished and flushed"
        return Violation("hang", f"a reply to `{self.verb}`", seen, diagnosis)

    def _replied(self) -> str:
        assert self.reply is not None
        return f"{self.rank.name} replied {_decoded(self.verb, self.reply)}"


def _decoded(verb: str, reply: Reply) -> str:
    """The reply for a reader: arrays as numbers."""
    if reply.status == "ok" and verb in ("recv", "allreduce", "aggregate", "buffer"):
        with suppress(ValueError):
            return f"@ok {show(from_word(reply.rest[: 8 * SHOWN]), len(reply.rest) // 8)}"
    return str(reply)
