"""An adapter's output is split into replies and log, in bounded memory."""

import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.harness.output import LONGEST_REPLY, AdapterOutput, ReplyLine
from conformance.reports.escaping import printable
from conformance.system.log import Log

STREAM = (
    b"starting, and this line is long enough to be known for a log\n"
    b"@ok 1 name  \r\n@okay\n @ok\n\xff\xfe\nsaid @error no\n"
    b"@error\n@unsupported\r\n@error two  words\n@ok\n"
)
REPLIES = [
    ReplyLine("ok", b"1 name"),
    ReplyLine("error", b""),
    ReplyLine("unsupported", b""),
    ReplyLine("error", b"two  words"),
    ReplyLine("ok", b""),
]


@settings(database=None, deadline=None)
@given(st.sets(st.integers(1, len(STREAM) - 1)))
def test_replies_and_log_are_told_apart_however_they_are_cut(cuts):
    output = AdapterOutput(Log())
    for start, end in pairwise([0, *sorted(cuts), len(STREAM)]):
        output.feed(STREAM[start:end])
    assert list(output.replies) == REPLIES
    assert output.log.excerpt().split("\n")[1:] == ["@okay", " @ok", "\\xff\\xfe", "said @error no"]


@pytest.mark.parametrize("chunk", [b"x" * 2**16, b"line\n" * 2**13], ids=["one line", "many"])
def test_a_flood_of_log_takes_no_memory(chunk):
    output = AdapterOutput(Log())
    tracemalloc.start()
    for _ in range(300):
        output.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    output.feed(b"\n@ok\n")
    assert peak < 2**20
    assert list(output.replies) == [ReplyLine("ok", b"")]


def test_an_endless_reply_stops_growing():
    output = AdapterOutput(Log())
    output.feed(b"@ok ")
    for _ in range(100):
        output.feed(b"0" * 2**20)
    assert LONGEST_REPLY < len(output.unfinished) <= LONGEST_REPLY + 2**20


def test_control_characters_become_escapes():
    assert printable("é\x1b[2J\r\x00\x9b\u202e\udcff\n") == "é\\x1b[2J\\r\\x00\\x9b\\u202e\\udcff\n"
