"""Causes that lie in the adapter's replies, and not in the port."""

import codecs

from conformance.diagnosis.cause import Causes
from conformance.model.violation import Check, Violation

ADAPTER = Causes[Violation]()

_FLOOD_BYTES = 2**20
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@ADAPTER.add("the adapter replies more than once to a request")
def replies_twice(violation: Violation) -> object:
    return violation.check is Check.ONE_REPLY


@ADAPTER.add("the adapter's reply never ends")
def endless_reply(violation: Violation) -> object:
    return violation.check is Check.REPLY_ENDS


@ADAPTER.add("the adapter prints a byte-order mark before its reply")
def byte_order_mark(violation: Violation) -> object:
    return violation.output and violation.output.first_bytes.startswith(_BYTE_ORDER_MARKS)


@ADAPTER.add("the adapter's reply did not start its line: other output is in front of it")
def reply_inside_a_line(violation: Violation) -> object:
    return violation.output and violation.output.has_reply_inside_line


@ADAPTER.add("the adapter's reply is not finished with a line break and flushed")
def unfinished_reply(violation: Violation) -> object:
    return violation.output and violation.output.open_line.startswith(b"@")


@ADAPTER.add("the adapter writes an endless line instead of a reply")
def endless_line(violation: Violation) -> object:
    return violation.output and violation.output.open_line_bytes > _FLOOD_BYTES


@ADAPTER.add("the adapter floods its log instead of replying")
def log_flood(violation: Violation) -> object:
    return violation.output and violation.output.log_bytes > _FLOOD_BYTES * (
        violation.output.seconds + 1
    )


@ADAPTER.add("likely: the adapter replies on standard error instead of standard output")
def reply_on_stderr(violation: Violation) -> object:
    return violation.output and violation.output.has_reply_on_stderr
