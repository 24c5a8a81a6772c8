"""Which outcomes of a call are legal in the model's present state, and which rule says so."""

from collections.abc import Collection

from conformance.scenario.model import Model
from conformance.scenario.streams import ModelMessage, PendingCall

STALE_ROUND = "mismatch.no-stale-round"
# This many unread bytes, plus one more frame, fit in any receive buffer. Further bytes may arrive
# only after the port has closed, and cause a reset that is not the port's fault.
SURELY_ARRIVED_BYTES = 30_000
# These circumstances are blamed ahead of any other, since shrinking leaves them in a scenario only
# if the failure needs them.
_DOMINANT = ("history.long-life", "failure.end-of-stream")
# A backlog of N frames is not blamed if over _TURNOVERS * N calls came before it was last refilled.
# The port has then coped with such a backlog for a long time.
_TURNOVERS = 8

# A *pair* is a scripted peer's state, and a call as that peer sees it. A run reports how many of
# the pairs its scenarios have reached.
STATES = (
    *("idle", "inside a count", "inside the values", "frames unread", "not reading"),
    *("half-closed", "torn", "ended", "failed"),
)
CALLS = (
    *("send to it", "recv from it", "send to another", "recv from another"),
    *("round", "bad index", "close"),
)


def rule_of(model: Model, call: PendingCall) -> str:
    """Return the rule that a wrong result, a hang or an unexcused error of this call breaks."""
    if call.has_bad_index:
        return "peer.index-in-range"
    if call.is_cut_short:
        return "failure.end-of-stream"
    if call.is_round and call.follows_failed_round and model.is_scripted:
        return STALE_ROUND
    if call.has_wrong_header:
        return "mismatch.is-an-error" if call.is_round else "join.rank-in-range"
    if call.verb == "aggregate":
        return "allreduce.aggregator"
    if _writes_to_a_dead_peer(model, call):
        return "failure.dead-peer"
    if model.backlog_frames and model.calls_before_backlog <= _TURNOVERS * model.backlog_frames:
        return "history.backlog"
    if dominant := [rule for rule in _DOMINANT if rule in model.circumstances]:
        return dominant[0]
    if any(state != "idle" and "another" in seen_as for state, seen_as in pairs_of(model, call)):
        return "peer.independent"
    if model.circumstances:
        return "stream.combined" if len(model.circumstances) > 1 else min(model.circumstances)
    return _plain_rule(model, call)


def _plain_rule(model: Model, call: PendingCall) -> str:
    if call.is_join:
        return "join.waits-for-all" if call.rank == 0 else "join.rank-little-endian"
    is_empty = all(message.size == 4 for message in call.reads + call.writes)
    if not call.is_round:
        return "frame.empty" if is_empty else "frame.any-length"
    if model.world.size == 1:
        return "allreduce.world-of-one"
    if not model.is_scripted:
        return "allreduce.real-processes"
    if model.calls > 1:
        return "allreduce.any-sequence"
    return "allreduce.empty" if is_empty else "allreduce.any-length"


def may_fail(model: Model, call: PendingCall) -> bool:
    """True if the call may legally fail now, in a port that has had no error so far."""
    if call.must_fail or call.verb == "close" or _writes_to_a_dead_peer(model, call):
        return True
    return any(message.stream.is_lossy for message in call.reads)


def excuse_for_error(model: Model, call: PendingCall, closing: Collection[int] = ()) -> str | None:
    """Return the `should` rule that an error of this call breaks in place of a `must` rule.

    Among real ranks the model cannot know who has left so far, so `closing` names those ranks.
    """
    if call.verb == "aggregate":
        return "allreduce.aggregator"
    if not model.is_scripted:
        is_on_one_worker = call.rank == 0 and call.verb in ("send", "recv")
        has_left = any(rank != call.index + 1 for rank in closing)
        return "peer.outlives-others" if is_on_one_worker and has_left else None
    if any(model.streams[message.stream.receiver, call.rank].ending for message in call.writes):
        return "stream.half-close"
    own = {message.stream.sender for message in call.reads}
    others = (peer for peer in model.peers_of(call.rank) if peer not in own)
    if any(model.streams[peer, call.rank].ending for peer in others):
        return "peer.outlives-others"
    return None


def rule_of_delivery(model: Model, call: PendingCall, message: ModelMessage) -> str | None:
    """Return the rule that is broken if this frame never arrives, or None if it may be lost."""
    inward = model.streams[message.stream.receiver, call.rank]
    if model.is_gone(inward.sender, call.rank):
        return None
    if model.is_closed and (inward.backlog > SURELY_ARRIVED_BYTES or model.has_failed_round):
        return None
    if model.is_closed and inward.backlog:
        return "stream.close-over-unread"
    return excuse_for_error(model, call) or rule_of(model, call)


def _writes_to_a_dead_peer(model: Model, call: PendingCall) -> bool:
    return any(model.is_gone(message.stream.receiver, call.rank) for message in call.writes)


def pairs_of(model: Model, call: PendingCall) -> set[tuple[str, str]]:
    """Return each state that a scripted peer is in, paired with the call as that peer sees it."""
    pairs: set[tuple[str, str]] = set()
    for index, peer in enumerate(model.scripted_peers):
        if seen_as := _as_seen_by_peer(call, is_addressed=index == call.index):
            pairs.update((state, seen_as) for state in _states(model, peer, call))
    return pairs


def _as_seen_by_peer(call: PendingCall, *, is_addressed: bool) -> str | None:
    if call.has_bad_index:
        return "bad index"
    if call.verb in ("send", "recv"):
        whom = "it" if is_addressed else "another"
        return f"send to {whom}" if call.verb == "send" else f"recv from {whom}"
    if call.is_round:
        return "round"
    return "close" if call.verb == "close" else None


def _states(model: Model, peer: int, call: PendingCall) -> list[str]:
    inward, states = model.streams[peer, call.rank], []
    if inward.unfinished and inward.ending:
        states.append("torn")
    elif inward.unfinished:
        states.append("inside a count" if inward.unfinished.written < 4 else "inside the values")
    elif inward.ending:
        states.append("half-closed" if inward.ending == "half-closes" else "ended")
    if inward.unclaimed and inward.unclaimed[0].is_whole:
        states.append("frames unread")
    if model.streams[call.rank, peer].reading != "reads again":
        states.append("not reading")
    if inward.failed_call not in (None, call):
        states.append("failed")
    return states or ["idle"]


def reach_words(pairs: Collection[tuple[str, str]]) -> str:
    """Return the run's note on how many pairs were reached."""
    every = len(STATES) * len(CALLS)
    return (
        f"generated scenarios covered {len(pairs)} of the {every} combinations of a call and a"
        " peer's state"
    )
