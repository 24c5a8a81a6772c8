"""Bytes that arrive with an earlier frame, and so may be in the port's hands before their call."""

from conformance.harness.expect import setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.spec.oracle import frame

# How many bytes come along.
AHEAD = {"nothing": 0, "half the count": 2, "the count": 4, "one value and a byte": 9, "all": 2**32}


def hand_over_early(scripted: ScriptedWorld, index: int, data: bytes, verb: str = "recv") -> None:
    """Make one call, whose frame from this peer has `data` behind it in the same write."""
    peer, inputs = scripted.peers[index], scripted.inputs(2, exact=True)
    due = scripted.due(inputs)[index]
    with setup():
        reduction = scripted.start_allreduce(inputs) if verb == "allreduce" else None
        peer.write(frame(due) + data, f"a frame, and {len(data):,} more bytes" if data else None)
        if reduction:
            reduction.deliver_except(index)
            reduction.expect_sum()
        else:
            scripted.rank.recv(index).expect_values(due)
