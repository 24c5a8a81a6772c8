"""Joining: ranks, stray clients, addresses and deadlines."""

import errno
import math
import os
import select
import socket

import pytest

from tcpreduce import (
    NodeRole,
    RankError,
    TcpTransport,
    TransportError,
    TransportTimeoutError,
    loopback_pair,
    sockets,
)
from tcpreduce.wire import is_stray
from tests.transport.helpers import (
    PATIENCE,
    Background,
    dribble,
    expect_frame,
    floats,
    frame,
    read_exactly,
    read_to_end,
    reset,
    wait_until,
    word,
)


def test_each_rank_knows_its_place(lab):
    joining = lab.start_coordinator(3)
    told, untold = lab.worker(2, 3), lab.worker(1)
    assert [
        (transport.rank, transport.world_size, transport.role)
        for transport in (joining.result(), untold, told)
    ] == [
        (0, 3, NodeRole.COORDINATOR),
        (1, None, NodeRole.WORKER),
        (2, 3, NodeRole.WORKER),
    ]


def test_peer_indices_follow_rank_not_arrival(lab):
    coordinator, *workers = lab.world(4)
    for worker in workers:
        worker.send(0, [worker.rank])
    assert [coordinator.recv(index)[0] for index in range(3)] == [1, 2, 3]


def test_a_worker_announces_its_rank_little_endian(lab):
    with socket.create_server(("127.0.0.1", lab.port)) as listener:
        lab.worker(258).close()
        assert read_to_end(lab.keep(listener.accept()[0])) == bytes.fromhex("02010000")


def test_an_announcement_may_arrive_a_byte_at_a_time(lab):
    joining = lab.start_coordinator(2)
    dribble(lab.caller(), word(1) + frame([7]))
    assert joining.result().recv(0).tolist() == [7]


def test_frames_from_a_worker_that_left_during_the_join_are_delivered(lab):
    joining = lab.start_coordinator(3)
    lab.caller(word(1) + frame([1]) + frame([2])).close()
    lab.caller(word(2))
    coordinator = joining.result()
    assert [coordinator.recv(0)[0], coordinator.recv(0)[0]] == [1, 2]


def test_many_workers_may_connect_together(lab):
    joining = lab.start_coordinator(101)
    calls = [Background(lab.caller, word(rank) + frame([rank])) for rank in range(1, 101)]
    joining.result().allreduce_sum(floats(0))
    for call in calls:
        expect_frame(call.result(), [5050])


@pytest.mark.parametrize(
    ("rank", "message"),
    [
        (0, "invalid worker rank 0"),
        (3, "invalid worker rank 3"),
        (2**24 - 1, "invalid worker rank 16777215"),
        (1, "duplicate worker rank 1"),
    ],
)
def test_a_bad_rank_fails_the_join_and_closes_its_connections(lab, rank, message):
    joining = lab.start_coordinator(3)
    callers = [lab.caller(), lab.caller(word(1)), lab.caller(word(rank))]
    with pytest.raises(RankError, match=message):
        joining.result()
    assert [read_to_end(caller) for caller in callers] == [b""] * 3


@pytest.mark.parametrize(
    ("first_bytes", "closes", "warning"),
    [
        (b"", True, "closed without announcing"),
        (b"\x01\0", True, "closed without announcing"),
        (b"", False, "stayed silent"),
        (b"GET / HTTP/1.1\r\n\r\n", False, "b'GET '"),
        (b"\x16\x03\x01\x02\0", False, "invalid worker rank"),
        (b"\x16\x03\x01\0\xd2", False, "invalid worker rank 66326"),
        (b"\x16\x03\x03\0\xd2", False, "invalid worker rank 197398"),
        (b"\0\0\0\x01", False, "invalid worker rank 16777216"),
    ],
)
def test_a_stray_is_dropped_with_a_warning(lab, caplog, first_bytes, closes, warning):
    joining = lab.start_coordinator(2)
    stray = lab.caller(first_bytes)
    if closes:
        stray.shutdown(socket.SHUT_WR)
        assert read_to_end(stray) == b""
    lab.caller(word(1) + frame([5]))
    assert joining.result().recv(0).tolist() == [5]
    assert read_to_end(stray) == b""
    assert warning in caplog.text


def test_a_stray_that_resets_is_dropped_with_a_warning(lab, caplog):
    joining = lab.start_coordinator(2)
    stray = lab.caller()
    # Connections are accepted in order, so the stray has been accepted once this one is dropped.
    read_to_end(lab.caller(b"GET "))
    reset(stray)
    wait_until(lambda: "that failed (" in caplog.text)
    lab.caller(word(1) + frame([5]))
    assert joining.result().recv(0).tolist() == [5]


def test_a_short_tls_hello_is_a_rank_in_a_world_that_has_that_rank():
    assert not is_stray(word(66326), 66327)
    assert is_stray(word(66326), 66326)


@pytest.mark.parametrize(
    "code", ["EAGAIN", "ECONNABORTED", "EPROTO", "ENETUNREACH", "EHOSTDOWN", "EPERM", "no address"]
)
def test_a_connection_that_is_gone_before_its_accept_does_not_fail_the_join(lab, monkeypatch, code):
    accept = socket.socket.accept

    def lose_one(listener):
        monkeypatch.undo()
        sock, _ = accept(listener)
        if code == "no address":
            return sock, None
        sock.close()
        raise OSError(getattr(errno, code), code)

    monkeypatch.setattr(socket.socket, "accept", lose_one)
    joining = lab.start_coordinator(2)
    assert read_to_end(lab.caller()) == b""
    lab.caller(word(1) + frame([5]))
    assert joining.result().recv(0).tolist() == [5]


def test_a_join_that_times_out_names_the_missing_and_the_strays(lab):
    joining = lab.start_coordinator(4, join_timeout=1.5)
    for first_bytes in (word(2), b"GET ", b""):
        lab.caller(first_bytes)
    with pytest.raises(TransportTimeoutError, match=r"for rank 1, rank 3 to join.*GET .*silent"):
        joining.result()


def test_a_long_list_of_missing_ranks_is_cut_short(lab):
    with pytest.raises(TransportTimeoutError, match="rank 16 and 83 more to join"):
        TcpTransport.coordinator(lab.address, 100, join_timeout=0.01)


@pytest.mark.parametrize(
    ("size", "message"), [(0, "world_size must be > 0"), (-1, "> 0"), (2**40, "at most")]
)
def test_an_impossible_world_size_is_refused(lab, size, message):
    with pytest.raises(RankError, match=message):
        TcpTransport.coordinator(lab.address, size)
    with pytest.raises(RankError, match=message):
        TcpTransport.worker(lab.address, 1, size)


@pytest.mark.parametrize(
    ("rank", "size", "message"),
    [
        (0, None, r"worker rank must be > 0; use coordinator\(\) for rank 0"),
        (-1, None, "invalid worker rank -1"),
        (2, 2, "invalid worker rank 2"),
        (2**32 + 1, None, "invalid worker rank 4294967297"),
    ],
)
def test_an_impossible_rank_is_refused_before_connecting(lab, rank, size, message):
    with pytest.raises(RankError, match=message):
        TcpTransport.worker(lab.address, rank, size)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("timeout", 0, ValueError),
        ("timeout", math.nan, ValueError),
        ("timeout", "5", TypeError),
        ("join_timeout", -1, ValueError),
        ("max_elements", 2**32, ValueError),
        ("max_elements", 1e6, TypeError),
    ],
)
def test_a_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} must"):
        loopback_pair(**{name: value})


@pytest.mark.parametrize("seconds", [None, math.inf, 1e300])
def test_deadlines_may_be_switched_off(lab, seconds):
    coordinator, worker = lab.pair(join_timeout=seconds, timeout=seconds)
    worker.send(0, [1])
    assert coordinator.recv(0).tolist() == [1]


@pytest.mark.parametrize("address", ["no-port", ":29500", "127.0.0.1:0", "127.0.0.1:99999"])
def test_a_bad_address_fails_without_retrying(address):
    with pytest.raises(TransportError, match=f"coordinator failed to bind {address}: "):
        TcpTransport.coordinator(address, 2, join_timeout=None)
    with pytest.raises(TransportError, match=f"worker rank 1 failed to connect to {address}: "):
        TcpTransport.worker(address, 1, join_timeout=None)


def test_an_address_that_is_no_string_is_refused(lab):
    with pytest.raises(TypeError, match="an address is a string"):
        TcpTransport.coordinator(("127.0.0.1", lab.port), 2)
    with pytest.raises(TypeError, match="an address is a string"):
        TcpTransport.worker(("127.0.0.1", lab.port), 1)


def answer_lookups(monkeypatch, *answers):
    """Answer name lookups in turn, repeating the last answer. Each is a host or an error code."""
    answers, look_up = list(answers), socket.getaddrinfo

    def answer(name, *args, **kwargs):
        if name in (b"127.0.0.1", "127.0.0.1"):
            return look_up(name, *args, **kwargs)
        host = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(host, int):
            raise socket.gaierror(host, "no such name")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", answer)


@pytest.mark.parametrize("error", [socket.EAI_NONAME, socket.EAI_AGAIN])
@pytest.mark.parametrize("late_at", ["coordinator", "worker"])
def test_a_name_may_resolve_late(lab, monkeypatch, caplog, late_at, error):
    answer_lookups(monkeypatch, error, error, "127.0.0.1")
    address = {late_at: f"master-0:{lab.port}"}
    joining = lab.start_coordinator(2, address.get("coordinator"))
    lab.worker(1, address=address.get("worker")).send(0, [4])
    assert joining.result().recv(0).tolist() == [4]
    assert caplog.text.count("cannot resolve master-0") == 1


@pytest.mark.usefixtures("ipv6")
def test_a_worker_follows_a_name_that_moves(lab, monkeypatch):
    answer_lookups(monkeypatch, "::1", "127.0.0.1")
    joining = lab.start_coordinator(2)
    lab.worker(1, address=f"master-0:{lab.port}", join_timeout=PATIENCE).send(0, [4])
    assert joining.result().recv(0).tolist() == [4]


def test_a_name_that_never_resolves_is_an_error_at_the_deadline(monkeypatch):
    answer_lookups(monkeypatch, socket.EAI_NONAME)
    with pytest.raises(TransportTimeoutError, match=r"failed to connect to typo:1: .*no such name"):
        TcpTransport.worker("typo:1", 1, join_timeout=0.05)
    with pytest.raises(TransportTimeoutError, match=r"failed to bind typo:1: .*no such name"):
        TcpTransport.coordinator("typo:1", 2, join_timeout=0.05)


@pytest.mark.parametrize("address", ["127.0.0.300:1", "[::x]:1"])
def test_a_mistyped_ip_address_fails_without_retrying(monkeypatch, address):
    answer_lookups(monkeypatch, socket.EAI_NONAME)
    with pytest.raises(TransportError, match="no such name"):
        Background(TcpTransport.worker, address, 1, join_timeout=None).result()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_busy_port_is_an_error(lab, host):
    lab.keep(socket.create_server(("127.0.0.1", lab.port)))
    with pytest.raises(TransportError, match=r"coordinator failed to bind .* in use"):
        TcpTransport.coordinator(f"{host}:{lab.port}", 2)


def test_a_port_can_be_bound_again_at_once(lab):
    for transport in lab.world(2):
        transport.close()
    assert lab.world(2)[0].world_size == 2


def test_a_worker_gives_up_at_its_deadline(lab):
    message = f"worker rank 3 failed to connect to {lab.address}: timed out .*refused"
    with pytest.raises(TransportTimeoutError, match=message):
        TcpTransport.worker(lab.address, 3, join_timeout=0.2)


@pytest.fixture
def opened(monkeypatch):
    """Every socket that the transport opens."""
    opened, open_socket = [], sockets.open_socket

    def record(family):
        sock = open_socket(family)
        opened.append(sock)
        return sock

    monkeypatch.setattr(sockets, "open_socket", record)
    return opened


def test_a_worker_waits_for_a_late_coordinator(lab, opened):
    early = Background(lab.worker, 1)
    wait_until(lambda: len(opened) >= 3)
    coordinator = lab.start_coordinator(2).result()
    early.result().send(0, [4])
    assert coordinator.recv(0).tolist() == [4]


def test_a_worker_never_takes_itself_for_the_coordinator(lab, monkeypatch):
    def open_on_the_target_port(family):
        sock = socket.socket(family)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", lab.port))
        return sock

    monkeypatch.setattr(sockets, "open_socket", open_on_the_target_port)
    # macOS refuses such a connect with "Invalid argument".
    with pytest.raises(TransportError, match=r"connected to itself|Invalid argument"):
        lab.worker(1, join_timeout=0.2)


@pytest.mark.usefixtures("ipv6")
@pytest.mark.parametrize(
    ("listens", "dials"),
    [
        ("[::1]", "[::1]"),
        ("[::1]", "localhost"),
        ("127.0.0.1", "localhost"),
        ("localhost", "[::1]"),
    ],
)
def test_localhost_means_both_families(lab, listens, dials):
    joining = lab.start_coordinator(2, f"{listens}:{lab.port}")
    worker = lab.worker(1, address=f"{dials}:{lab.port}")
    joining.result().send(0, [6])
    assert worker.recv(0).tolist() == [6]


def remove_families(monkeypatch, *families):
    """Act as a host whose kernel lacks these address families."""
    open_socket = sockets.open_socket

    def open_if_supported(family):
        if family in families:
            raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
        return open_socket(family)

    monkeypatch.setattr(sockets, "open_socket", open_if_supported)


def test_localhost_works_on_a_host_without_ipv6(lab, monkeypatch):
    remove_families(monkeypatch, socket.AF_INET6)
    coordinator, worker = lab.world(2, address=f"localhost:{lab.port}")
    coordinator.send(0, [6])
    assert worker.recv(0).tolist() == [6]


def test_a_name_with_no_usable_family_fails_without_retrying(lab, monkeypatch):
    remove_families(monkeypatch, socket.AF_INET, socket.AF_INET6)
    address = f"localhost:{lab.port}"
    with pytest.raises(TransportError, match=r"failed to bind .*not supported"):
        lab.start_coordinator(2, address, join_timeout=None).result()
    with pytest.raises(TransportError, match=r"failed to connect .*not supported"):
        Background(lab.worker, 1, address=address, join_timeout=None).result()


def test_a_worker_that_is_reset_before_it_announces_tries_again(lab, monkeypatch):
    listener = lab.keep(socket.create_server(("127.0.0.1", lab.port)))
    listener.settimeout(PATIENCE)
    connect = socket.socket.connect

    def connect_and_be_reset(sock, address):
        monkeypatch.undo()
        connect(sock, address)
        reset(listener.accept()[0])
        assert select.select([sock], [], [], PATIENCE)[0]

    monkeypatch.setattr(socket.socket, "connect", connect_and_be_reset)
    lab.worker(1).close()
    assert read_to_end(lab.keep(listener.accept()[0])) == word(1)


def test_the_coordinator_listens_only_where_asked_and_only_while_joining(lab, opened):
    joining = lab.start_coordinator(2)
    worker = lab.caller()
    assert [sock.getsockname() for sock in opened] == [("127.0.0.1", lab.port)]
    worker.sendall(word(1))
    joining.result().send(0, [])
    assert read_exactly(worker, 4) == word(0)
    assert opened[0].fileno() == -1


def test_nagles_algorithm_is_off(lab):
    for transport in lab.pair():
        assert transport._peers[0].sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_pair_that_cannot_be_joined_leaves_no_socket_open(opened, monkeypatch):
    def out_of_descriptors(listener):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(socket.socket, "accept", out_of_descriptors)
    with pytest.raises(TransportError, match="accept failed while waiting for rank 1"):
        loopback_pair()
    assert [sock.fileno() for sock in opened] == [-1, -1]


def test_a_pair_that_cannot_listen_is_a_transport_error(monkeypatch):
    remove_families(monkeypatch, socket.AF_INET)
    with pytest.raises(TransportError, match=r"failed to bind 127\.0\.0\.1:0: .*not supported"):
        loopback_pair()


@pytest.mark.skipif(not hasattr(socket, "TCP_CONGESTION"), reason="the option is Linux's")
def test_connections_within_one_host_use_reno(lab):
    for transport in lab.pair():
        name = transport._peers[0].sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
        assert name.rstrip(b"\0") == b"reno"
