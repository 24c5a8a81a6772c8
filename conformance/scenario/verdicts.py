"""Which outcomes of a call are legal in the model's present state, and which rule says so."""

from collections.abc import Collection

from conformance.scenario.model import Model
from conformance.scenario.streams import ModelMessage, PendingCall

STALE_ROUND = "mismatch.no-stale-round"
# With more than this unread, some bytes may reach a socket only after its close.
_SURELY_ARRIVED_BYTES = 30_000
# If a scenario cannot be shrunk below one of these, that one is its point.
_DOMINANT = ("history.backlog", "history.long-life", "failure.end-of-stream")

STATES = (
    *("idle", "inside a count", "inside the values", "frames unread", "not reading"),
    *("half-closed", "torn", "ended", "failed"),
)
CALLS = (
    *("send to it", "recv from it", "send to another", "recv from another"),
    *("round", "bad index", "close"),
)


def rule_of(model: Model, call: PendingCall) -> str:
    """The rule that a wrong result, a hang or an unexcused error of this call breaks."""
    if call.has_bad_index:
        return "peer.index-in-range"
    if call.lacks_a_stream:
        return "failure.end-of-stream"
    if call.is_round and call.follows_failed_round and model.is_scripted:
        return STALE_ROUND
    if call.has_wrong_header:
        return "mismatch.is-an-error" if call.is_round else "join.rank-in-range"
    if call.verb == "aggregate":
        return "allreduce.aggregator"
    if _writes_to_the_dead(model, call):
        return "failure.dead-peer"
    if dominant := [rule for rule in _DOMINANT if rule in model.circumstances]:
        return dominant[0]
    if any(state != "idle" and "another" in use for state, use in pairs_of(model, call)):
        return "peer.independent"
    if model.circumstances:
        return "stream.combined" if len(model.circumstances) > 1 else min(model.circumstances)
    return _plain_rule(model, call)


def _plain_rule(model: Model, call: PendingCall) -> str:
    if call.is_join:
        return "join.rank-little-endian" if call.rank else "join.waits-for-all"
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
    """True if an error is legal now, in a port that has had none so far."""
    if call.must_fail or call.verb == "close" or _writes_to_the_dead(model, call):
        return True
    return any(message.stream.is_lossy for message in call.reads)


def excuse_for_error(model: Model, call: PendingCall, closing: Collection[int] = ()) -> str | None:
    """The `should` rule that an error breaks, if it breaks no `must` rule.

    Among real ranks the model cannot know who has left so far, so `closing` tells it.
    """
    if call.verb == "aggregate":
        return "allreduce.aggregator"
    if not model.is_scripted:
        is_on_one_worker = not call.rank and call.verb in ("send", "recv")
        has_left = any(rank != call.index + 1 for rank in closing)
        return "peer.outlives-others" if is_on_one_worker and has_left else None
    if any(model.streams[it.stream.receiver, call.rank].ending for it in call.writes):
        return "stream.half-close"
    own = {message.stream.sender for message in call.reads}
    others = (peer for peer in model.peers_of(call.rank) if peer not in own)
    if any(model.streams[peer, call.rank].ending for peer in others):
        return "peer.outlives-others"
    return None


def rule_of_delivery(model: Model, call: PendingCall, message: ModelMessage) -> str | None:
    """The rule that a frame of this call breaks if it never arrives. None if it may be lost."""
    inward = model.streams[message.stream.receiver, call.rank]
    if model.is_gone(inward.sender, call.rank):
        return None
    if model.is_closed and (inward.backlog > _SURELY_ARRIVED_BYTES or model.has_failed_round):
        return None
    if model.is_closed and inward.backlog:
        return "stream.close-over-unread"
    return excuse_for_error(model, call) or rule_of(model, call)


def _writes_to_the_dead(model: Model, call: PendingCall) -> bool:
    return any(model.is_gone(message.stream.receiver, call.rank) for message in call.writes)


def pairs_of(model: Model, call: PendingCall) -> set[tuple[str, str]]:
    """Each state that a scripted peer is in, with what this call is to that peer."""
    pairs: set[tuple[str, str]] = set()
    for index, peer in enumerate(model.peers_of(call.rank) if model.is_scripted else ()):
        if use := _use(call, is_own=index == call.index):
            pairs.update((state, use) for state in _states(model, peer, call))
    return pairs


def _use(call: PendingCall, *, is_own: bool) -> str | None:
    if call.has_bad_index:
        return "bad index"
    if call.verb in ("send", "recv"):
        whom = "it" if is_own else "another"
        return f"send to {whom}" if call.verb == "send" else f"recv from {whom}"
    return "round" if call.is_round else "close" if call.verb == "close" else None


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
    every = len(STATES) * len(CALLS)
    return (
        f"generated scenarios reached {len(pairs)} of the model's {every} pairs of state and call"
    )
