"""Measure the reference's scaling, memory and effect on other threads. See docs/performance.md."""

import multiprocessing
import resource
import socket
import statistics
import struct
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from tcpreduce import TcpTransport

HOST = "127.0.0.1"
WORLD_SIZES = (1000, 2000, 4000, 8000)
WAIT_SECONDS = 10
TURNS = 9
TURN_SECONDS = 0.3
LARGE_COUNT = 2**22


@contextmanager
def coordinating(size: int, workers: Callable[[int, int], None]) -> Iterator[TcpTransport]:
    """Yield a coordinator, whose workers are run by `workers(port, size)` in another process."""
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    process = multiprocessing.get_context("fork").Process(target=workers, args=(port, size))
    process.start()
    try:
        with TcpTransport.coordinator(f"{HOST}:{port}", size) as transport:
            yield transport
    finally:
        process.kill()
        process.join()


def connect_as_worker(port: int, rank: int) -> socket.socket:
    give_up = time.monotonic() + 10
    while True:
        try:
            sock = socket.create_connection((HOST, port))
        except ConnectionRefusedError:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.001)
        else:
            sock.sendall(struct.pack("<I", rank))
            return sock


def play_all_workers(port: int, size: int) -> None:
    """Play all workers on raw sockets, in rounds of one float. Rank 1 is late for the last."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(connect_as_worker(port, rank)) for rank in range(1, size)]
        for delay in [0] * TURNS + [WAIT_SECONDS]:
            for sock in sockets[1:]:
                sock.sendall(struct.pack("<If", 1, 1))
            time.sleep(delay)
            sockets[0].sendall(struct.pack("<If", 1, 1))
            for sock in sockets:
                sock.recv(8, socket.MSG_WAITALL)


def timed_round(transport: TcpTransport) -> tuple[float, float]:
    """Return the wall-clock seconds and this process's CPU seconds for a round of one float."""
    data = np.ones(1, np.float32)
    started, used = time.perf_counter(), time.process_time()
    transport.allreduce_sum(data)
    if data[0] != transport.world_size:
        sys.exit(f"wrong sum: {data[0]}")
    return time.perf_counter() - started, time.process_time() - used


def scaling(size: int) -> str:
    started = time.perf_counter()
    with coordinating(size, play_all_workers) as transport:
        join = time.perf_counter() - started
        rounds = [timed_round(transport) for _ in range(TURNS)]
        typical, work = map(statistics.median, zip(*rounds, strict=True))
        waited, used = timed_round(transport)
    return (
        f"{size} ranks: join {join * 1e3:.0f} ms, round {typical * 1e3:.2f} ms, "
        f"a wait of {WAIT_SECONDS} s adds {(used - work) / waited:.2%} of a core"
    )


def reduce_for_ever(count: int, pause: float) -> Callable[[int, int], None]:
    def reduce(port: int, rank: int) -> None:
        transport, data = TcpTransport.worker(f"{HOST}:{port}", rank), np.zeros(count, np.float32)
        while True:
            time.sleep(pause)
            transport.allreduce_sum(data)

    def workers(port: int, size: int) -> None:
        threading.excepthook = lambda _: None  # Each thread ends in an error when rank 0 closes.
        for rank in range(1, size):
            threading.Thread(target=reduce, args=(port, rank)).start()

    return workers


def memory(size: int) -> str:
    data = np.zeros(LARGE_COUNT, np.float32)
    tracemalloc.start()
    with coordinating(size, reduce_for_ever(LARGE_COUNT, 0)) as transport:
        transport.allreduce_sum(data)
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{size} ranks: a sum of {data.nbytes / 2**20:.0f} MiB allocates {peak / 2**20:.1f} MiB"


def count_while(work: Callable[[], object]) -> float:
    """Return another Python thread's loop steps per second while this thread repeats `work`."""
    steps, ends = 0, time.perf_counter() + TURN_SECONDS

    def count() -> None:
        nonlocal steps
        while time.perf_counter() < ends:
            steps += 1

    thread = threading.Thread(target=count)
    thread.start()
    while thread.is_alive():
        work()
    return steps / TURN_SECONDS


def other_thread(pause: float) -> str:
    data = np.zeros(4, np.float32)
    with coordinating(2, reduce_for_ever(data.size, pause)) as transport:
        shares = [
            count_while(lambda: transport.allreduce_sum(data))
            / count_while(lambda: time.sleep(TURN_SECONDS / 4))
            for _ in range(TURNS)
        ]
    return (
        f"the peer pauses {pause * 1e3:g} ms between rounds: another thread keeps "
        f"{statistics.median(shares):.0%} of its speed"
    )


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * max(WORLD_SIZES), most))
    for size in (2, *WORLD_SIZES):
        print(scaling(size), flush=True)
    for size in (2, 8, 32):
        print(memory(size), flush=True)
    for pause in (0, 0.001, 0.1):
        print(other_thread(pause), flush=True)


if __name__ == "__main__":
    main()
