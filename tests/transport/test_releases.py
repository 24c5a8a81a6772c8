"""Worlds in which some ranks run an earlier release, which the fixtures hold unchanged."""

import hashlib
from pathlib import Path

import pytest

from tcpreduce import TcpAllReduceAggregator, TransportError
from tests.transport.helpers import STREAMED, floats, sample


def release(number):
    return {
        "PYTHONPATH": str(Path(__file__).parent / "fixtures" / f"tcpreduce-{number}.zip"),
        "PYTHONSAFEPATH": "1",  # Otherwise the checkout would come first on the path.
    }


RELEASE = release("0.1.0")
COUNTS = [0, 1, 1024, 2**17, 2**17 + 1, STREAMED, 3]

RANK = f"""
    import hashlib
    with TcpTransport.from_env() as transport:
        rank, digest = transport.rank, hashlib.sha256()
        print("new" if hasattr(transport, "barrier") else "old")
        for count in {COUNTS}:
            data = np.random.default_rng(rank).standard_normal(count, np.float32) * 10**rank
            transport.allreduce_sum(data)
            digest.update(data)
        print(digest.hexdigest())
        gradients = {{"b": np.full(2, rank, np.float32), "a": np.full(1, 6, np.float32)}}
        TcpAllReduceAggregator(transport).average(gradients)
        print(*gradients["a"], *gradients["b"])
        if rank:
            transport.send(0, transport.recv(0) * rank)
        else:
            for peer in range(2):
                transport.send(peer, [5])
                assert transport.recv(peer) == 5 * (peer + 1)
        getattr(transport, "barrier", lambda: transport.allreduce_sum(np.empty(0, np.float32)))()
        try:
            transport.allreduce_sum(np.ones(2 + (rank == 2), np.float32))
        except TransportError as error:
            print(type(error).__name__)
"""


@pytest.mark.parametrize("releases", [("old", "new", "old"), ("new", "old", "new")], ids="-".join)
def test_old_and_new_ranks_work_and_fail_together(lab, releases):
    ranks = [
        lab.start_python(RANK, RANK=str(rank), WORLD_SIZE="3", **(RELEASE if age == "old" else {}))
        for rank, age in enumerate(releases)
    ]
    digest = hashlib.sha256()
    for count in COUNTS:
        digest.update(sample(count, 0) + sample(count, 1) + sample(count, 2))
    errors = ["LengthMismatchError", "PeerClosedError", "PeerClosedError"]
    for rank, age, error in zip(ranks, releases, errors, strict=True):
        expected = [age, digest.hexdigest(), "6.0 1.0 1.0", error]
        assert lab.output_of(rank).splitlines() == expected


@pytest.mark.parametrize("old_rank", [0, 1])
def test_with_release_0_2_0_only_the_check_of_a_layout_fails(lab, old_rank):
    code = """
        with TcpTransport.from_env() as transport:
            aggregator, weights = TcpAllReduceAggregator(transport), np.full(2, 2, np.float32)
            aggregator.average({"w": weights})
            transport.broadcast(weights)
            transport.barrier()
            try:
                aggregator.check_layout({"w": weights})
            except TransportError as error:
                print(*weights, error)
    """
    old = lab.start_python(code, RANK=str(old_rank), WORLD_SIZE="2", **release("0.2.0"))
    transport = lab.start_coordinator(2).result() if old_rank else lab.worker(1, 2)
    aggregator, weights = TcpAllReduceAggregator(transport), floats(4, 4)
    aggregator.average({"w": weights})
    transport.broadcast(weights)
    transport.barrier()
    with pytest.raises(TransportError, match=r"tcpreduce 0\.3 or later") as caught:
        aggregator.check_layout({"w": weights})
    assert weights.tolist() == [3, 3]
    assert lab.output_of(old) == f"3.0 3.0 {caught.value}"
