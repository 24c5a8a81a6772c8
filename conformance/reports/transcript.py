"""A failure's last events in words: the lines of a transcript, and the labels of its picture."""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.model import events
from conformance.model.results import CaseResult
from conformance.spec.arrays import show
from conformance.spec.decoder import Frame

_SHOWN_BYTES = 20
_ENDINGS = {
    "half-close": "closes its writing side",
    "close": "closes",
    "reset": "resets the connection",
    "by the other side": "sees the connection end",
}


@dataclass(frozen=True)
class Entry:
    action: str
    text: str = ""
    # What is wrong, and where in the text its two hex digits are, if they are there.
    remark: str = ""
    wrong_at: int | None = None


def entry(event: events.Event) -> Entry:
    match event:
        case events.Request():
            return Entry("is asked", " ".join(map(str, [event.verb, *event.arguments])))
        case events.Reply():
            return Entry("replies", str(event))
        case events.Bytes():
            action = "writes" if isinstance(event, events.BytesWritten) else "reads"
            return Entry(action, f"{_hex(event.data, event.size)}  {_meaning(event)}".rstrip())
        case events.WrongByte():
            lead = "... " if event.start else ""
            within = event.offset - event.start
            # Each byte takes two hex digits, and a space follows every four bytes.
            column = len(lead) + within * 2 + within // 4
            return Entry("reads", lead + _hex(event.data, len(event.data)), event.remark, column)
        case events.WrongElement():
            return Entry("", remark=event.remark)
        case events.Connected():
            return Entry("is connected")
        case events.Stalled():
            return Entry("stops reading" if event.is_stalled else "reads again")
        case events.Ended():
            return Entry(_ENDINGS[event.how])
        case events.Reused():
            return Entry("is a process that has served before, up to a `close`")
    return Entry(str(event))


def transcript(result: CaseResult) -> list[str]:
    return transcript_of(result.events, result.earlier_events)


def transcript_of(shown: Sequence[events.Event], earlier: int) -> list[str]:
    rows = []
    for event in shown:
        it = entry(event)
        if it.action:
            rows.append(
                (f"{event.lane} {it.action}", it.text) if it.text else (event.lane, it.action)
            )
        if it.remark:
            rows.append(("", " " * (it.wrong_at or 0) + f"^^ {it.remark}"))
    width = max((len(who) for who, _ in rows), default=0)
    left_out = [f"(earlier steps left out: {earlier})"] if earlier else []
    return left_out + [f"{who:<{width}}  {text}" for who, text in rows]


def _meaning(event: events.Bytes) -> str:
    if event.meaning is not None:
        return event.meaning
    frame = Frame(event.data)
    return f"count {frame.header}, {show(frame.values, frame.header)}"


def _hex(data: bytes, size: int) -> str:
    return data[:_SHOWN_BYTES].hex(" ", -4) + (" ..." if size > _SHOWN_BYTES else "")
