"""Two ranks in network namespaces of their own, joined by a link that can be cut."""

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


def ip(process, arguments):
    """Run `ip` inside a process's namespace, which ends with that process."""
    enter = [require_program("nsenter"), f"--net=/proc/{process.pid}/ns/net"]
    subprocess.run([*enter, require_program("ip"), *arguments.split()], check=True)


def test_a_link_cut_mid_round_ends_in_a_timeout_on_both_sides(lab):
    isolate = [require_program("unshare"), "--net"]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("making a network namespace needs CAP_SYS_ADMIN")
    ranks = [
        lab.start_python(
            RANK, isolate, RANK=str(rank), WORLD_SIZE="2", TCPREDUCE_ADDR="192.0.2.1:29500"
        )
        for rank in range(2)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["isolated\n"] * 2
    ip(ranks[0], f"link add name wire type veth peer name wire netns {ranks[1].pid}")
    for host, rank in enumerate(ranks, start=1):
        ip(rank, f"address add 192.0.2.{host}/24 dev wire")
        ip(rank, "link set wire up")
        print(file=rank.stdin, flush=True)
    assert [rank.stdout.readline() for rank in ranks] == ["reducing\n"] * 2

    ip(ranks[1], "link set wire down")

    assert [rank.stdout.readline().strip() for rank in ranks] == [
        f"TransportTimeoutError: timed out after 3 s waiting for rank {peer}; unchanged: True"
        for peer in (1, 0)
    ]
