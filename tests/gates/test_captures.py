"""Tests `decode` on what a real tcpdump captures, and runs the commands of docs/debugging.md."""

import os
import shutil
import signal
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import dpkt
import numpy as np
import pytest

from conformance.system.leases import Lease, is_local
from tcpreduce import TcpAllReduceAggregator, TcpTransport, TransportError
from tests.capturing import as_ordinary_user, capturing, open_folder
from tests.command import ROOT
from tests.gates.test_tutorial import is_shown, steps_of
from tests.suite.fixtures.captures import decoded, problems, refusal, shapes
from tests.support import require_program

PAGE = ROOT / "docs" / "debugging.md"
LARGE = 500_000


@pytest.fixture
def port():
    lease = Lease()
    yield lease.port
    lease.release()


def run_world(address, size, body):
    def as_rank(rank):
        if rank:
            transport = TcpTransport.worker(address, rank, world_size=size)
        else:
            transport = TcpTransport.coordinator(address, size)
        with transport:
            body(transport)

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(as_rank, range(size)))


def training(transport):
    values = np.random.default_rng(transport.rank).standard_normal(LARGE, np.float32)
    transport.broadcast(values[:50])
    transport.barrier()
    TcpAllReduceAggregator(transport).check_layout({"weight": values[:6]})
    transport.allreduce_sum(values[:97])
    transport.allreduce_sum(values)


@pytest.mark.parametrize(
    ("host", "interface", "options"),
    [
        ("127.0.0.1", "lo", ()),
        ("[::1]", "lo", ("--time-stamp-precision=nano",)),
        ("127.0.0.1", "any", ("-y", "LINUX_SLL")),
        ("[::1]", "any", ("-y", "LINUX_SLL2")),
    ],
)
def test_all_that_the_reference_does_raises_no_warning(tmp_path, port, host, interface, options):
    if not is_local(host.strip("[]")):
        pytest.skip("this host has no IPv6")
    path, converted = tmp_path / "job.pcap", tmp_path / "job.pcapng"
    with capturing(path, port, interface=interface, options=options):
        run_world(f"{host}:{port}", 3, training)
    subprocess.run([require_program("editcap"), "-F", "pcapng", path, converted], check=True)
    for file in (path, converted):
        run = decoded(file.read_bytes(), strict=True)
        assert (problems(run), run.remarks, run.exit_status) == ([], [], 0)
        (rounds,) = shapes(run)
        assert rounds[:3] == [("broadcast", 50), ("barrier", 0), ("barrier", 0)]
        assert rounds[-2:] == [("all-reduce", 97), ("all-reduce", LARGE)]
        (world,) = run.capture.worlds
        assert (world.port, [member.rank for member in world.members]) == (port, [0, 1, 2])


@pytest.mark.parametrize("length", [10, LARGE])
def test_lengths_that_differ(tmp_path, port, length):
    def disagree(transport):
        transport.barrier()
        own_length = length + 1 if transport.rank == 2 else length
        with pytest.raises(TransportError):
            transport.allreduce_sum(np.ones(own_length, np.float32))

    with capturing(tmp_path / "job.pcap", port):
        run_world(f"127.0.0.1:{port}", 4, disagree)
    run = decoded((tmp_path / "job.pcap").read_bytes())
    # If rank 0 hangs up before another worker has written, the capture shows no mismatch.
    assert [problem[0] for problem in problems(run)] in (
        ["mismatch.is-an-error"],
        ["allreduce.star"],
    )
    assert run.exit_status == 2


def test_a_short_snap_length(tmp_path, port):
    with capturing(tmp_path / "job.pcap", port, options=("-s", "96")):
        run_world(f"127.0.0.1:{port}", 2, training)
    assert "snap length is too short" in refusal((tmp_path / "job.pcap").read_bytes())


def test_a_capture_that_starts_after_the_join(tmp_path, port):
    with ExitStack() as stack:

        def start_late(transport):
            if not transport.rank:
                stack.enter_context(capturing(tmp_path / "job.pcap", port))
            transport.barrier()

        run_world(f"127.0.0.1:{port}", 2, start_late)
    assert "starts in mid-stream" in refusal((tmp_path / "job.pcap").read_bytes())


def test_what_wiresharks_tools_make_of_a_capture(tmp_path, port):
    def tool(command):
        program, *words = command.split()
        options = {"cwd": tmp_path, "check": True, "capture_output": True}
        return subprocess.run([require_program(program), *words], **options).stdout

    with capturing(tmp_path / "job.pcap", port):
        run_world(f"127.0.0.1:{port}", 3, training)
    plain = decoded((tmp_path / "job.pcap").read_bytes())
    for worker in plain.capture.worlds[0].members[1:]:
        own = worker.address.split(":")[1]
        (tmp_path / str(worker.rank)).write_bytes(tool(f"tcpdump -r job.pcap -w - port {own}"))
    tool("editcap -t 0.5 2 late")
    tool("editcap -t -0.5 2 early")
    tool("editcap -c 30 job.pcap part")
    parts = sorted(path.name for path in tmp_path.glob("part*"))
    tool("mergecap -a -w appended 1 early")
    tool("mergecap -a -w unsorted 1 2")
    tool("reordercap unsorted sorted")
    for command in [
        "mergecap -w - 1 2",
        "mergecap -a -I none -w - 2 1",
        "mergecap -w - job.pcap late",
        f"mergecap -a -w - {' '.join(parts)}",
        "cat sorted",
        "editcap -F modpcap job.pcap -",
        "editcap -a 3:comment job.pcap -",
        "gzip -1 -c job.pcap",
    ]:
        run = decoded(tool(command), strict=True)
        assert (run.error, run.exit_status) == (None, 0), command
        assert shapes(run) == shapes(plain), command
    for command, advice in [
        ("mergecap -w - 1 late", "two clocks"),
        ("mergecap -w - 1 early", "two clocks"),
        ("cat appended", "reordercap"),
        (f"cat {parts[1]}", "mergecap"),
        ("editcap -s 200 job.pcap -", "-s 0"),
        ("editcap -F snoop job.pcap -", "editcap CAPTURE"),
    ]:
        assert advice in refusal(tool(command)), command


def await_frame(path):
    """Wait until the worker's frame is in the file, where the page says to wait two seconds."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with path.open("rb") as file, suppress(dpkt.Error):
            segments = [dpkt.ethernet.Ethernet(raw).data.data for _, raw in dpkt.pcap.Reader(file)]
            if any(len(segment.data) > 4 for segment in segments):
                return
        time.sleep(0.05)
    pytest.fail("the capture never got the worker's frame")


@pytest.fixture
def folder():
    with open_folder() as path:
        yield path


def unprivileged(command):
    """Return the command changed to run as an ordinary user, as the page asks for tshark.

    The dissector is copied first, since that user may be unable to read the installed package.
    """
    if not (user := as_ordinary_user()):
        return command
    return (
        'cp "$DISSECTOR" tcpreduce.lua && DISSECTOR=tcpreduce.lua && HOME=$PWD'
        f" setpriv --reuid {user['user']} --regid {user['group']} --clear-groups {command}"
    )


def test_every_command_does_what_the_debugging_page_shows(folder, port):
    require_program("tcpdump"), require_program("tshark")
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    steps = steps_of(PAGE.read_text(encoding="utf-8").replace("29600", str(port)))
    assert len(steps) > 5
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    shell = {"shell": True, "cwd": folder, "env": {**os.environ, "PATH": path}, "text": True}
    shell["env"].pop("FORCE_COLOR", None)
    exports, tcpdump = "", None
    with ExitStack() as second_terminal:
        for step in steps:
            if step.command.startswith("export "):
                exports += f"{step.command}\n"
            elif step.command.startswith("tcpdump "):
                tcpdump = subprocess.Popen(f"exec {step.command}", stderr=subprocess.PIPE, **shell)
                second_terminal.enter_context(tcpdump)
                second_terminal.callback(tcpdump.send_signal, signal.SIGTERM)
                assert any("listening on" in line for line in tcpdump.stderr)
            else:
                both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                is_tshark = step.command.startswith("tshark ")
                command = unprivileged(step.command) if is_tshark else step.command
                finished = subprocess.run(exports + command, check=False, **both, **shell)
                seen = f"$ {step.command}\n{finished.stdout}"
                assert finished.returncode == step.status, seen
                assert is_shown(finished.stdout, step.shown), seen
                if tcpdump and tcpdump.poll() is None:
                    await_frame(folder / "job.pcap")
                    second_terminal.close()
