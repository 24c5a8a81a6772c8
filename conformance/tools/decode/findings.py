"""A finding, which is a fault or a warning in a capture, and the events that show it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from conformance.diagnosis.causes.bursts import Burst
from conformance.model.case import Case
from conformance.model.events import BytesWritten, Event, WrongByte
from conformance.model.results import CaseResult, failure_of
from conformance.model.violation import Check, Violation
from conformance.spec.arrays import show
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.rules import RULES, Rule
from conformance.tools.decode.streams import CapturedFrame

_SHOWN_BYTES = 20


@dataclass(frozen=True)
class Finding:
    rule: Rule
    time: float
    # The ranks that seem to be at fault.
    ranks: list[int]
    expected: str
    seen: str
    events: Iterable[Event]
    diagnosis: str | None = None
    # False for a warning, which is a fault only if an assumption holds: for example, that the
    # frames belong to an all-reduce and not to `send` calls.
    is_certain: bool = True
    # Whether the finding depends on the order of events on different connections.
    needs_clock: bool = False

    @property
    def title(self) -> str:
        return self.diagnosis or self.seen

    def as_result(self, port: int) -> CaseResult:
        seen = f"{self.seen}, at {self.time:.3f} s on port {port}"
        events = sorted(self.events, key=lambda event: event.time)
        violation = Violation(Check.FRAME, "wrong", self.expected, seen, events=tuple(events))
        return replace(
            failure_of(case_of(self.rule.id), violation),
            diagnosis=self.diagnosis,
            at_fault=[lane(rank) for rank in self.ranks],
            is_uncertain=not self.is_certain,
        )


def case_of(rule_id: str) -> Case:
    return Case(RULES[rule_id], "capture", "traffic")


def lane(rank: int) -> str:
    return f"rank {rank}"


def frame_event(sender: int, receiver: int, frame: CapturedFrame) -> Event:
    meaning = f"to rank {receiver}: count {frame.length}, {show(frame.first_values, frame.length)}"
    size = HEADER_BYTES + 4 * frame.length
    return BytesWritten(lane(sender), frame.start, size, meaning, time=frame.began)


def burst_events(
    sender: int, receiver: int, burst: Burst, time: float, due: bytes = b"", meaning: str = ""
) -> list[Event]:
    """Return the events that show a burst, and mark its first byte that differs from `due`."""
    what = f"{burst.size:,} bytes to rank {receiver}"
    events: list[Event] = [BytesWritten(lane(sender), burst.start, burst.size, what, time=time)]
    for at, (right, seen) in enumerate(zip(due, burst.start, strict=False)):
        if seen != right:
            remark = f"byte {at} should be {right:02x} ({meaning})"
            window = burst.start[:_SHOWN_BYTES]
            return [*events, WrongByte(lane(receiver), window, 0, at, remark, time=time)]
    return events
