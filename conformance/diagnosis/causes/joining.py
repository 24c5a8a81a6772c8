"""Causes in the join, and in the rank and world size that a transport reports."""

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
def wrong_own_rank(evidence: Evidence) -> object:
    return evidence.check is Check.OWN_RANK


@JOINING.add("the transport reports a wrong world size")
def wrong_world_size(evidence: Evidence) -> object:
    return evidence.check is Check.WORLD_SIZE


@JOINING.add("a new transport keeps state from an earlier one", "join.starts-afresh")
def state_is_kept(evidence: Evidence) -> object:
    is_reused = any(reused.lane == evidence.lane for reused in evidence.all(Reused))
    if not (is_reused and evidence.control_passes):
        return False
    twice = replace(evidence.sketch.control(), lives=2)
    return evidence.rule_id == "join.starts-afresh" or not evidence.passes(twice)


@JOINING.add("a world size of 0 is not refused", "join.world-size-positive")
def empty_world(evidence: Evidence) -> object:
    return evidence.verb == "coordinator" and evidence.size == 0 and evidence.is_not_refused


@JOINING.add("a world size beyond 32 bits is not refused", "limit.world-size")
def absurd_world(evidence: Evidence) -> object:
    return evidence.verb == "coordinator" and evidence.size >= 2**32 and evidence.is_not_refused


@JOINING.add("worker rank 0 is not refused", "join.worker-rank-positive")
def worker_rank_zero(evidence: Evidence) -> object:
    return evidence.verb == "worker" and evidence.rank == 0 and evidence.is_not_refused


@JOINING.add("a rank beyond 32 bits is not refused", "limit.rank")
def absurd_rank(evidence: Evidence) -> object:
    return evidence.verb == "worker" and evidence.rank >= 2**32 and evidence.is_not_refused


@JOINING.add("the worker checks its rank only after connecting", "join.worker-rank-positive")
def late_rank_check(evidence: Evidence) -> object:
    return evidence.check is Check.NO_CONNECTION and evidence.rank == 0


@JOINING.add("the worker connects more than once", "join.rank-little-endian")
def connects_twice(evidence: Evidence) -> object:
    return evidence.role == "worker" and len(evidence.connections) > 1


@JOINING.add("the worker reports success without a connection")
def success_without_connection(evidence: Evidence) -> object:
    has_symptom = evidence.check in (Check.ERROR, Check.CONNECTION)
    return (
        has_symptom
        and evidence.verb == "worker"
        and evidence.has_joined
        and not evidence.connections
    )


@JOINING.add("the worker does not write its rank when it joins", "join.rank-little-endian")
def rank_not_written(evidence: Evidence) -> object:
    return evidence.check is Check.ANNOUNCEMENT and evidence.stream and not evidence.stream.received


@JOINING.add("the rank is followed by other bytes", "join.rank-little-endian")
def bytes_after_rank(evidence: Evidence) -> object:
    return evidence.check is Check.SILENCE and evidence.last_verb == "worker"


@JOINING.add("the coordinator answers a worker's rank", "join.no-answer")
def rank_is_answered(evidence: Evidence) -> object:
    only_read = (
        all(call.verb == "recv" for call in evidence.calls[1:]) and evidence.last_verb != "close"
    )
    return evidence.check is Check.SILENCE and evidence.role == "coordinator" and only_read


@JOINING.add("the worker waits for an answer to its rank", "join.no-answer")
def answer_is_awaited(evidence: Evidence) -> object:
    is_stuck = evidence.verb == "worker" and evidence.kind == "hang" and evidence.connections
    return is_stuck and not evidence.control_passes and evidence.survives(_join_with_answer)


@JOINING.add("the coordinator waits for one worker too many", "join.waits-for-all")
def spare_worker_is_awaited(evidence: Evidence) -> object:
    is_stuck = (
        evidence.verb == "coordinator"
        and evidence.kind == "hang"
        and not evidence.passes(Sketch(evidence.role))
    )
    return is_stuck and evidence.survives(_join_with_spare_worker)


@JOINING.add("{rank} does not end the join with an error", "join.rank-in-range")
def rank_out_of_range(evidence: Evidence) -> object:
    names = {0: "rank 0", evidence.size: "a rank equal to the world size"}
    near = [
        stray.rank
        for stray in evidence.strays
        if stray.rank in (0, evidence.size, evidence.size + 1)
    ]
    if not (
        near
        and evidence.verb == "coordinator"
        and evidence.is_not_refused
        and evidence.control_passes
    ):
        return False
    return {"rank": names.get(near[0] or 0, "a rank above the world size")}


@JOINING.add("a rank far out of range is taken for a worker", "join.bad-announcement")
def far_rank_takes_slot(evidence: Evidence) -> object:
    has_far_rank = any((stray.rank or 0) > evidence.size + 1 for stray in evidence.strays)
    return (
        has_far_rank
        and (evidence.has_joined or evidence.kind == "crash")
        and evidence.control_passes
    )


@JOINING.add("fewer than four bytes are taken for a rank", "join.bad-announcement")
def short_rank_takes_slot(evidence: Evidence) -> object:
    has_short_rank = any(stray.rank is None and stray.hung_up for stray in evidence.strays)
    return has_short_rank and evidence.has_joined and evidence.control_passes


@JOINING.add("a duplicate rank is accepted", "join.duplicate-rank")
def duplicate_rank(evidence: Evidence) -> object:
    has_duplicate = any(0 < (stray.rank or 0) < evidence.size for stray in evidence.strays)
    return has_duplicate and evidence.has_joined and evidence.control_passes


@JOINING.add("the join returns before every worker has announced itself", "join.waits-for-all")
def join_returns_early(evidence: Evidence) -> object:
    is_coordinating = evidence.role == "coordinator" and evidence.has_joined
    is_scripted = evidence.returned_early or evidence.connections
    return is_coordinating and is_scripted and len(evidence.peers) < evidence.size - 1


@JOINING.add("the join fails unless workers connect in rank order", "peer.index-follows-rank")
def needs_rank_order(evidence: Evidence) -> object:
    if not (evidence.verb == "coordinator" and evidence.sketch.order and evidence.control_passes):
        return False
    return not evidence.passes(replace(evidence.sketch.control(), order=evidence.sketch.order))


@JOINING.add("a stray connection {effect} the join")
def stray_disturbs_join(evidence: Evidence) -> object:
    if not (
        evidence.verb == "coordinator" and evidence.strays and evidence.check is not Check.ERROR
    ):
        return False
    effect = {"error": "ends", "crash": "ends", "hang": "blocks"}.get(evidence.kind)
    checks = (Check.SUCCESS, Check.WAITING, Check.REPLY, Check.ALIVE, Check.LISTENER)
    return effect and evidence.check in checks and evidence.control_passes and {"effect": effect}


@JOINING.add("a failed join leaves its connections open", "join.failure-releases-workers")
def failed_join_leaks(evidence: Evidence) -> object:
    return (
        evidence.check is Check.END
        and evidence.last_verb == "coordinator"
        and evidence.status == "error"
    )


@JOINING.add("a world of 1 is not handled", "allreduce.world-of-one")
def world_of_one(evidence: Evidence) -> object:
    if evidence.role != "coordinator" or evidence.size != 1 or evidence.control_passes:
        return False
    return evidence.passes(replace(evidence.sketch, size=2))


@JOINING.add("the coordinator cannot join a world this large", "range.world-size")
def world_too_large(evidence: Evidence) -> object:
    if not (
        evidence.verb == "coordinator"
        and evidence.size <= MAX_WORLD_SIZE
        and not evidence.has_joined
    ):
        return False
    return (
        not evidence.control_passes
        and evidence.passes(Sketch.plain(evidence.role, None))
        and evidence.size > 5
    )


@JOINING.add("IPv6 addresses are not understood", "address.ipv6")
def no_ipv6(evidence: Evidence) -> object:
    return evidence.address.startswith("[") and len(evidence.calls) == 1 and evidence.control_passes


@JOINING.add("a host name is not resolved, or not to all its addresses", "address.localhost")
def no_host_names(evidence: Evidence) -> object:
    return (
        evidence.address.startswith("localhost")
        and len(evidence.calls) == 1
        and evidence.control_passes
    )


@JOINING.add("SO_REUSEADDR is not set, or the listener is never closed", "address.rebind")
def no_rebind(evidence: Evidence) -> object:
    is_refused = (
        evidence.verb == "coordinator" and evidence.kind == "error" and not evidence.connections
    )
    return evidence.rule_id == "address.rebind" and is_refused and evidence.control_passes


@JOINING.add("the coordinator listens on more addresses than it was given", "address.bind-as-asked")
def binds_everything(evidence: Evidence) -> object:
    return evidence.check is Check.ONE_ADDRESS
