"""Mistakes that need one circumstance of their case. The same calls must pass without it."""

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
# More frames than any case but a backlog's has in flight.
MANY_FRAMES = 130


@CIRCUMSTANCES.add("{resource} leaked")
def leak(e: Evidence) -> object:
    return e.check in LEAKS and {"resource": LEAKS[e.check]}


@CIRCUMSTANCES.add("an interrupted system call is not repeated", "process.stop-and-continue")
def interrupted(e: Evidence) -> object:
    stops = e.all(Interrupted)
    fails_at_once = stops and all(it.time < stops[-1].time for it in e.all(BytesWritten))
    return fails_at_once and e.kind in ("error", "crash") and e.control_passes


@CIRCUMSTANCES.add(
    "a descriptor above 1023 cannot be used, as with select()", "process.many-descriptors"
)
def high_descriptors(e: Evidence) -> object:
    return e.rule_id == "process.many-descriptors" and e.calls and e.control_passes


@CIRCUMSTANCES.add("a close over unread input resets the connection", "stream.close-over-unread")
def close_over_unread(e: Evidence) -> object:
    taken = sum(bool(due) for _, due in e.history)
    has_unread = sum(len(it.frames) for it in e.peers.values()) > taken
    return has_unread and e.is_cut_short and e.last_verb == "close" and e.control_passes


@CIRCUMSTANCES.add("a call on one peer fails because another peer has left", "peer.outlives-others")
def another_peer_left(e: Evidence) -> object:
    leavers = {index for index, peer in e.peers.items() if peer.hung_up}
    is_innocent = leavers and e.index in e.peers.keys() - leavers
    return (
        e.rule_id == "peer.outlives-others"
        and is_innocent
        and e.status == "error"
        and e.control_passes
    )


@CIRCUMSTANCES.add("frames are lost or spoilt when many wait to be {done}", "history.backlog")
def backlog(e: Evidence) -> object:
    if e.rule_id != "history.backlog" or e.kind not in ("wrong", "hang") or not e.history:
        return False
    is_outgoing = bool(e.all(Stalled))
    is_deep = len(e.history if is_outgoing else e.all(BytesWritten)) > MANY_FRAMES
    return is_deep and e.control_passes and {"done": "written" if is_outgoing else "read"}
