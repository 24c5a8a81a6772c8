"""Checking the bytes that a real rank writes on one connection."""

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
class _Owed:
    message: ModelMessage
    pending: PendingCall
    call: AdapterCall
    # True once an error has been reported since its call began. It may then never arrive.
    is_released: bool = False

    @property
    def has_failed(self) -> bool:
        return self.call.reply is not None and self.call.reply.status != "ok"

    @property
    def exists(self) -> bool:
        """False for the result of a round that lacks a worker's values."""
        return not isinstance(self.message.content, Sum) or self.message.content.exists

    @property
    def header(self) -> bytes:
        content = self.message.content
        return u32(content if isinstance(content, int) else self.message.length)


class Wire:
    """Whatever goes wrong, a rank writes nothing but the start of the right bytes."""

    def __init__(self, receiver: Receiver, model: Model) -> None:
        self.receiver = receiver
        self._model = model
        self._owed: deque[_Owed] = deque()

    def owe(self, message: ModelMessage, pending: PendingCall, call: AdapterCall) -> None:
        self._owed.append(_Owed(message, pending, call))

    def release(self) -> None:
        """After an error, the frames so far need not arrive."""
        for owed in reversed(self._owed):
            if owed.is_released:
                break
            owed.is_released = True

    @property
    def is_clear(self) -> bool:
        return not self._owed

    @property
    def is_awaited(self) -> bool:
        """True if a frame must arrive with no further step of the script."""
        owed = self._first_required()
        # A port that queues its writes may be ahead of the model. Its success is a promise too.
        if not (owed and (owed.message.written or owed.call.reply) and owed.exists):
            return False
        return rule_of_delivery(self._model, owed.pending, owed.message) is not None

    def _first_required(self) -> _Owed | None:
        return next((owed for owed in self._owed if not owed.is_released), None)

    def has_news(self) -> bool:
        """Whether `check` has something to decide."""
        inbox = self.receiver.inbox
        if not (inbox and self._owed):
            return bool(inbox)
        first = self._owed[0]
        return len(inbox) >= first.message.size or not first.header.startswith(inbox[:4])

    def check(self) -> None:
        """Take each message that has arrived whole. It does not wait."""
        while self.has_news():
            if self._owed and self._owed[0].has_failed and self._was_withdrawn(self._owed[0]):
                self._owed.popleft()
            else:
                self._take(self._owed[0] if self._owed else None)

    def report_missing(self) -> None:
        """For an awaited frame that has not come."""
        owed = self._first_required()
        assert owed is not None
        with self._blaming(owed, rule_of_delivery(self._model, owed.pending, owed.message)):
            expect_frame(self.receiver, owed.message.bits, has_waited=True)

    def check_leftover(self) -> None:
        """At the end, part of a message may have arrived. It must be right so far."""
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

    def _was_withdrawn(self, owed: _Owed) -> bool:
        """A failed call's frame may be missing altogether, and a later one stand in its place."""
        if owed.exists and len(self._owed) > 1:
            return not self._starts_like(owed)
        return len(self._owed) > 1 or not owed.header.startswith(self.receiver.inbox[:4])

    def _starts_like(self, owed: _Owed) -> bool:
        start = bytes(self.receiver.inbox[: owed.message.size])
        if not owed.header.startswith(start[:4]):
            return False
        if not owed.exists or len(start) < 8:
            return True
        seen = payload_values(start[4 : len(start) // 4 * 4])
        expected = owed.message.bits[: len(seen)]
        return not differences(expected, seen, any_nan=owed.message.is_of_round).size

    def _take(self, owed: _Owed | None) -> None:
        try:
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
        except ViolationError:
            with self._blaming(owed):
                raise
        if self._owed:
            self._owed.popleft()

    @contextmanager
    def _blaming(self, owed: _Owed | None, rule: str | None = None) -> Iterator[None]:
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
