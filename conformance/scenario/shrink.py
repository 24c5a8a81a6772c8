"""The search for the shortest scenario that still shows a failure."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import TypeVar

from conformance.model.violation import Check, Violation
from conformance.scenario.editing import compact, repaired, rewritten, unrolled
from conformance.scenario.printing import text_of
from conformance.scenario.steps import (
    Call,
    End,
    Fault,
    Join,
    NewWorld,
    RankStep,
    Repeat,
    Scenario,
    Step,
    Values,
    Wait,
    Write,
    count_steps,
    frame_bytes,
    leaves,
)

Example = TypeVar("Example")

_SHORT = 400
# Halves, quarters and eighths are left out before anything finer is tried.
_COARSE_CUTS = 3


def descend(
    failing: Example,
    simpler: Callable[[Example], Iterable[Example]],
    retry: Callable[[Example, Example], Example | None],
    deadline: float,
) -> Example:
    """Take one simplification after another, until none fails or the time is up.

    `retry` gets a candidate and the best so far, and returns what to go on with if it fails.
    """
    place = 0
    while time.monotonic() < deadline:
        # Those before the last success have just been tried, so they wait for the next pass.
        for number, candidate in enumerate(islice(simpler(failing), place, None), place):
            if time.monotonic() >= deadline:
                break
            if (better := retry(candidate, failing)) is not None:
                failing, place = better, max(number - 1, 1)
                break
        else:
            if not place:
                break
            place = 0
    return failing


def shrink(scenario: Scenario, fails: Callable[[Scenario], bool], deadline: float) -> Scenario:
    tried: set[Scenario] = set()

    def retry(candidate: Scenario, best: Scenario) -> Scenario | None:
        if candidate in tried:
            return None
        legal = repaired(candidate)
        short = legal and _tidied(legal)
        is_new = short not in tried
        tried.update([candidate, short or ()])
        return (
            short if short and is_new and _weight(short) < _weight(best) and fails(short) else None
        )

    return descend(compact(scenario), _simpler, retry, deadline)


def is_alike(one: Violation, other: Violation) -> bool:
    """Whether two violations can be the same fault. Otherwise the search would drift to another."""
    if one.rule and other.rule and "should" in (one.rule.level, other.rule.level):
        return one.rule == other.rule
    if Check.UNCHANGED_BUFFER in (one.check, other.check):
        return one.check == other.check
    return one.kind == other.kind


def _tidied(scenario: Scenario) -> Scenario:
    """Steps beside a short repeat may belong in it."""
    forms = [scenario, unrolled(scenario)] if count_steps(scenario) < _SHORT else [scenario]
    return min(map(compact, forms), key=_weight)


def _weight(scenario: Scenario) -> tuple[int, ...]:
    steps = list(leaves(scenario))
    worlds = [step for step in steps if isinstance(step, NewWorld)]
    arrays = [values for step in steps for values in _arrays(step)]
    return (
        sum(world.port is None for world in worlds),
        len(steps),
        count_steps(scenario),
        sum(values.length for values in arrays),
        len(text_of(scenario)),
        sum(world.port or 0 for world in worlds),
    )


def _arrays(step: Step) -> tuple[Values, ...]:
    if isinstance(step, Call) and step.values:
        return (step.values,)
    return step.frames if isinstance(step, Write) else ()


def _simpler(scenario: Scenario) -> Iterator[Scenario]:
    """The boldest first."""
    steps = list(leaves(scenario))
    for start, step in enumerate(scenario):
        if start and isinstance(step, NewWorld):
            yield scenario[start:]
            yield scenario[:start]
    yield rewritten(scenario, _with_plain_values)
    lengths = sorted({values.length for step in steps for values in _arrays(step)}, reverse=True)
    yield rewritten(scenario, partial(_with_lengths, dict.fromkeys(lengths, 3)))
    counts = list(_halves(len(steps) // 2)) or [1]
    yield from _without_runs(scenario, counts[:_COARSE_CUTS])
    size = max(step.size for step in steps if isinstance(step, NewWorld))
    for count in _halves(size - 2):
        for lowest in range(size - count, 0, -count):
            yield rewritten(scenario, partial(_without_ranks, range(lowest, lowest + count)))
    if count_steps(scenario) < _SHORT:
        # With all writes first, the calls that are alike stand together.
        world, *others = unrolled(scenario)
        yield world, *sorted(others, key=lambda step: not isinstance(step, Write))
    yield from _without_runs(scenario, counts[_COARSE_CUTS:])
    # A call and the write that it reads can only go together.
    for first, second in pairwise(steps[1:]):
        yield rewritten(scenario, partial(_unless_among, {id(first), id(second)}))
    for length in lengths:
        for shorter in _smaller(length):
            yield rewritten(scenario, partial(_with_lengths, {length: shorter}))
    for old in _all_steps(scenario):
        for new in _simpler_steps(old):
            yield rewritten(scenario, partial(_replacing, old, new))


def _without_runs(scenario: Scenario, counts: list[int]) -> Iterator[Scenario]:
    steps = list(leaves(scenario))
    for count in counts:
        for end in range(len(steps), 1, -count):
            doomed = {id(step) for step in steps[max(end - count, 1) : end]}
            yield rewritten(scenario, partial(_unless_among, doomed))


def _with_plain_values(step: Step) -> Step:
    if isinstance(step, Call) and step.values:
        return replace(step, values=Values(step.values.length))
    if isinstance(step, Write):
        return replace(step, frames=tuple(Values(values.length) for values in step.frames))
    return step


def _with_values(old: Values, new: Values, step: Step) -> Step:
    if isinstance(step, Write):
        return replace(step, frames=tuple(new if it is old else it for it in step.frames))
    return replace(step, values=new) if isinstance(step, Call) else step


def _halves(number: int) -> Iterator[int]:
    while number > 0:
        yield number
        number //= 2


def _smaller(number: int) -> list[int]:
    """Limits are mostly powers of two, so those and their neighbours stand in for a bisection."""
    power = 1 << max(number - 1, 1).bit_length() - 1
    smaller = (1, 3, 67, number // 16, power // 2 + 1, power, power + 1, (power + number) // 2)
    return sorted({other for other in smaller if 0 < other < number})


def _all_steps(scenario: Scenario) -> Iterator[Step]:
    for step in scenario:
        yield step
        if isinstance(step, Repeat):
            yield from _all_steps(step.steps)


def _unless_among(doomed: set[int], step: Step) -> Step | None:
    return None if id(step) in doomed else step


def _replacing(old: Step, new: Step, step: Step) -> Step:
    return new if step is old else step


def _simpler_steps(step: Step) -> Iterator[Step]:
    yield _with_plain_values(step)
    for values in _arrays(step):
        for word, _ in Counter(values.literal).most_common(2):
            yield _with_values(values, replace(values, literal=(word,) * values.length), step)
    if isinstance(step, RankStep):
        yield from (replace(step, ranks=fewer) for fewer in _parts(step.ranks))
    match step:
        case NewWorld():
            yield replace(step, has_small_buffers=False, deadline=0)
        case Repeat():
            yield from (replace(step, times=times) for times in _smaller(step.times))
        case Wait():
            yield from (Wait(seconds) for seconds in (0, 0.1, 1.2) if seconds < step.seconds)
        case Call():
            yield from (replace(step, peers=fewer) for fewer in _parts(step.peers or range(0)))
        case Write():
            yield replace(step, up_to=None)
            for count in _smaller(len(step.frames)):
                yield replace(step, frames=step.frames[:count])
                yield replace(step, frames=step.frames[-count:])
        case Join():
            yield replace(step, up_to=None)
        case End(how="half-closes"):
            yield replace(step, how="closes")
        case Fault():
            yield replace(step, offset=0)


def _parts(ranks: range) -> Iterator[range]:
    for count in _smaller(len(ranks)):
        yield ranks[:count]
        yield ranks[-count:]


def _with_lengths(lengths: dict[int, int], step: Step) -> Step:
    def changed(values: Values) -> Values:
        length = lengths.get(values.length, values.length)
        if length > values.length:
            return values
        return replace(values, length=length, literal=values.literal[:length])

    if isinstance(step, Call) and step.values:
        return replace(step, values=changed(step.values))
    if not isinstance(step, Write) or not step.frames:
        return step
    frames = tuple(map(changed, step.frames))
    up_to = step.up_to and min(step.up_to, frame_bytes(frames[-1].length) - 1)
    return replace(step, frames=frames, up_to=up_to)


def _without_ranks(gone: range, step: Step) -> Step | None:
    def moved(rank: int) -> int:
        return rank - min(max(rank - gone.start, 0), len(gone))

    def left(ranks: range) -> range:
        kept = [moved(rank) for rank in ranks if rank not in gone]
        return range(kept[0], kept[-1] + ranks.step, ranks.step) if kept else range(0)

    match step:
        case NewWorld():
            return replace(step, size=moved(step.size), port=step.port and moved(step.port))
        case Fault() if step.sender in gone or step.receiver in gone:
            return None
        case Fault():
            number = moved(step.number) if step.kind in ("stop", "kill") else step.number
            return replace(
                step, sender=moved(step.sender), receiver=moved(step.receiver), number=number
            )
        case Call(peers=range() as peers):
            step = replace(step, peers=left(peers))
            if not step.peers:
                return None
        case Join(announces=int(rank)):
            step = replace(step, announces=moved(rank))
    if isinstance(step, RankStep):
        return replace(step, ranks=left(step.ranks)) if left(step.ranks) else None
    return step
