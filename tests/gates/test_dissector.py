"""Tests the Wireshark dissector under a real tshark, on captures of real connections."""

import contextlib
import importlib.resources
import json
import re
import socket
import ssl
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest

from conformance.system.leases import Lease, family_of, is_local
from tcpreduce import TcpTransport
from tests.capturing import as_ordinary_user, capturing, open_folder
from tests.suite.fixtures.captures import Wire, file_of
from tests.support import require_program

SCRIPT = importlib.resources.files("conformance") / "tcpreduce.lua"
FIELDS = ["type", "rank", "frame", "count", "value", "omitted"]
WARNINGS = ["zero_rank", "large_rank", "large_count", "big_endian", "no_start", "gap", "stray"]
COLUMNS = [*FIELDS, "missing", *WARNINGS]
WORKER, COORDINATOR = 0, 1
LARGE = 300_000
FIRST_UNPRIVILEGED_PORT = 1024


def word(number):
    return struct.pack("<I", number)


def frame(*values):
    return word(len(values)) + struct.pack(f"<{len(values)}f", *values)


def tls_hello():
    written = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), written, False, "localhost")
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return written.read()


def from_worker(*pieces):
    return [(WORKER, piece) for piece in pieces]


# Each entry is one connection: a list of (sender, piece). Each small piece becomes one packet.
TALKS = {
    "plain": [
        *from_worker(word(258), frame(1, 2.5, -3)),
        (COORDINATOR, frame(4)),
        (WORKER, frame()),
        (COORDINATOR, frame()),
    ],
    "split": from_worker(*(bytes([byte]) for byte in word(7) + frame(1.5, -2))),
    "coalesced": from_worker(
        word(3) + frame(1) + frame() + frame(2, 3)[:2],
        frame(2, 3)[2:] + frame(4, 5)[:9],
        frame(4, 5)[9:],
    ),
    "large": from_worker(word(1), frame(*range(LARGE)), frame(9)),
    "three": from_worker(word(1), frame(1), frame(2, 2), frame(3)),
    "pieces": from_worker(word(1), frame(*range(100))[:300], bytes(50), bytes(54), frame(9)),
    "zero rank": from_worker(word(0), frame(1)),
    "swapped rank": from_worker(struct.pack(">I", 2), frame(1)),
    "swapped count": from_worker(word(1), struct.pack(">I3f", 3, 1, 2, 3)),
    "huge count": from_worker(word(1), word(2**32 - 1), bytes(8)),
    "http": [
        (WORKER, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
        (COORDINATOR, b"HTTP/1.1 204 No Content\r\n\r\n"),
    ],
    "split http": from_worker(b"GET ", b"/ HTTP/1.1\r\n\r\n"),
    "tls": from_worker(tls_hello()),
    "split tls": from_worker(b"\x16\x03\x01\x00", bytes(20)),
    "server first": [(COORDINATOR, word(1))],
    "late word": from_worker(b"hello", word(1)),
}
PLAIN = [
    {"type": "1", "rank": "258"},
    {"type": "2", "rank": "258", "frame": "1", "count": "3", "value": "1,2.5,-3"},
    {"type": "3", "rank": "258", "frame": "1", "count": "1", "value": "4"},
    {"type": "2", "rank": "258", "frame": "2", "count": "0"},
    {"type": "3", "rank": "258", "frame": "2", "count": "0"},
]
PLAIN_INFOS = [
    "Announcement of rank 258",
    "Frame 1 from rank 258, 3 values",
    "Frame 1 to rank 258, 1 value",
    "Frame 2 from rank 258, 0 values",
    "Frame 2 to rank 258, 0 values",
]


@contextlib.contextmanager
def leased(count):
    with contextlib.ExitStack() as stack:
        leases = [Lease() for _ in range(count)]
        for lease in leases:
            stack.callback(lease.release)
        yield [lease.port for lease in leases]


def talk(port, pieces, host="127.0.0.1"):
    with (
        socket.create_server((host, port), family=family_of(host)) as listener,
        socket.create_connection((host, port)) as worker,
        listener.accept()[0] as coordinator,
        ThreadPoolExecutor(1) as pool,
    ):
        ends = worker, coordinator
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for sender, piece in pieces:
            writing = pool.submit(ends[sender].sendall, piece)
            # Read each piece before the next is written, so that no two share a packet.
            assert ends[1 - sender].recv(len(piece), socket.MSG_WAITALL) == piece
            writing.result()


def reduce_as(rank, port):
    address = f"127.0.0.1:{port}"
    joined = TcpTransport.worker(address, rank) if rank else TcpTransport.coordinator(address, 3)
    with joined as transport:
        transport.allreduce_sum(np.array([rank, 0.5], np.float32))
        transport.barrier()


def run(program, *words, requests=None):
    finished = subprocess.run(
        [require_program(program), *map(str, words)],
        input=requests,
        capture_output=True,
        text=True,
        check=False,
        **as_ordinary_user(),
    )
    assert finished.returncode == 0, finished.stderr
    assert "Lua" not in finished.stderr
    return finished.stdout


def own_part(info):
    """Return an Info column without the notes that Wireshark's TCP layer puts first."""
    return re.sub(r"^(\[TCP [^]]*\] )+", "", info)


class Capture:
    def __init__(self, path, ports):
        self.path, self.ports = path, ports
        self.script = path.with_name(SCRIPT.name)
        self.script.write_bytes(SCRIPT.read_bytes())
        self.port_list = ",".join(map(str, ports.values()))
        self.by_port = ["-o", f"tcpreduce.ports:{self.port_list}"]

    def read(self, *options, where="tcpreduce"):
        """Run tshark, and return the fields of each packet, keyed by the connection's name."""
        names = ["tcp.port", "_ws.lua.error", *(f"tcpreduce.{name}" for name in COLUMNS)]
        command = ["-n", "-X", f"lua_script:{self.script}", "-r", self.path, *options]
        command += ["-Y", f"({where}) or _ws.lua.error", *(f"-e{name}" for name in names)]
        # The `ek` format has the columns as well as the fields. In newer versions, the field
        # `_ws.col.Info` is filled before a postdissector runs.
        lines = run("tshark", *command, "-T", "ek", "-P", "-V").splitlines()
        found = {}
        for shown in map(json.loads, lines[1::2]):
            ports, error, *values = (
                shown["layers"].get(field.replace(".", "_")) for field in names
            )
            assert error is None, shown
            pairs = zip(COLUMNS, values, strict=True)
            packet = {name: ",".join(value) for name, value in pairs if value is not None}
            (name,) = (name for name, port in self.ports.items() if str(port) in ports)
            packet |= {"number": int(shown["no_"]), "info": own_part(shown["info"])}
            found.setdefault(name, []).append(packet)
        return found

    def rearranged(self, path, name, numbers):
        """Write and return a capture of the packets with these numbers, in this order."""
        data, records, at = self.path.read_bytes(), [], 24
        while at < len(data):
            (length,) = struct.unpack_from("=I", data, at + 8)
            records.append(data[at : at + 16 + length])
            at += 16 + length
        path.write_bytes(data[:24] + b"".join(records[number - 1] for number in numbers))
        return Capture(path, {name: self.ports[name]})


def first_copies(packets):
    # A busy kernel resends even on loopback.
    return [packet for packet in packets if packet["info"] != "Resent or late bytes"]


def infos(packets):
    return [packet["info"] for packet in first_copies(packets)]


def messages(packets):
    return [
        {name: packet[name] for name in FIELDS if name in packet}
        for packet in packets
        if "type" in packet
    ]


def warnings(packets):
    return [[name for name in WARNINGS if name in packet] for packet in first_copies(packets)]


@pytest.fixture(scope="module", autouse=True)
def empty_home():
    """A user's own preferences and plugins would change the output."""
    with pytest.MonkeyPatch.context() as patch, open_folder() as home:
        for name in ("HOME", "WIRESHARK_CONFIG_DIR"):
            patch.setenv(name, str(home))
        yield


@pytest.fixture(scope="module")
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture(scope="module")
def capture(folder):
    require_program("tshark")
    path, names = folder / "all.pcap", [*TALKS, "real", "ipv6"]
    with leased(len(names)) as numbers, capturing(path, *numbers):
        ports = dict(zip(names, numbers, strict=True))
        for name, pieces in TALKS.items():
            talk(ports[name], pieces)
        if is_local("::1"):
            talk(ports["ipv6"], TALKS["plain"], "::1")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(reduce_as, range(3), [ports["real"]] * 3))
    return Capture(path, ports)


@pytest.fixture(scope="module")
def seen(capture):
    return capture.read(*capture.by_port)


@pytest.fixture
def edited(capture, seen, folder):
    """Return a function that reads one connection with its data packets reordered.

    It also checks that one pass and two passes agree.
    """

    def read(name, order, *, handshake=True):
        data = [packet["number"] for packet in first_copies(seen[name])]
        opening = list(range(data[0] - 3, data[0])) if handshake else []
        numbers = opening + [data[index] for index in order]
        changed = capture.rearranged(folder / "edited.pcap", name, numbers)
        found = changed.read(*changed.by_port)
        assert changed.read(*changed.by_port, "-2") == found
        return found[name]

    return read


@pytest.mark.parametrize("rank", ["1", "2"])
def test_the_reference_is_read_in_both_directions(seen, rank):
    assert [message for message in messages(seen["real"]) if message["rank"] == rank] == [
        {"type": "1", "rank": rank},
        {"type": "2", "rank": rank, "frame": "1", "count": "2", "value": f"{rank},0.5"},
        {"type": "3", "rank": rank, "frame": "1", "count": "2", "value": "3,1.5"},
        {"type": "2", "rank": rank, "frame": "2", "count": "0"},
        {"type": "3", "rank": rank, "frame": "2", "count": "0"},
    ]


def test_each_message_has_its_fields_and_a_summary(seen):
    assert messages(seen["plain"]) == PLAIN
    assert warnings(seen["plain"]) == [[]] * 5
    assert infos(seen["plain"]) == PLAIN_INFOS


@pytest.mark.skipif(not is_local("::1"), reason="there is no IPv6 loopback")
def test_ipv6_is_read(seen):
    assert messages(seen["ipv6"]) == PLAIN


def test_single_bytes_are_put_together(seen):
    assert messages(seen["split"]) == [
        {"type": "1", "rank": "7"},
        {"type": "2", "rank": "7", "frame": "1", "count": "2", "value": "1.5,-2"},
    ]
    assert infos(seen["split"])[:3] == ["Part of the announcement"] * 3
    assert [packet["missing"] for packet in seen["split"] if "missing" in packet] == [*"87654321"]


def test_a_packet_may_hold_several_messages_and_part_of_another(seen):
    assert messages(seen["coalesced"]) == [
        {"type": "1,2,2", "rank": "3,3,3", "frame": "1,2", "count": "1,0", "value": "1"},
        {"type": "2", "rank": "3", "frame": "3", "count": "2", "value": "2,3"},
        {"type": "2", "rank": "3", "frame": "4", "count": "2", "value": "4,5"},
    ]
    assert infos(seen["coalesced"])[1] == "Frame 3 from rank 3, 2 values; Part of frame 4"


@pytest.mark.parametrize("limit", [None, 0, 20_000])
def test_a_large_frame_shows_only_its_first_values(capture, seen, limit):
    if limit is not None:
        seen = capture.read(*capture.by_port, "-o", f"tcpreduce.max_values:{limit}")
    shown = 64 if limit is None else limit
    _, large, following = messages(seen["large"])
    assert (large["count"], large["omitted"]) == (str(LARGE), str(LARGE - shown))
    assert large.get("value", "") == ",".join(map(str, range(shown)))
    assert (following["frame"], following["count"]) == ("2", "1")


@pytest.mark.parametrize(
    ("name", "index", "expected", "info"),
    [
        ("zero rank", 0, ["zero_rank"], "Announcement of rank 0"),
        (
            "swapped rank",
            0,
            ["large_rank", "big_endian"],
            "Announcement of rank 33554432 [big-endian 2?]",
        ),
        (
            "swapped count",
            1,
            ["large_count", "big_endian"],
            "Frame 1 from rank 1, 50331648 values [big-endian 3?]; Part of frame 1",
        ),
        (
            "huge count",
            1,
            ["large_count"],
            "Frame 1 from rank 1, 4294967295 values [implausible]; Part of frame 1",
        ),
        ("http", 1, ["stray"], "Not decoded: the connection is not a worker's"),
    ],
)
def test_an_implausible_number_is_reported_at_once(seen, name, index, expected, info):
    assert (warnings(seen[name])[index], infos(seen[name])[index]) == (expected, info)


def test_the_bytes_after_a_huge_count_are_its_values(seen):
    assert first_copies(seen["huge count"])[-1]["missing"] == str(4 * (2**32 - 1) - 8)


@pytest.mark.parametrize(
    "options",
    [
        "-2",
        "-o tcp.relative_sequence_numbers:FALSE -o tcp.desegment_tcp_streams:FALSE",
        "-2 -o tcp.reassemble_out_of_order:TRUE",
    ],
)
def test_two_passes_and_tcp_preferences_change_nothing(capture, seen, options):
    assert capture.read(*capture.by_port, *options.split()) == seen


def test_two_passes_need_no_filter(capture, seen):
    # Without a filter, the first pass builds no fields.
    options = ["-2", "-X", f"lua_script:{capture.script}", *capture.by_port]
    summary = ElementTree.fromstring(run("tshark", *options, "-r", capture.path, "-T", "psml"))
    lines = [columns[-1].text for columns in summary.iter("packet")]
    packets = [packet for packets in seen.values() for packet in packets]
    shown = [own_part(lines[packet["number"] - 1]) for packet in packets]
    assert shown == [packet["info"] for packet in packets]


def test_packets_may_be_revisited_in_any_order(capture, seen, folder, monkeypatch):
    home = folder / "home"
    plugins = home / ".local/lib/wireshark/plugins"
    plugins.mkdir(parents=True)
    (plugins / SCRIPT.name).write_bytes(SCRIPT.read_bytes())
    (home / "preferences").write_text(f"tcpreduce.ports: {capture.port_list}\n")
    for name in ("HOME", "WIRESHARK_CONFIG_DIR"):
        monkeypatch.setenv(name, str(home))
    packets = [*reversed(seen["coalesced"]), *seen["split"][::-3], *seen["plain"] * 2]
    calls = [
        ("load", {"file": str(capture.path)}),
        # sharkd's first pass builds no fields, so a filter stands in for the GUI's first pass.
        ("frames", {"filter": "tcpreduce"}),
    ]
    calls += [("frame", {"frame": packet["number"], "columns": True}) for packet in packets]
    requests = "".join(
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}) + "\n"
        for method, params in calls
    )
    replies = [json.loads(line) for line in run("sharkd", "-", requests=requests).splitlines()]
    shown = [own_part(reply["result"]["col"][-1]) for reply in replies[2:]]
    assert shown == [packet["info"] for packet in packets]


def test_decode_as_chooses_a_port_and_fields_filter(capture):
    found = capture.read(
        *("-d", f"tcp.port=={capture.ports['coalesced']},tcpreduce"),
        where='tcpreduce.rank == 3 and tcpreduce.type == "Frame from worker"'
        " and tcpreduce.value > 4.5",
    )
    assert {name: infos(packets) for name, packets in found.items()} == {
        "coalesced": ["Frame 4 from rank 3, 2 values"]
    }


@pytest.mark.parametrize("passes", [[], ["-2"]], ids=["one pass", "two passes"])
def test_only_what_starts_with_a_lone_rank_is_recognised(capture, seen, passes):
    found = capture.read(*passes)
    claimed = {"plain", "large", "three", "pieces", "swapped count", "huge count", "real", "ipv6"}
    assert found == {name: seen[name] for name in claimed & seen.keys()}


@pytest.mark.parametrize("passes", [[], ["-2"]], ids=["one pass", "two passes"])
@pytest.mark.parametrize("end", ["client_port", "port"], ids=["worker", "coordinator"])
def test_a_tcp_port_of_another_protocol_hides_nothing(folder, end, passes):
    table = re.findall(r"^tcp\.port\t(\d+)\t", run("tshark", "-G", "decodes"), re.MULTILINE)
    ports = {number: int(number) for number in table if int(number) >= FIRST_UNPRIVILEGED_PORT}
    # The kernel can give a worker this one, which Wireshark takes for EtherNet/IP.
    assert "44818" in ports
    wire = Wire()
    for port in ports.values():
        ends = wire.connect(**{"client_port": 40001, end: port})
        for sender, piece in TALKS["plain"]:
            ends[sender].write(piece)
    path = folder / "taken.pcap"
    path.write_bytes(file_of(wire.packets))
    found = Capture(path, ports).read(*passes)
    assert found.keys() == ports.keys()
    for name, packets in found.items():
        assert (messages(packets), infos(packets)) == (PLAIN, PLAIN_INFOS), name


def test_the_summary_keeps_the_notes_of_the_tcp_layer(folder):
    wire = Wire()
    worker, _ = wire.connect(rank=1)
    # These bytes are missing from the capture.
    worker.sequence += 8
    worker.write(frame(1))
    path = folder / "gap.pcap"
    path.write_bytes(file_of(wire.packets))
    script = Capture(path, {}).script
    assert run("tshark", "-X", f"lua_script:{script}", "-r", path).endswith(
        " [TCP Previous segment not captured] Not decoded: earlier bytes are missing\n"
    )


def test_a_resent_packet_is_not_counted_again(edited):
    assert [packet["info"] for packet in edited("three", [0, 1, 1, 0, 2])] == [
        "Announcement of rank 1",
        "Frame 1 from rank 1, 1 value",
        "Resent or late bytes",
        "Resent or late bytes",
        "Frame 2 from rank 1, 2 values",
    ]


def test_frames_after_a_gap_are_read_only_once_it_is_filled(edited):
    packets = edited("three", [0, 3, 2, 1])
    assert warnings(packets) == [[], ["gap"], ["gap"], []]
    assert messages(packets)[1:] == [
        {"type": "2,2,2", "rank": "1,1,1", "frame": "1,2,3", "count": "1,2,1", "value": "1,2,2,3"}
    ]


def test_a_gap_among_values_that_are_not_shown_does_no_harm(edited, seen):
    assert messages(edited("pieces", [0, 1, 3, 4])) == messages(seen["pieces"])


def test_a_connection_without_its_start_is_not_misread(edited):
    # The first packet could be mistaken for rank 1 and a count.
    packets = edited("three", [1, 2, 3], handshake=False)
    assert (messages(packets), warnings(packets)) == ([], [["no_start"]] * 3)


def test_packets_that_were_cut_short_still_give_their_counts(folder):
    path = folder / "short.pcap"
    with leased(1) as (port,), capturing(path, port, interface="any", options=("-s", "96")):
        talk(port, TALKS["large"])
    short = Capture(path, {"large": port})
    _, large, following = messages(short.read(*short.by_port)["large"])
    values = large["value"].split(",")
    assert values == [str(value) for value in range(LARGE - int(large["omitted"]))]
    assert following == {"type": "2", "rank": "1", "frame": "2", "count": "1", "value": "9"}
