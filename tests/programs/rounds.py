"""An all-reduce program for testing `probe`: rounds.py ADDRESS RANK SIZE LENGTHS [QUIRK ...]

Each quirk switches on one fault, or one unusual but legal behaviour. The program is started
thousands of times, so it imports neither numpy nor `socket`, which are slow to import.
"""

import _socket as socket
import math
import os
import struct
import sys
import time
from array import array

ADDRESS, RANK, SIZE = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
LENGTHS = [int(length) for length in sys.argv[4].split(",")]
SIGABRT, SIGFPE, SIGSEGV = 6, 8, 11


def has(quirk):
    """True if this rank has the quirk in the current round.

    The prefix `0:` limits a quirk to rank 0, and `w:` to the workers. Before that, `later-` starts
    it in the second round, `late-` starts it in the tenth, and `once-` limits it to the tenth.
    """
    return quirk in sys.argv[5:] or f"{'w' if RANK else 0}:{quirk}" in sys.argv[5:]


def read(peer, size):
    data = peer.recv(size) if size else b""
    while len(data) < size and not (has("short-read") and data):
        piece = peer.recv(size - len(data))
        if not piece and has("pads"):
            break
        if not piece and not has("spins"):
            sys.exit("the stream ended")
        data += piece
    return data.ljust(size, b"\0")


def read_frame(peer, length):
    try:
        if has("takes-close") and not peer.recv(1, socket.MSG_PEEK):
            os._exit(0)
    except ConnectionResetError:
        os._exit(0)
    count = int.from_bytes(read(peer, 4), "big" if has("reads-big-count") else "little")
    if count != length and not has("any-length"):
        sys.exit(f"length mismatch: {count}")
    values = array("f", read(peer, 4 * count))
    if has("reads-big-values"):
        values.byteswap()
    if has("reads-ahead"):
        peer.setblocking(False)
        try:  # noqa: SIM105 - contextlib is slow to import
            peer.recv(4096)
        except BlockingIOError:
            pass
        peer.setblocking(True)
    return (values + array("f", bytes(4 * length)))[:length]


def write_frame(peer, values):
    values = array("f", values)
    if has("writes-big-values"):
        values.byteswap()
    count = len(values) * (4 if has("byte-count") else 1)
    data = struct.pack(">I" if has("writes-big-count") else "<I", count) + values.tobytes()
    if has("counts-early"):
        data = data[4:]
    if has("trailer"):
        data += b"\1\0\0\0"
    size = 1 if has("crumbs") else len(data)
    for start in range(0, len(data), size):
        peer.sendall(data[start : start + size])


def join():
    host, port = ADDRESS.split(":")
    peer = listener = socket.socket()
    if RANK and not has("coordinator-only"):
        peer.connect((host, int(port)))
        peer.sendall(struct.pack(">I" if has("big-rank") else "<I", RANK))
        return [peer]
    if has("worker-only") or (has("pairs-only") and SIZE > 2):
        sys.exit("not in this world")
    listener.bind((host, int(port)))
    listener.listen()
    peers = {}
    for turn in range(1, SIZE):
        peer = socket.socket(fileno=listener._accept()[0])
        (rank,) = struct.unpack(">I" if has("big-rank") else "<I", read(peer, 4))
        if not (0 < rank < SIZE or has("any-rank")) or (rank in peers and not has("duplicates")):
            sys.exit("bad rank")
        if has("rank-order-only") and rank != turn:
            sys.exit("out of turn")
        peers[rank] = peer
        if has("answers"):
            peer.sendall(b"OK")
        if has("acknowledges"):
            peer.sendall(b"\1\0\0\0")
    return [peers[rank] for rank in (peers if has("connect-order") else sorted(peers))]


def add_up(terms):
    if has("own-last"):
        terms = [*terms[1:], terms[0]]
    elif has("no-own"):
        terms = terms[1:]
    if has("from-zero"):
        terms = [[0.0] * len(terms[0]), *terms]
    total = terms[0]
    for values in terms[1:]:
        total = array("d" if has("doubles") else "f", map(sum, zip(total, values, strict=True)))
    if has("flushes"):
        total = [value if abs(value) > 2**-126 else 0 for value in total]
    if has("spoils"):
        total = [math.nan] * len(total)
    if has("guards") and not all(abs(value) < 1e9 for value in total):
        sys.exit("diverged")
    return [value / SIZE for value in total] if has("averages") else total


def all_reduce(peers, values, previous, is_last):
    if RANK:
        write_frame(peers[0], values)
        if is_last and has("half-closes"):
            peers[0].shutdown(socket.SHUT_WR)
        return values if has("sends-only") else read_frame(peers[0], len(values))
    if has("counts-early"):
        for peer in peers:
            peer.sendall(struct.pack("<I", len(values)))
    terms = [values, *(read_frame(peer, len(values)) for peer in peers)]
    if has("keeps-total") and previous:
        terms.append(previous)
    total = add_up(terms)
    result = total[1:] if has("one-short") else total
    for peer in peers:
        is_stale = has("stale-for-last") and SIZE > 2 and peer is peers[-1]
        write_frame(peer, previous if is_stale else result)
    return total


def by_chance(odds):
    return os.urandom(1)[0] < 256 * odds


def own_values(length, total, wants_to_stop):
    start = RANK + 1 + (os.urandom(1)[0] if has("random") else 0)
    values = [start + at / 7 for at in range(length)]
    if has("feeds-back") and len(total) == length:
        values = [value + before / SIZE / 2 for value, before in zip(values, total, strict=True)]
    elif not (has("checks-sums") or has("spoils")):
        shift = math.tanh(sum(total) / 1000)
        values = [value + shift for value in values]
    scale = 0 if has("zeros") else 1e-30 if has("tiny") else 1e17 if has("large") else 1
    scale = 1e28 if has("huge") or (has("spikes") and by_chance(0.1)) else scale
    values = [math.nan if has("nan") else value * scale for value in values]
    return array("f", [wants_to_stop, *values[1:]] if has("flag") else values)


def length_of(index, total):
    length = LENGTHS[index % len(LENGTHS)]
    if has("lengths-by-sum") and total:
        length += int(total[-1]) % 3
    if has("lengths-by-size"):
        length += SIZE
    if has("lengths-by-port"):
        length += int(ADDRESS[-1]) % 2
    return length


def wants_to_stop(index, start):
    is_late = has("budget") and time.monotonic() - start > 0.01
    return is_late or (has("whim") and index > 0 and by_chance(0.3))


def main():
    peers, total, start = join(), [], time.monotonic()
    if has("hello-first") and RANK:
        read_frame(peers[0], 1)
    elif has("hello-first"):
        write_frame(peers[0], [1])
    quirks, rounds = sys.argv[5:], len(LENGTHS) * (10**6 if has("endless") else 1)
    for index in range(rounds):
        is_due = {"later-": index >= 1, "late-": index >= 9, "once-": index == 9}
        due = [prefix for prefix in is_due if is_due[prefix]]
        sys.argv[5:] = quirks + [name.removeprefix(prefix) for name in quirks for prefix in due]
        if has("dawdles"):
            time.sleep(0.07)
        is_stopping = wants_to_stop(index, start)
        if has("quits") or (has("rank-3-quits") and RANK == 3) or (is_stopping and not has("flag")):
            break
        if has("serves") and not peers[0].recv(1, socket.MSG_PEEK):
            break
        values = own_values(length_of(index, total), total, is_stopping)
        total = all_reduce(peers, values, total, index + 1 == rounds)
        if has("checks-sums") and total[0] != SIZE * (SIZE + 1) / 2:
            sys.exit("a wrong sum")
        if has("stops-if-diverged") and not all(abs(value) < 1e9 for value in total):
            sys.exit("diverged")
        if has("flag") and total[0]:
            break
    if has("lingers"):
        time.sleep(0.07)
    if has("goodbye") or has("empty-goodbye"):
        peers[0].sendall(b"bye" if has("goodbye") else bytes(4))
    if has("segfaults-at-exit") or (has("segfaults-in-a-crowd") and SIZE > 2):
        os.kill(os.getpid(), SIGSEGV)


def give_up(error):
    if has("hangs-up"):
        os.closerange(3, 20)
    if has("never-exits"):
        time.sleep(60)
    elif has("slow-to-fail"):
        time.sleep(0.9)
    for quirk, signal in ("segfaults", SIGSEGV), ("divides", SIGFPE), ("aborts", SIGABRT):
        if has(quirk) or (has(f"{quirk}-on-bad-rank") and "rank" in str(error)):
            os.kill(os.getpid(), signal)
    if has("swallows"):
        os._exit(0)
    sys.exit(str(error))


try:
    main()
except (SystemExit, OSError) as error:
    give_up(error)
sys.exit(3 if has("bad-status") else 0)
