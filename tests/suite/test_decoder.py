"""`Decoder` and `Skimmer` find the same messages however a stream is split."""

import zlib
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.spec.arrays import noise
from conformance.spec.decoder import SKIMMED_BYTES, Announcement, Decoder, Frame, Skimmer
from conformance.spec.oracle import frame, u32


def decode(decoder, pieces):
    messages = []
    for piece in pieces:
        decoder.feed(piece)
        while message := decoder.peek():
            messages.append(message)
            decoder.advance(message)
    return messages


def messages_of(from_worker, lengths):
    frames = [frame(noise(length, length)) for length in lengths]
    return [u32(7), *frames] if from_worker else frames


def test_golden_bytes():
    stream = bytes.fromhex("02010000 00000000 03000000 0000803f 00002040 000040c0")
    rank, empty, three = decode(Decoder(from_worker=True), [stream])
    assert (type(rank), rank.header) == (Announcement, 258)
    assert (type(empty), empty.values.tolist()) == (Frame, [])
    assert three.values.view("f4").tolist() == [1, 2.5, -3]


@settings(database=None, deadline=None, derandomize=True)
@given(st.booleans(), st.lists(st.integers(0, 9)), st.sets(st.integers(0, 200)))
def test_the_messages_do_not_depend_on_the_pieces(from_worker, lengths, cuts):
    sent = messages_of(from_worker, lengths)
    stream, decoder = b"".join(sent), Decoder(from_worker=from_worker)
    pieces = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert [message.raw for message in decode(decoder, pieces)] == sent
    assert not decoder.pending


def test_an_incomplete_frame_waits_and_a_huge_count_is_only_a_number():
    decoder = Decoder(from_worker=False)
    assert (decode(decoder, [b"\xff\xff\xff"]), decoder.header) == ([], None)
    assert (decode(decoder, [b"\xffabcd"]), decoder.header) == ([], 2**32 - 1)
    assert len(decoder.pending) == 8


@settings(database=None, deadline=None, derandomize=True)
@given(st.booleans(), st.lists(st.integers(0, 70)), st.binary(), st.sets(st.integers(0, 600)))
def test_a_skimmer_finds_the_messages_that_a_decoder_does(from_worker, lengths, tail, cuts):
    stream = b"".join(messages_of(from_worker, lengths)) + tail
    decoder, skimmer = Decoder(from_worker=from_worker), Skimmer(from_worker=from_worker)
    pieces = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert [outline for piece in pieces for outline in skimmer.skim(piece)] == [
        (message.header, message.raw[:SKIMMED_BYTES], zlib.crc32(message.raw))
        for message in decode(decoder, [stream])
    ]
    assert skimmer.arrived == len(decoder.pending)
    assert skimmer.pending == decoder.pending[:SKIMMED_BYTES]
