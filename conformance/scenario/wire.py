"""Checks the bytes that a real rank writes on one connection.

When a call begins, the rank *owes* each message that the call writes. What arrives is matched
against those messages in order. An error *releases* the messages that are owed so far: they need
not arrive, but any part that does arrive must be right.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from conformance.harness.expect import (
    expect_at_most,
    expect_frame,
    expect_no_whole_frame,
    expect_rank,
    expect_silence,
)
from conformance.harness.rank import AdapterCall
from conformance.model.violation import Check, ViolationError
from conformance.network.receiver import Receiver
from conformance.scenario.model import Model
from conformance.scenario.streams import ModelMessage, PendingCall, Sum
from conformance.scenario.verdicts import STALE_ROUND, rule_of, rule_of_delivery
from conformance.spec.arrays import differences
from conformance.spec.oracle import payload_values, u32
from conformance.spec.rules import RULES

_RULES_OF_CHECKS = {
    Check.ANNOUNCEMENT: "join.rank-little-endian",
    Check.SILENCE: "frame.no-extra-bytes",
    Check.NO_FRAME: "mismatch.no-result",
}


@dataclass(eq=False, slots=True)
class _OwedMessage:
    message: ModelMessage
    pending: PendingCall
    call: AdapterCall
    is_released: bool = False

    @property
    def has_failed(self) -> bool:
        return self.call.reply is not None and self.call.reply.status != "ok"

    @property
    def exists(self) -> bool:
        """False if the message is the result of a round that lacks a worker's values."""
        return not isinstance(self.message.content, Sum) or self.message.content.exists

    @property
    def header(self) -> bytes:
        content = self.message.content
        return u32(content if isinstance(content, int) else self.message.length)


class Wire:
    """The messages that a real rank owes on one connection, and the receiver that gets them."""

    def __init__(self, receiver: Receiver, model: Model) -> None:
        self.receiver = receiver
        self._model = model
        self._owed: deque[_OwedMessage] = deque()

    def owe(self, message: ModelMessage, pending: PendingCall, call: AdapterCall) -> None:
        self._owed.append(_OwedMessage(message, pending, call))

    def release(self) -> None:
        """Allow the messages that are owed so far never to arrive."""
        for owed in reversed(self._owed):
            if owed.is_released:
                break
            owed.is_released = True

    @property
    def is_clear(self) -> bool:
        return not self._owed

    @property
    def is_awaited(self) -> bool:
        """True if a frame must arrive with no further step of the scenario."""
        owed = self._first_required()
        # A port that queues its writes may reply before the model counts the frame as written. The
        # reply promises the frame too.
        if not (owed and (owed.message.written or owed.call.reply) and owed.exists):
            return False
        return rule_of_delivery(self._model, owed.pending, owed.message) is not None

    def _first_required(self) -> _OwedMessage | None:
        return next((owed for owed in self._owed if not owed.is_released), None)

    def has_news(self) -> bool:
        """True if a whole message has arrived, or bytes that do not start like the next one."""
        inbox = self.receiver.inbox
        if not (inbox and self._owed):
            return bool(inbox)
        first = self._owed[0]
        return len(inbox) >= first.message.size or not first.header.startswith(inbox[:4])

    def check(self) -> None:
        """Check and consume each message that has arrived whole, without waiting."""
        while self.has_news():
            if self._owed and self._owed[0].has_failed and self._was_withdrawn(self._owed[0]):
                self._owed.popleft()
            else:
                self._take(self._owed[0] if self._owed else None)

    def report_missing(self) -> None:
        """Raise the violation for an awaited frame that has not arrived."""
        owed = self._first_required()
        assert owed is not None
        with self._blaming(owed, rule_of_delivery(self._model, owed.pending, owed.message)):
            expect_frame(self.receiver, owed.message.bits, has_waited=True)

    def check_leftover(self) -> None:
        """Check that any partial message at the end of a world is right so far."""
        self.receiver.receive()
        self.check()
        if not self.receiver.inbox:
            return
        for owed in self._owed:
            if self._starts_like(owed):
                return
            if not owed.has_failed:
                break
        with self._blaming(self._owed[0]):
            expect_at_most(self.receiver, self._owed[0].message.data)

    def _was_withdrawn(self, owed: _OwedMessage) -> bool:
        """True if the port has left out a failed call's frame, so that other bytes come next."""
        if owed.exists and len(self._owed) > 1:
            return not self._starts_like(owed)
        return len(self._owed) > 1 or not owed.header.startswith(self.receiver.inbox[:4])

    def _starts_like(self, owed: _OwedMessage) -> bool:
        start = bytes(self.receiver.inbox[: owed.message.size])
        if not owed.header.startswith(start[:4]):
            return False
        if not owed.exists or len(start) < 8:
            return True
        seen = payload_values(start[4 : len(start) // 4 * 4])
        expected = owed.message.bits[: len(seen)]
        return not differences(expected, seen, any_nan=owed.message.is_of_round).size

    def _take(self, owed: _OwedMessage | None) -> None:
        with self._blaming(owed):
            if owed is None:
                expect_silence(self.receiver)
            elif isinstance(content := owed.message.content, int):
                expect_rank(self.receiver, content)
            elif owed.exists:
                expect_frame(
                    self.receiver,
                    owed.message.bits,
                    any_nan=owed.message.is_of_round,
                    addends=content.addends if isinstance(content, Sum) else (),
                )
            else:
                expect_no_whole_frame(self.receiver)
                expect_at_most(self.receiver, owed.header)
        if self._owed:
            self._owed.popleft()

    @contextmanager
    def _blaming(self, owed: _OwedMessage | None, rule: str | None = None) -> Iterator[None]:
        """Add the broken rule and the call's line to a violation that is raised in the block."""
        try:
            yield
        except ViolationError as error:
            violation = error.violation
            own_rule = rule_of(self._model, owed.pending) if owed else ""
            if own_rule != STALE_ROUND:
                own_rule = _RULES_OF_CHECKS.get(violation.check, own_rule)
            if owed and not self._model.is_scripted:
                violation = replace(violation, call=owed.call.request)
            line = owed.pending.line if owed else 0
            raise ViolationError(
                replace(violation, rule=RULES[rule or own_rule], line=line)
            ) from None
