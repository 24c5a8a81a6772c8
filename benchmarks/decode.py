"""Time `decode` beside tshark on synthetic captures of 1 GB. See docs/performance.md."""

import argparse
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO

import numpy as np

PORT = 29500
WORKERS = 3
# Each shape gives the elements in a frame, and the largest TCP payload in bytes.
SHAPES = {
    "4 MiB frames, loopback": (2**20, 65483),
    "4 MiB frames, Ethernet": (2**20, 1448),
    "97 elements a frame": (97, 1448),
}
SYN, ACK = 0x02, 0x10


class Writer:
    """Writes TCP streams to a pcap file, with an acknowledgement for every second segment."""

    def __init__(self, file: BinaryIO, segment: int) -> None:
        self._file, self._segment = file, segment
        self._sequences: dict[tuple[int, int], int] = {}
        self.packets = 0
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 2**18, 1))

    def packet(self, source: int, target: int, flags: int, payload: bytes = b"") -> None:
        sequence = self._sequences.get((source, target), 0)
        acknowledged = self._sequences.get((target, source), 0)
        # A SYN has no payload, but takes one sequence number.
        length = 1 if flags & SYN else len(payload)
        self._sequences[source, target] = (sequence + length) % 2**32
        host = bytes([10, 0, 0, 1])
        ip = struct.pack("!BxH4xBB2x4s4s", 0x45, 40 + len(payload), 64, 6, host, host)
        tcp = struct.pack("!HHIIBBH4x", source, target, sequence, acknowledged, 0x50, flags, 65535)
        data = bytes(12) + b"\x08\x00" + ip + tcp + payload
        self.packets += 1
        seconds, microseconds = divmod(10 * self.packets, 10**6)
        self._file.write(struct.pack("<4I", seconds, microseconds, len(data), len(data)) + data)

    def write(self, source: int, target: int, data: bytes) -> None:
        for index, start in enumerate(range(0, len(data), self._segment)):
            self.packet(source, target, ACK, data[start : start + self._segment])
            if index % 2:
                self.packet(target, source, ACK)


def make_capture(path: Path, size: int, length: int, segment: int) -> int:
    values = np.random.default_rng(0).standard_normal(length).astype("<f4")
    frame = struct.pack("<I", length) + values.tobytes()
    workers = [40000 + rank for rank in range(1, WORKERS + 1)]
    with path.open("wb") as file:
        writer = Writer(file, segment)
        for rank, port in enumerate(workers, 1):
            writer.packet(port, PORT, SYN)
            writer.packet(PORT, port, SYN | ACK)
            writer.write(port, PORT, struct.pack("<I", rank))
        while file.tell() < size:
            for port in workers:
                writer.write(port, PORT, frame)
            for port in workers:
                writer.write(PORT, port, frame)
    return writer.packets


def measure(command: list[str]) -> str:
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        return f"status {process.returncode}"
    return f"{time.monotonic() - start:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes * 10**6
    tshark = shutil.which("tshark")
    if not tshark:
        sys.exit("tshark is not installed")
    dissector = f"lua_script:{files('conformance') / 'tcpreduce.lua'}"
    commands = {
        "`decode`": [sys.executable, "-m", "conformance", "decode"],
        "tshark, TCP only": [tshark, "-n", "-q", "-z", "conv,tcp", "-r"],
        "tshark with the dissector": [
            *(tshark, "-n", "-X", dissector, "-o", "tcpreduce.max_values:0"),
            *("-T", "fields", "-e", "tcpreduce.count", "-r"),
        ],
    }
    print("| Capture | Packets |", " | ".join(commands), "|\n|" + "---|" * (2 + len(commands)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capture.pcap")
        for name, (length, segment) in SHAPES.items():
            packets = make_capture(path, size, length, segment)
            cells = [measure([*command, str(path)]) for command in commands.values()]
            print(f"| {name} | {packets:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
