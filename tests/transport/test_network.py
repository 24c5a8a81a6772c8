"""Two ranks in network namespaces of their own, joined by a link that fails."""

import json
import subprocess
import sys

import pytest

from tests.support import require_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="namespaces are Linux's")

RANK = """
    print("isolated")
    input()
    with TcpTransport.from_env(timeout=3) as transport:
        mine = np.arange(2**20, dtype=np.float32)
        for number in range(10_000):
            data = mine.copy()
            try:
                transport.allreduce_sum(data)
            except TransportError as error:
                print(f"{type(error).__name__}: {error}; unchanged: {(data == mine).all()}")
                break
            assert (data == 2 * mine).all()
            if number == 0:
                print("reducing")
"""


LOSSY_RANK = """
    print("isolated")
    input()
    with TcpTransport.from_env(timeout=100) as transport:
        for length in (1, 50_000, 0, 200_000, 7):
            inputs = np.random.default_rng(length).standard_normal((2, length), np.float32)
            data = inputs[transport.rank].copy()
            transport.allreduce_sum(data)
            assert data.tobytes() == (inputs[0] + inputs[1]).tobytes()
        print("exact")
        input()
"""


def inside(process, command):
    """Run a command inside a process's namespace, which ends with that process."""
    program, *arguments = command.split()
    enter = [require_program("nsenter"), f"--net=/proc/{process.pid}/ns/net"]
    words = [*enter, require_program(program), *arguments]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout


def linked_ranks(lab, code):
    """Start two ranks at the ends of a link named `wire`. Each waits for a line of input."""
    isolate = [require_program("unshare"), "--net"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("making a network namespace needs CAP_SYS_ADMIN")
    ranks = [
        lab.start_python(
            code, isolate, RANK=str(rank), WORLD_SIZE="2", TCPREDUCE_ADDR="192.0.2.1:29500"
        )
        for rank in range(2)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["isolated\n"] * 2
    inside(ranks[0], f"ip link add name wire type veth peer name wire netns {ranks[1].pid}")
    for host, rank in enumerate(ranks, start=1):
        inside(rank, f"ip address add 192.0.2.{host}/24 dev wire")
        inside(rank, "ip link set wire up")
    return ranks


def test_sums_are_exact_over_a_link_that_loses_packets(lab):
    ranks = linked_ranks(lab, LOSSY_RANK)
    for rank in ranks:
        # Not every kernel has netem. This queue drops whatever overflows it, and holds fewer
        # packets than TCP's first window.
        try:
            inside(rank, "tc qdisc add dev wire root tbf rate 20mbit burst 4k limit 6k")
        except subprocess.CalledProcessError:
            pytest.skip("this kernel has no token bucket filter")
    for rank in ranks:
        print(file=rank.stdin, flush=True)

    assert [rank.stdout.readline() for rank in ranks] == ["exact\n"] * 2

    for rank in ranks:
        [queue] = json.loads(inside(rank, "tc -json -statistics qdisc show dev wire"))
        assert queue["drops"] > 0


def test_a_link_cut_mid_round_ends_in_a_timeout_on_both_sides(lab):
    ranks = linked_ranks(lab, RANK)
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.stdout.readline() for rank in ranks] == ["reducing\n"] * 2

    inside(ranks[1], "ip link set wire down")

    assert [rank.stdout.readline().strip() for rank in ranks] == [
        f"TransportTimeoutError: timed out after 3 s waiting for rank {peer}; unchanged: True"
        for peer in (1, 0)
    ]
