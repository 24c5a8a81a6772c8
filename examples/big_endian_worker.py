"""A worker with a common mistake, for docs/debugging.md: its count is in network byte order."""

import os
import socket
import struct
import sys
import time

LENGTH = 97  # The model in data_parallel.py has this many parameters.


def connect(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    for _ in range(300):
        try:
            return socket.create_connection((host, int(port)))
        except ConnectionRefusedError:
            time.sleep(0.1)
    sys.exit(f"nobody listens on {address}")


def main() -> None:
    with connect(os.environ["TCPREDUCE_ADDR"]) as connection, connection.makefile("rb") as reader:
        connection.sendall(struct.pack("<I", int(os.environ["RANK"])))
        for _ in range(300):
            # The mistake: "!I" should be "<I".
            frame = struct.pack("!I", LENGTH) + struct.pack(f"<{LENGTH}f", *[0.001] * LENGTH)
            connection.sendall(frame)
            if len(reader.read(len(frame))) < len(frame):
                sys.exit("the coordinator hung up")


if __name__ == "__main__":
    main()
