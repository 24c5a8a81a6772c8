"""Puts a failure's last events into words, for the text transcript and the HTML timeline."""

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
    """One event in words: what its lane did, and the request, reply or bytes involved."""

    action: str
    text: str = ""
    # `remark` says what is wrong. `wrong_at` is the index in `text` of the wrong byte's hex digits.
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
            return Entry("is a reused process")
    return Entry(str(event))


def transcript(result: CaseResult) -> list[str]:
    return transcript_of(result.events, result.earlier_events)


def transcript_of(shown: Sequence[events.Event], earlier: int) -> list[str]:
    rows = []
    for event in shown:
        worded = entry(event)
        if worded.action:
            rows.append(
                (f"{event.lane} {worded.action}", worded.text)
                if worded.text
                else (event.lane, worded.action)
            )
        if worded.remark:
            rows.append(("", " " * (worded.wrong_at or 0) + f"^^ {worded.remark}"))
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
