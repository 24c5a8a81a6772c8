"""Properties of frame and address parsing."""

import itertools
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tcpreduce import FrameTooLargeError, PeerClosedError
from tcpreduce.address import format_address, parse_address
from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline
from tests.transport.helpers import PATIENCE, word

LIMIT = 8
reproducible = settings(
    database=None, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
payloads = st.integers(0, LIMIT).flatmap(
    lambda count: st.binary(min_size=4 * count, max_size=4 * count)
)
read_sizes = st.lists(st.integers(1, 12), min_size=1)


class ShortReads(socket.socket):
    """A socket whose reads return no more than the next of `sizes`."""

    def recv_into(self, space):
        return super().recv_into(space[: next(self.sizes)])


def parse(stream, sizes):
    """Return the payloads that the transport finds in a stream, and the error that stops it."""
    writer, reader = socket.socketpair()
    with writer:
        writer.sendall(stream)
    with ShortReads(fileno=reader.detach()) as sock:
        sock.sizes = itertools.cycle(sizes)
        connection, found = Connection(sock, rank=1), []
        while True:
            try:
                found.append(connection.recv_frame(LIMIT, Deadline(PATIENCE)).tobytes())
            except (PeerClosedError, FrameTooLargeError) as error:
                return found, type(error)


def encode(payloads):
    return b"".join(word(len(payload) // 4) + payload for payload in payloads)


@reproducible
@given(st.lists(payloads), read_sizes)
def test_frames_survive_any_split(sent, sizes):
    assert parse(encode(sent), sizes) == (sent, PeerClosedError)


@reproducible
@given(st.lists(payloads), payloads, st.integers(min_value=0), read_sizes)
def test_a_truncated_frame_is_never_delivered(sent, last, cut, sizes):
    tail = encode([last])
    assert parse(encode(sent) + tail[: cut % len(tail)], sizes) == (sent, PeerClosedError)


@reproducible
@given(st.lists(payloads), st.integers(LIMIT + 1, 2**32 - 1), st.binary(), read_sizes)
def test_parsing_stops_at_any_count_over_the_limit(sent, count, rest, sizes):
    assert parse(encode(sent) + word(count) + rest, sizes) == (sent, FrameTooLargeError)


hosts = st.ip_addresses().map(str) | st.text("abcxyz019.-_", min_size=1)


@reproducible
@given(hosts, st.integers(0, 65535))
def test_an_address_survives_formatting(host, port):
    assert parse_address(format_address(host, port)) == (host, port)


@reproducible
@given(st.text("a1:[] \0\N{SUPERSCRIPT TWO}") | st.text(), st.text("0169-+_ ", max_size=6))
def test_any_text_is_refused_or_taken_literally(before, after):
    try:
        host, port = parse_address(f"{before}:{after}")
    except ValueError:
        return
    assert host
    assert before in (host, f"[{host}]")
    assert after.lstrip("0") == str(port).lstrip("0")
    assert 0 <= port <= 65535


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("", "no port"),
        ("localhost", "no port"),
        ("[::1]", "no port"),
        (":80", "no host"),
        ("[]:80", "no host"),
        ("::1:80", "brackets"),
        ("tcp://localhost:80", "HOST:PORT"),
        ("localhost:65536", "up to 65535"),
        ("localhost:http", "up to 65535"),
        ("localhost:-1", "up to 65535"),
        ("local\0host:80", "not a host name"),
    ],
)
def test_a_malformed_address_is_explained(address, cause):
    with pytest.raises(ValueError, match=cause):
        parse_address(address)
