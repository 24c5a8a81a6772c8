"""Mistakes in joining, and in what a rank knows of itself."""

from dataclasses import replace

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import Evidence
from conformance.diagnosis.sketch import Sketch
from conformance.harness.world import World
from conformance.model.events import Reused
from conformance.model.violation import Check
from conformance.spec.oracle import u32
from conformance.spec.rules import MAX_WORLD_SIZE

JOINING = Causes[Evidence]()


def _join_with_answer(world: World) -> None:
    world.listen()
    joining = world.start_worker(1, 2)
    world.accepted().write(u32(2))
    joining.wait()


def _join_with_spare_worker(world: World) -> None:
    joining = world.start_coordinator(2)
    world.scripted_worker(1).settle()
    world.late_worker(2)
    joining.wait()


@JOINING.add("the transport reports a wrong rank", "info.rank")
def wrong_own_rank(e: Evidence) -> object:
    return e.check is Check.OWN_RANK


@JOINING.add("the transport reports a wrong world size")
def wrong_world_size(e: Evidence) -> object:
    return e.check is Check.WORLD_SIZE


@JOINING.add("a new transport keeps state from an earlier one", "join.starts-afresh")
def state_is_kept(e: Evidence) -> object:
    if not (any(it.lane == e.lane for it in e.all(Reused)) and e.control_passes):
        return False
    return e.rule_id == "join.starts-afresh" or not e.passes(replace(e.sketch.control(), lives=2))


@JOINING.add("a world size of 0 is not refused", "join.world-size-positive")
def empty_world(e: Evidence) -> object:
    return e.verb == "coordinator" and e.size == 0 and e.is_not_refused


@JOINING.add("a world size beyond 32 bits is not refused", "limit.world-size")
def absurd_world(e: Evidence) -> object:
    return e.verb == "coordinator" and e.size >= 2**32 and e.is_not_refused


@JOINING.add("worker rank 0 is not refused", "join.worker-rank-positive")
def worker_rank_zero(e: Evidence) -> object:
    return e.verb == "worker" and e.number == 0 and e.is_not_refused


@JOINING.add("a rank beyond 32 bits is not refused", "limit.rank")
def absurd_rank(e: Evidence) -> object:
    return e.verb == "worker" and e.number >= 2**32 and e.is_not_refused


@JOINING.add("the worker checks its rank only after connecting", "join.worker-rank-positive")
def late_rank_check(e: Evidence) -> object:
    return e.check is Check.NO_CONNECTION and e.number == 0


@JOINING.add("the worker connects more than once", "join.rank-little-endian")
def connects_twice(e: Evidence) -> object:
    return e.role == "worker" and len(e.connections) > 1


@JOINING.add("the worker reports success without a connection")
def success_without_connection(e: Evidence) -> object:
    is_due = e.check in (Check.ERROR, Check.CONNECTION)
    return is_due and e.verb == "worker" and e.has_joined and not e.connections


@JOINING.add("the worker does not write its rank when it joins", "join.rank-little-endian")
def rank_not_written(e: Evidence) -> object:
    return e.check is Check.ANNOUNCEMENT and e.stream and not e.stream.received


@JOINING.add("the rank is followed by other bytes", "join.rank-little-endian")
def bytes_after_rank(e: Evidence) -> object:
    return e.check is Check.SILENCE and e.last_verb == "worker"


@JOINING.add("the coordinator answers a worker's rank", "join.no-answer")
def rank_is_answered(e: Evidence) -> object:
    only_read = all(call.verb == "recv" for call in e.calls[1:]) and e.last_verb != "close"
    return e.check is Check.SILENCE and e.role == "coordinator" and only_read


@JOINING.add("the worker waits for an answer to its rank", "join.no-answer")
def answer_is_awaited(e: Evidence) -> object:
    is_stuck = e.verb == "worker" and e.kind == "hang" and e.connections
    return is_stuck and not e.control_passes and e.survives(_join_with_answer)


@JOINING.add("the coordinator waits for one worker too many", "join.waits-for-all")
def spare_worker_is_awaited(e: Evidence) -> object:
    is_stuck = e.verb == "coordinator" and e.kind == "hang" and not e.passes(Sketch(e.role))
    return is_stuck and e.survives(_join_with_spare_worker)


@JOINING.add("{rank} does not end the join with an error", "join.rank-in-range")
def rank_out_of_range(e: Evidence) -> object:
    names = {0: "rank 0", e.size: "a rank equal to the world size"}
    near = [it.rank for it in e.strays if it.rank in (0, e.size, e.size + 1)]
    if not (near and e.verb == "coordinator" and e.is_not_refused and e.control_passes):
        return False
    return {"rank": names.get(near[0] or 0, "a rank above the world size")}


@JOINING.add("a rank far out of range is taken for a worker", "join.bad-announcement")
def far_rank_takes_slot(e: Evidence) -> object:
    has_far_rank = any((it.rank or 0) > e.size + 1 for it in e.strays)
    return has_far_rank and (e.has_joined or e.kind == "crash") and e.control_passes


@JOINING.add("fewer than four bytes are taken for a rank", "join.bad-announcement")
def short_rank_takes_slot(e: Evidence) -> object:
    has_short_rank = any(it.rank is None and it.hung_up for it in e.strays)
    return has_short_rank and e.has_joined and e.control_passes


@JOINING.add("a duplicate rank is accepted", "join.duplicate-rank")
def duplicate_rank(e: Evidence) -> object:
    has_duplicate = any(0 < (it.rank or 0) < e.size for it in e.strays)
    return has_duplicate and e.has_joined and e.control_passes


@JOINING.add("the join returns before every worker has announced itself", "join.waits-for-all")
def join_returns_early(e: Evidence) -> object:
    is_coordinating = e.role == "coordinator" and e.has_joined
    is_scripted = e.returned_early or e.connections
    return is_coordinating and is_scripted and len(e.peers) < e.size - 1


@JOINING.add("the join fails unless workers connect in rank order", "peer.index-follows-rank")
def needs_rank_order(e: Evidence) -> object:
    if not (e.verb == "coordinator" and e.sketch.order and e.control_passes):
        return False
    return not e.passes(replace(e.sketch.control(), order=e.sketch.order))


@JOINING.add("a stray connection {effect} the join")
def stray_disturbs_join(e: Evidence) -> object:
    if not (e.verb == "coordinator" and e.strays and e.check is not Check.ERROR):
        return False
    effect = {"error": "ends", "crash": "ends", "hang": "blocks"}.get(e.kind)
    is_open = e.check in (Check.SUCCESS, Check.WAITING, Check.REPLY, Check.ALIVE, Check.LISTENER)
    return effect and is_open and e.control_passes and {"effect": effect}


@JOINING.add("a failed join leaves its connections open", "join.failure-releases-workers")
def failed_join_leaks(e: Evidence) -> object:
    return e.check is Check.END and e.last_verb == "coordinator" and e.status == "error"


@JOINING.add("a world of 1 is not handled", "allreduce.world-of-one")
def world_of_one(e: Evidence) -> object:
    if e.role != "coordinator" or e.size != 1 or e.control_passes:
        return False
    return e.passes(replace(e.sketch, size=2))


@JOINING.add("the coordinator cannot join a world this large", "range.world-size")
def world_too_large(e: Evidence) -> object:
    if not (e.verb == "coordinator" and e.size <= MAX_WORLD_SIZE and not e.has_joined):
        return False
    return not e.control_passes and e.passes(Sketch.plain(e.role, None)) and e.size > 5


@JOINING.add("IPv6 addresses are not understood", "address.ipv6")
def no_ipv6(e: Evidence) -> object:
    return e.address.startswith("[") and len(e.calls) == 1 and e.control_passes


@JOINING.add("a host name is not resolved, or not to all its addresses", "address.localhost")
def no_host_names(e: Evidence) -> object:
    return e.address.startswith("localhost") and len(e.calls) == 1 and e.control_passes


@JOINING.add("SO_REUSEADDR is not set, or the listener is never closed", "address.rebind")
def no_rebind(e: Evidence) -> object:
    is_refused = e.verb == "coordinator" and e.kind == "error" and not e.connections
    return e.rule_id == "address.rebind" and is_refused and e.control_passes


@JOINING.add("the coordinator listens on more addresses than it was given", "address.bind-as-asked")
def binds_everything(e: Evidence) -> object:
    return e.check is Check.ONE_ADDRESS
