"""Causes that are tied to what one case is about, such as a leak, a signal or a backlog.

Except for a leak, each is named only if the same calls pass without that circumstance.
"""

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import Evidence
from conformance.model.events import BytesWritten, Interrupted, Stalled
from conformance.model.violation import Check

CIRCUMSTANCES = Causes[Evidence]()

LEAKS = {
    Check.DESCRIPTORS: "descriptors are",
    Check.THREADS: "threads are",
    Check.MEMORY: "memory is",
}
# Only a case about a backlog has more frames than this in flight.
MANY_FRAMES = 130


@CIRCUMSTANCES.add("{resource} leaked")
def leak(evidence: Evidence) -> object:
    return evidence.check in LEAKS and {"resource": LEAKS[evidence.check]}


@CIRCUMSTANCES.add("an interrupted system call is not repeated", "process.stop-and-continue")
def interrupted(evidence: Evidence) -> object:
    stops = evidence.all(Interrupted)
    fails_at_once = stops and all(
        write.time < stops[-1].time for write in evidence.all(BytesWritten)
    )
    return fails_at_once and evidence.kind in ("error", "crash") and evidence.control_passes


@CIRCUMSTANCES.add(
    "a descriptor above 1023 cannot be used, as with select()", "process.many-descriptors"
)
def high_descriptors(evidence: Evidence) -> object:
    return (
        evidence.rule_id == "process.many-descriptors"
        and evidence.calls
        and evidence.control_passes
    )


@CIRCUMSTANCES.add("a close over unread input resets the connection", "stream.close-over-unread")
def close_over_unread(evidence: Evidence) -> object:
    taken = sum(bool(due) for _, due in evidence.history)
    has_unread = sum(len(peer.frames) for peer in evidence.peers.values()) > taken
    return (
        has_unread
        and evidence.is_cut_short
        and evidence.last_verb == "close"
        and evidence.control_passes
    )


@CIRCUMSTANCES.add("a call on one peer fails because another peer has left", "peer.outlives-others")
def another_peer_left(evidence: Evidence) -> object:
    leavers = {index for index, peer in evidence.peers.items() if peer.hung_up}
    is_other_peer = leavers and evidence.peer_index in evidence.peers.keys() - leavers
    return (
        evidence.rule_id == "peer.outlives-others"
        and is_other_peer
        and evidence.status == "error"
        and evidence.control_passes
    )


@CIRCUMSTANCES.add("frames are lost or spoilt when many wait to be {done}", "history.backlog")
def backlog(evidence: Evidence) -> object:
    if (
        evidence.rule_id != "history.backlog"
        or evidence.kind not in ("wrong", "hang")
        or not evidence.history
    ):
        return False
    is_outgoing = bool(evidence.all(Stalled))
    is_deep = len(evidence.history if is_outgoing else evidence.all(BytesWritten)) > MANY_FRAMES
    return is_deep and evidence.control_passes and {"done": "written" if is_outgoing else "read"}
