"""Lists the scenes that follow a plain run, each with its rules, control and diagnoses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from conformance.harness.program_world import ProgramWorld
from conformance.model.violation import Check
from conformance.tools.probe import as_coordinator, as_worker, sums
from conformance.tools.probe.script import Script

PLAIN = "plain"
BETWEEN_ROUNDS = "before-the-frame"
# A plain run tests these rules, in either role.
PLAIN_RULES = (
    *("join.rank-little-endian", "join.no-answer"),
    *("frame.count-little-endian", "frame.no-extra-bytes", "allreduce.star"),
)

# The scenes of these rules send bad input, which the program must refuse.
ERROR_RULES = (
    *("mismatch.is-an-error", "failure.end-of-stream", "mismatch.no-result"),
    *("join.rank-in-range", "join.bad-announcement", "join.duplicate-rank"),
)
# A rule's scenes are skipped once a rule that it relies on has failed, since they would fail too.
RELIES_ON = {
    "failure.end-of-stream": ("stream.split",),
    "join.bad-announcement": ("join.rank-in-range",),
    "mismatch.no-result": ("stream.split", "mismatch.is-an-error", "failure.end-of-stream"),
    "join.duplicate-rank": ("join.rank-in-range",),
}

_UNREFUSED = "a frame of another length than the buffer's is not refused"
_UNREPORTED = "the end of the stream is not reported as an error"
_FAILED_ROUND = "the coordinator sends a result although the round failed"
_EARLY = "the coordinator answers before it has every worker's frame"
_IN_PIECES = "a frame that arrives in pieces is not read correctly"
_LOST = "bytes that are read beyond the end of the {} are lost"
_AFTER_ANY_ERROR = {
    Check.ALIVE: "the program crashes in place of an error",
    Check.ERROR: "the program exits with status 0 after bad input",
}
_AT_THE_END = {
    Check.NO_FRAME: _UNREPORTED,
    Check.ERROR: _UNREPORTED,
    Check.END: "the end of the stream is missed",
}
_LENGTH_CHANGES = {"longer": 1, "shorter": -1, "longer-by-2^16": 2**16}
_CUTS = {BETWEEN_ROUNDS: 0, "in-the-count": 2, "after-the-count": 4, "in-the-last-value": -1}
# The scenes of these variants are played again in a later round.
_REPEATED = ("result", "longer", "in-the-last-value")
_OUT_OF_RANGE = {0: "rank 0", 2: "a rank equal to the world size", 3: "a rank above the world size"}
# A coordinator that reads only a rank's low bytes, or drops its top bit, takes these for rank 1.
_FAR_RANKS = (2**16 + 1, 2**31 + 1)
# The control of a split pauses for longer than the split takes, so that a program with a time
# budget runs out of it in both.
_CONTROL_SECONDS = 0.1

Body = Callable[[ProgramWorld], object]


@dataclass(frozen=True)
class Scene:
    """One test of the program."""

    # If the scene passes, all these rules pass. A failure goes under the first, unless `rule_of`
    # finds a better one.
    rules: tuple[str, ...]
    role: str
    variant: str
    # The default serves a scene that only labels a result, and is never played.
    body: Body = lambda _: None
    # The same steps without the one that the scene tests. None if a failure needs no confirming.
    control: Body | None = None
    # The diagnosis to give if a check fails. Each assumes that the plain run passed.
    causes: Mapping[Check, str] = field(default_factory=dict)
    # Whether the scene may be skipped for a program that often ends before reaching it.
    is_optional: bool = False
    # Whether exit status 0 may mean that the program had finished before the bad input came.
    may_have_stopped: bool = False
    # Played once a failure is certain, to gather more evidence of its cause.
    longer_body: Body | None = None


def of_worker(script: Script) -> Iterator[Scene]:
    def scene(rule: str, variant: str, body: Body, causes: Mapping[Check, str]) -> Scene:
        control = partial(as_worker.replay, script=script, index=script.first)
        return Scene((rule,), "worker", variant, body, control, _with_errors(rule, causes))

    pieces = dict.fromkeys((Check.WAITING, Check.SUCCESS, Check.VALUES, Check.ALIVE), _IN_PIECES)
    split = partial(as_worker.split_result, script=script)
    whole = partial(as_worker.replay, script=script, index=script.longest, seconds=_CONTROL_SECONDS)
    yield Scene(("stream.split",), "worker", "result", split, whole, pieces)
    if len(script) > 2 or (len(script) == 2 and script.ends_by_itself):
        body = partial(as_worker.coalesced_results, script=script)
        lost = scene(
            "stream.coalesced", "two-results", body, {Check.SUCCESS: _LOST.format("frame")}
        )
        yield replace(lost, control=partial(body, is_control=True), is_optional=True)
    for name, change in _length_changes(script).items():
        # If the round is the program's last, a worker that accepts the frame exits with status 0.
        checks = (Check.NO_FRAME, Check.ERROR) if script.focus else (Check.NO_FRAME,)
        wrong = partial(as_worker.wrong_length, script=script, change=change)
        yield scene("mismatch.is-an-error", name, wrong, dict.fromkeys(checks, _UNREFUSED))
    for name, kept in _cuts(script).items():
        cut = partial(as_worker.cut_result, script=script, kept=kept)
        yield scene("failure.end-of-stream", name, cut, _AT_THE_END)


def of_coordinator(script: Script) -> Iterator[Scene]:
    scene = partial(_coordinator_scene, script)
    causes = {Check.SUCCESS: "a rank that arrives in pieces is not read correctly"}
    yield scene("stream.split", "rank", as_coordinator.split_rank, causes, 0)
    for index, what in [(1, "frame"), (0, "rank")]:
        if index >= len(script):
            continue
        body = partial(as_coordinator.coalesced, with_rank=what == "rank")
        causes = {Check.SUCCESS: _LOST.format(what)}
        coalesced = scene("stream.coalesced", f"{what}-and-frame", body, causes, index)
        yield replace(coalesced, is_optional=index > 0)
    for rank, words in _OUT_OF_RANGE.items():
        body = partial(as_coordinator.bad_rank, rank=rank, may_go_on=False)
        cause = f"{words} does not end the join with an error"
        causes = dict.fromkeys((Check.NO_FRAME, Check.END), cause)
        yield scene("join.rank-in-range", f"rank-{rank}-of-2", body, causes, 0)
    for rank in _FAR_RANKS:
        body = partial(as_coordinator.bad_rank, rank=rank, may_go_on=True)
        causes = {Check.NO_FRAME: "a rank far out of range is taken for a worker"}
        yield scene("join.bad-announcement", f"rank-{rank}", body, causes, 0)
    for name, change in _length_changes(script).items():
        body = partial(as_coordinator.wrong_length, change=change)
        yield scene("mismatch.is-an-error", name, body, {Check.NO_FRAME: _UNREFUSED}, script.first)
    for name, kept in _cuts(script).items():
        body = partial(as_coordinator.cut_frame, kept=kept)
        yield scene("failure.end-of-stream", name, body, _AT_THE_END, script.first)


def again_later(scenes_of: Callable[[Script], Iterator[Scene]], script: Script) -> Iterator[Scene]:
    """Yield the scenes, and then a few of them again for a later round."""
    yield from scenes_of(script)
    if later := script.later():
        repeated = (scene for scene in scenes_of(later) if scene.variant in _REPEATED)
        yield from (in_round(scene, later) for scene in repeated)


def in_round(scene: Scene, script: Script) -> Scene:
    """If the script has a `focus`, return the scene made optional and named after that round."""
    if script.focus is None:
        return scene
    variant = f"{scene.variant}-in-round-{script.focus + 1}"
    # A worker proves that it has reached the round by sending its frame. A coordinator gives no
    # sign, so it may have finished already.
    is_coordinator = scene.role == "coordinator"
    return replace(scene, variant=variant, is_optional=True, may_have_stopped=is_coordinator)


def of_larger_world(script: Script) -> Iterator[Scene]:
    scene, failed = partial(_coordinator_scene, script), {Check.NO_FRAME: _FAILED_ROUND}
    for rank in (1, script.world_size - 1):
        body = partial(as_coordinator.wrong_length, change=1, rank=rank)
        yield scene("mismatch.no-result", f"rank-{rank}-longer", body, failed, script.first)
    body = partial(as_coordinator.cut_frame, kept=-1)
    yield scene("mismatch.no-result", "last-rank-cut", body, failed, script.first)
    accepted = {Check.NO_FRAME: "a duplicate rank is accepted"}
    yield scene("join.duplicate-rank", "rank-1-twice", as_coordinator.duplicate_rank, accepted, 0)


def of_sum(script: Script) -> Scene:
    """Return the basic test of the sum for the script's world size. Other tests rely on it."""
    size, length = script.world_size, len(script.results[script.longest])
    if size == 2:
        rules: tuple[str, ...] = ("allreduce.star", "frame.values-little-endian")
        return _sum_scene(script, rules, "large-values", sums.single(length))
    rules = ("sum.rank-order", "sum.float32", "allreduce.star")
    scene = _sum_scene(script, rules, f"world-of-{size}", sums.order_sensitive(size, length))
    return replace(scene, causes={Check.NO_FRAME: _EARLY})


def of_another_order(script: Script) -> Scene:
    """Return a scene whose workers connect and send out of rank order, with their usual values."""
    early = replace(script, focus=0)
    body = partial(sums.result_of, script=early, table=np.array(script.rounds[0]))
    text = "the program works only if the workers connect and send in rank order"
    causes = {Check.SUCCESS: text, Check.LISTENER: text, Check.NO_FRAME: _EARLY}
    control = partial(body, in_rank_order=True)
    return Scene(("allreduce.star",), "coordinator", "out-of-order", body, control, causes)


def of_split_frame(script: Script) -> Scene:
    columns = sums.single(len(script.results[script.longest]))
    whole = partial(sums.check_sum, script=script, columns=columns)
    causes = dict.fromkeys((Check.SUCCESS, Check.VALUES, Check.NO_FRAME, Check.ALIVE), _IN_PIECES)
    body = partial(whole, in_pieces=True)
    return in_round(Scene(("stream.split",), "coordinator", "frame", body, whole, causes), script)


def of_special_sums(script: Script) -> Iterator[Scene]:
    size, scene = script.world_size, partial(_sum_scene, script)
    first = scene(("sum.rank-order",), "own-values-first", sums.after_cancelling(size, ()))
    yield replace(first, causes={Check.VALUES: "the coordinator's values are not added first"})
    subnormals = sums.after_cancelling(size, (0x00012345, 0x00000001), (0x807FFFFF, 0x00800000))
    yield scene(("sum.subnormals",), "after-cancelling", subnormals)
    yield scene(("sum.non-finite",), "overflow-and-nan", sums.non_finite(size))


def _sum_scene(
    script: Script, rules: tuple[str, ...], variant: str, columns: sums.Columns
) -> Scene:
    body = partial(sums.check_sum, script=script, columns=columns)
    control = partial(sums.check_scale, script=script)
    longer = partial(body, gathers_evidence=True)
    return in_round(Scene(rules, "coordinator", variant, body, control, longer_body=longer), script)


def _coordinator_scene(
    script: Script,
    rule: str,
    variant: str,
    body: Callable[..., None],
    causes: Mapping[Check, str],
    index: int,
) -> Scene:
    """Return a scene whose control replays the rounds up to and including round `index`."""
    control = partial(as_coordinator.replay, script=script, index=index)
    played = partial(body, script=script)
    return Scene((rule,), "coordinator", variant, played, control, _with_errors(rule, causes))


def _with_errors(rule: str, causes: Mapping[Check, str]) -> Mapping[Check, str]:
    """Return `causes`, plus the diagnoses of a bad ending if the rule's scenes send bad input."""
    return {**_AFTER_ANY_ERROR, **causes} if rule in ERROR_RULES else causes


def _length_changes(script: Script) -> dict[str, int]:
    length = len(script.frame(script.first))
    return {name: change for name, change in _LENGTH_CHANGES.items() if length + change >= 0}


def _cuts(script: Script) -> dict[str, int]:
    """Return how many bytes of a frame to keep, for each cut that suits this program.

    Do not cut between rounds if the program runs until its peer closes.
    """
    has_values = bool(script.filled)
    wanted = {0: script.ends_by_itself, 2: True, 4: has_values, -1: has_values}
    return {name: size for name, size in _CUTS.items() if wanted[size]}
