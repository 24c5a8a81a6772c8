"""Mistakes in the adapter itself."""

import codecs

from conformance.diagnosis.cause import Causes
from conformance.model.violation import Check, Violation

ADAPTER = Causes[Violation]()

_FLOOD_BYTES = 2**20
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@ADAPTER.add("the adapter replies more than once to a request")
def replies_twice(v: Violation) -> object:
    return v.check is Check.ONE_REPLY


@ADAPTER.add("the adapter's reply never ends")
def endless_reply(v: Violation) -> object:
    return v.check is Check.REPLY_ENDS


@ADAPTER.add("the adapter prints a byte-order mark before its reply")
def byte_order_mark(v: Violation) -> object:
    return v.output and v.output.first_bytes.startswith(_BYTE_ORDER_MARKS)


@ADAPTER.add("the adapter's reply did not start its line: other output is in front of it")
def reply_inside_a_line(v: Violation) -> object:
    return v.output and v.output.has_reply_inside_line


@ADAPTER.add("the adapter's reply is not finished with a line break and flushed")
def unfinished_reply(v: Violation) -> object:
    return v.output and v.output.open_line.startswith(b"@")


@ADAPTER.add("the adapter writes an endless line instead of a reply")
def endless_line(v: Violation) -> object:
    return v.output and v.output.open_line_bytes > _FLOOD_BYTES


@ADAPTER.add("the adapter floods its log instead of replying")
def log_flood(v: Violation) -> object:
    return v.output and v.output.log_bytes > _FLOOD_BYTES * (v.output.seconds + 1)


@ADAPTER.add("likely: the adapter replies on standard error instead of standard output")
def reply_on_stderr(v: Violation) -> object:
    return v.output and v.output.has_reply_on_stderr
