"""Captures a test's own loopback traffic with a real tcpdump."""

import contextlib
import os
import pwd
import re
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import require_program

# The kernel's ring buffer must hold a whole capture, in case tcpdump is not scheduled. Loopback
# puts each packet in the ring twice.
RING_KIB = 256 * 1024
ON_LOOPBACK = "(src and dst net 127.0.0.0/8) or (src and dst host ::1)"
SENTINELS = 20
SECONDS_PER_SENTINEL = 3


@contextlib.contextmanager
def capturing(path, *ports, interface="lo", options=()):
    """Capture what the block sends on these loopback TCP ports, into the pcap file `path`.

    `options` are extra arguments for tcpdump. The file also gets an empty UDP datagram, the
    sentinel, which marks the end. Leaving the block takes up to a second, until the kernel hands
    over the last packets.
    """
    if not ports:
        raise ValueError("name at least one port to capture")
    program = require_program("tcpdump")
    with socket.socket(type=socket.SOCK_DGRAM) as sentinel:
        sentinel.bind(("127.0.0.1", 0))
        wanted = [f"tcp port {port:d}" for port in ports]
        wanted.append(f"udp port {sentinel.getsockname()[1]}")
        # Immediate mode is avoided, since it gives every packet a slot as large as the largest.
        command = [program, "-i", interface, "-p", "-n", "-U", "-B", str(RING_KIB), *options]
        command += ["-w", "-", f"({ON_LOOPBACK}) and ({' or '.join(wanted)})"]
        # The file is opened here, since tcpdump may switch to a user who cannot open it.
        with (
            Path(path).open("wb") as file,
            subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, bufsize=0) as tcpdump,
        ):
            try:
                _await_start(tcpdump)
                yield
                complete = _await_sentinel(tcpdump, sentinel, Path(path))
            finally:
                tcpdump.terminate()
                report = tcpdump.stderr.read().decode()
    if not complete or not re.search(r"^0 packets dropped by kernel", report, re.MULTILINE):
        pytest.fail(f"the capture is incomplete:\n{report}")


@contextlib.contextmanager
def open_folder():
    """Yield a temporary folder that an ordinary user can enter, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def as_ordinary_user():
    """Return arguments that make `subprocess.run` drop root.

    For root, newer versions of Wireshark silently load no Lua script.
    """
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _await_start(tcpdump):
    said = ""
    for line in tcpdump.stderr:
        said += line.decode()
        # tcpdump prints this only once its socket is bound and has its filter.
        if "listening on" in said:
            return
    forbidden = re.search("permission|not permitted", said, re.IGNORECASE)
    give_up = pytest.skip if forbidden and not os.environ.get("CI") else pytest.fail
    give_up(f"tcpdump cannot capture:\n{said}")


def _await_sentinel(tcpdump, sentinel, path):
    """Send the sentinel, and return True once it is in the file, after all earlier packets."""
    host, port = address = sentinel.getsockname()
    # The sentinel is known by its addresses and ports, since a short snap length cuts a payload.
    mark = socket.inet_aton(host) * 2 + struct.pack("!HH", port, port)
    with path.open("rb") as file:
        file.seek(0, os.SEEK_END)
        tail = b""
        # A full ring drops the sentinel too, so it may have to be sent again.
        for _ in range(SENTINELS):
            sentinel.sendto(b"", address)
            deadline = time.monotonic() + SECONDS_PER_SENTINEL
            while time.monotonic() < deadline:
                tail = tail[-len(mark) :] + file.read()
                if mark in tail:
                    return True
                with contextlib.suppress(subprocess.TimeoutExpired):
                    tcpdump.wait(0.02)
                    return False
    return False
