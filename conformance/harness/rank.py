"""Talks to one adapter process: writes its requests, reads its replies and watches its health.

A request returns an `AdapterCall` at once, and the event loop fills in the reply later. An adapter
has at most one pending call. docs/adapters.md describes the protocol.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from conformance.harness.output import (
    LONGEST_REPLY,
    PIPE_CHUNK_BYTES,
    AdapterOutput,
    ReplyLine,
    read_pipe,
)
from conformance.model.events import Excerpt, Exited, Interrupted, Recorder, Request, WrongElement
from conformance.model.violation import Arrays, Check, Kind, Violation, ViolationError, fail
from conformance.spec.arrays import (
    Bits,
    Word,
    differences,
    from_word,
    show,
    show_element,
    to_word,
    words_of,
)
from conformance.system.loop import Loop
from conformance.system.processes import AdapterProcess

PROTOCOL_VERSION = 1
# A runtime may take this many timeouts to start.
START_FACTOR = 6
_DRAIN_READS = 4


class Rank:
    """One adapter process, as a case sees it."""

    def __init__(
        self,
        process: AdapterProcess,
        loop: Loop,
        recorder: Recorder,
        on_log: Callable[[str, str], None] | None = None,
    ) -> None:
        self.process = process
        self.loop = loop
        self.recorder = recorder
        process.log.restart((lambda line: on_log(process.lane, line)) if on_log else None)
        self.output = AdapterOutput(process.log)
        self.pending: AdapterCall | None = None
        self.is_attached = True
        # A case that tests the port's deadline notes its seconds here. Otherwise this stays 0.
        self.deadline = 0.0
        self._last_request: Request | None = None
        self._unsent: list[Word] = []
        self._output_ended = self._is_abandoned = False
        loop.watch(process.output, read=self._read_output)
        loop.watch(process.errors, read=self._read_errors)
        loop.alarms.append(self.check_health)

    @property
    def name(self) -> str:
        return self.process.lane

    @property
    def can_serve(self) -> bool:
        """True if the adapter has answered `hello`, is alive and has kept to the protocol."""
        process = self.process
        is_over = self._output_ended or process.was_killed or process.exit_status() is not None
        is_garbled = self.output.replies or len(self.output.unfinished) > LONGEST_REPLY
        has_input = process.input in process.pipes
        return bool(process.activity.members) and has_input and not (is_over or is_garbled)

    def request(self, verb: str, *arguments: int | str | Bits) -> "AdapterCall":
        assert self.pending is None, "one request at a time"
        # An adapter that dies as it starts is reported by the wait for its greeting.
        if verb != "hello" and self.is_attached:
            self.check_health()
        if verb in ("coordinator", "worker", "close"):
            self.process.may_hold_transport = verb != "close"
        words: list[Word] = [verb.encode()]
        recorded: list[int | str | Excerpt] = []
        for argument in arguments:
            if isinstance(argument, int | str):
                words += [b" ", str(argument).encode()]
                recorded.append(argument)
            else:
                self.loop.allow_for(len(argument))
                words += [b" ", to_word(argument)]
                recorded.append(Excerpt.of(argument))
        request = self._last_request = Request(self.name, verb, tuple(recorded))
        call = self.pending = AdapterCall(self, request)
        if verb != "hello":
            self.recorder.add(request)
        self.output.start_request()
        self._unsent = [*words, b"\n"]
        if sum(map(len, words)) > PIPE_CHUNK_BYTES:
            self.process.widen_pipes(PIPE_CHUNK_BYTES)
        self._write()
        return call

    def hello(self) -> "AdapterCall":
        return self.request("hello", PROTOCOL_VERSION)

    def send(self, peer: int, values: Bits) -> "AdapterCall":
        return self.request("send", peer, values)

    def recv(self, peer: int) -> "AdapterCall":
        return self.request("recv", peer)

    def allreduce(self, values: Bits) -> "AdapterCall":
        return self.request("allreduce", values)

    def offer_deadline(self, milliseconds: int) -> bool:
        """Ask the adapter to set a deadline, and return whether it did. It is free to refuse."""
        setting = self.request("timeout", milliseconds)
        if not self.loop.wait(setting.has_replied):
            raise ViolationError(setting.hang())
        return setting.reply is not None and setting.reply.status == "ok"

    def close(self) -> "AdapterCall":
        return self.request("close")

    def expect_buffer_unchanged(self, values: Bits) -> None:
        call = self.request("buffer")
        call.compare(Arrays(values, call.values()), any_nan=False, check=Check.UNCHANGED_BUFFER)

    def stop_and_continue(self) -> None:
        self.recorder.add(Interrupted(self.name))
        self.process.stop_and_continue()

    def check_for_hidden_exit(self) -> None:
        """Raise if what looks like a hang is an adapter that has died behind a wrapper.

        A wrapper such as `tee | adapter` stays alive until its input ends.
        """
        if self.is_attached and self.process.activity.is_only_wrapper_left():
            self.loop.watch(self.process.input)
            self.process.close_input()
            self._report_exit()

    def check_health(self) -> None:
        """Raise if the adapter has died or broken the adapter protocol."""
        if self.output.replies:
            seen = f"{self.name} also replied {self.output.replies[0].as_event(self.name)}"
            fail(Check.ONE_REPLY, "malformed", "one reply to each request", seen)
        if len(self.output.unfinished) > LONGEST_REPLY:
            seen = f"{self.name} wrote over {LONGEST_REPLY:,} bytes with no line break"
            fail(Check.REPLY_ENDS, "malformed", "a reply line", seen)
        # An exit ends the output, unless a child process keeps the pipe open. Asking for the exit
        # status is slow, so do that only when the loop is quiet.
        if self._output_ended or (self.loop.is_quiet and self.process.exit_status() is not None):
            self._report_exit()

    def drain(self) -> None:
        """Read what is already in the pipes, without waiting."""
        if self._is_abandoned:
            return
        for _ in range(_DRAIN_READS):
            self._read_output()
            self._read_errors()

    def detach(self) -> None:
        """Stop checking this adapter's health, because its exit is expected."""
        if self.is_attached:
            self.loop.alarms.remove(self.check_health)
        self.is_attached = False

    def abandon(self) -> None:
        """Stop watching the process, which is about to be ended or kept for another case."""
        self._is_abandoned = True
        self.detach()
        for fd in self.process.pipes:
            self.loop.watch(fd)

    def _report_exit(self) -> None:
        awaited = self.pending
        self.drain()
        if awaited is not self.pending:
            # The adapter replied before it died. The next request or wait reports the death.
            return
        self.detach()
        self.loop.poll(self.loop.timeout, lambda: self.process.exit_status() is not None)
        exited = Exited(self.name, self.process.exit_status())
        self.recorder.add(exited)
        expected = f"a reply to `{awaited.verb}`" if awaited else "the adapter to go on serving"
        self.drain()
        report = self.process.log.final_report()
        is_cause = report and self.process.is_fault(report) and report.explains_exit(exited.status)
        seen, call = f"{self.name} {exited}", self._last_request
        raise ViolationError(
            Violation(
                Check.ALIVE, "crash", expected, seen, call, report=report if is_cause else None
            )
        )

    def _write(self) -> None:
        try:
            written = os.writev(self.process.input, self._unsent)
            self.loop.note_progress(written)
            while self._unsent and written >= len(self._unsent[0]):
                written -= len(self._unsent.pop(0))
            if written:
                self._unsent[0] = memoryview(self._unsent[0])[written:]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent = []
        self.loop.watch(self.process.input, write=self._write if self._unsent else None)

    def _read_errors(self) -> None:
        self.output.feed_errors(read_pipe(self.loop, self.process.errors) or b"")

    def _read_output(self) -> None:
        chunk = read_pipe(self.loop, self.process.output)
        if chunk == b"":
            self._output_ended = True
        elif chunk:
            self.output.feed(chunk)
            # A growing reply postpones the timeout. A growing log does not.
            if self.output.is_inside_reply:
                self.loop.note_progress(len(chunk))
        if self.pending and self.output.replies:
            reply = self.pending.reply = self.output.replies.popleft()
            if self.pending.verb != "hello":
                self.recorder.add(reply.as_event(self.name, self.pending.verb))
            self.process.is_spent |= _uses_up_process(self.pending.verb, reply)
            self.pending = None


def _uses_up_process(verb: str, reply: ReplyLine) -> bool:
    """Return True if this reply leaves the process unfit for another case.

    A deadline cannot be unset, and a failed `close` may have left the transport open.
    """
    is_ok = reply.status == "ok"
    return (verb == "timeout" and is_ok) or (verb == "close" and not is_ok)


@dataclass
class AdapterCall:
    """A request, and its reply once that has come. Waiting raises if the adapter dies or hangs."""

    rank: Rank
    request: Request
    reply: ReplyLine | None = None

    @property
    def verb(self) -> str:
        return self.request.verb

    def has_replied(self) -> bool:
        return self.reply is not None

    def wait(self, factor: float = 1, check: Check = Check.REPLY) -> ReplyLine:
        self.rank.loop.wait(self.has_replied, factor)
        if self.reply is None:
            self.rank.check_for_hidden_exit()
            raise ViolationError(self.hang(check))
        if self.reply.status == "unsupported":
            self.fail(check, "unsupported", f"`{self.verb}` to be carried out")
        return self.reply

    def succeeds(self) -> bool:
        """Wait for the reply and return whether it is `@ok`, where an error is legal too."""
        return self.wait().status == "ok"

    def expect_ok(self, factor: float = 1) -> ReplyLine:
        reply = self.wait(factor, Check.SUCCESS)
        if reply.status != "ok":
            self.fail(Check.SUCCESS, "error", f"`{self.verb}` to succeed")
        return reply

    def expect_error(self) -> str:
        """Expect an error reply, and return its message."""
        reply = self.wait(check=Check.ERROR)
        if reply.status != "error":
            self.fail(Check.ERROR, "wrong", f"`{self.verb}` to fail")
        return reply.text

    def expect_waiting(self, why: str, seconds: float = 0.002) -> None:
        """Check that the call has no reply once the port is idle.

        Cases do this before they inject a fault, so that a later error must be due to that fault.
        """
        if self.rank.loop.await_idle(seconds, until=self.has_replied):
            kind: Kind = "wrong" if self.succeeds() else "error"
            self.fail(Check.WAITING, kind, f"`{self.verb}` to wait {why}")

    def arrays(self, count: int) -> list[Bits]:
        """Expect a successful reply that holds `count` arrays, and return them."""
        words = words_of(self.expect_ok().rest)
        if len(words) == count:
            with suppress(ValueError):
                return [from_word(word) for word in words]
        self.fail(Check.REPLY_FORM, "malformed", f"`@ok{' VALUES' * count}` for `{self.verb}`")

    def values(self) -> Bits:
        return self.arrays(1)[0]

    def expect_values(self, expected: Bits) -> None:
        self.compare(Arrays(expected, self.values()), any_nan=False)

    def compare(self, arrays: Arrays, *, any_nan: bool, check: Check = Check.VALUES) -> None:
        lane, expected, seen = self.rank.name, arrays.expected, arrays.seen
        if len(seen) != len(expected):
            wanted = f"{len(expected)} elements from `{self.verb}`"
            got = f"{lane} gave {len(seen)}: {show(seen)}"
        elif (wrong := differences(expected, seen, any_nan=any_nan)).size:
            index = int(wrong[0])
            wanted = f"{show_element(expected, index)} as element {index} from `{self.verb}`"
            got = f"{lane} gave {show_element(seen, index)}; {wrong.size} of {len(seen)} differ"
            remark = f"element {index} is {show_element(seen, index)}"
            self.rank.recorder.add(WrongElement(lane, remark))
        else:
            return
        fail(check, "wrong", wanted, got, call=self.request, arrays=arrays)

    def fail(self, check: Check, kind: Kind, expected: str, seen: str = "") -> NoReturn:
        """Raise a violation about this call. `seen` defaults to the call's reply."""
        if not seen and self.reply:
            seen = f"{self.rank.name} replied {self.reply.as_event(self.rank.name, self.verb)}"
        fail(check, kind, expected, seen, call=self.request)

    def hang(self, check: Check = Check.REPLY) -> Violation:
        loop = self.rank.loop
        expected = f"a reply to `{self.verb}`"
        seen = f"{self.rank.name} gave none in {loop.last_wait}"
        output = self.rank.output.state(loop.waited)
        return Violation(check, "hang", expected, seen, self.request, output=output)
