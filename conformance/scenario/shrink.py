"""Searches for the shortest scenario that still shows a failure.

The search is greedy. `_simpler` proposes edits, the boldest first. Each edited scenario is repaired
so that the model accepts it, and is kept if it has a lower `_weight` and still fails.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import TypeVar

from conformance.model.violation import Check, Violation
from conformance.scenario.editing import compact, repaired, rewritten, unrolled, without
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
    all_steps,
    count_steps,
    frame_bytes,
    leaves,
)

Example = TypeVar("Example")

# A scenario of fewer steps than this is also tried with its repeats written out.
_SHORT = 400
# Halves, quarters and eighths of the steps are left out before any finer edit is tried.
_COARSE_CUTS = 3


def descend(
    failing: Example,
    simpler: Callable[[Example], Iterable[Example]],
    retry: Callable[[Example, Example], Example | None],
    deadline: float,
) -> Example:
    """Simplify a failing example until no simpler one fails or the deadline has passed.

    `retry` gets a candidate and the best example so far. It returns the new best example if the
    candidate fails, and otherwise None.
    """
    skipped = 0
    while time.monotonic() < deadline:
        # The candidates before the last success were just tried, so they wait for the next pass.
        for number, candidate in enumerate(islice(simpler(failing), skipped, None), skipped):
            if time.monotonic() >= deadline:
                break
            if (better := retry(candidate, failing)) is not None:
                failing, skipped = better, max(number - 1, 1)
                break
        else:
            if not skipped:
                break
            skipped = 0
    return failing


def shrink(scenario: Scenario, fails: Callable[[Scenario], bool], deadline: float) -> Scenario:
    tried: set[Scenario] = set()

    def retry(candidate: Scenario, best: Scenario) -> Scenario | None:
        if candidate in tried:
            return None
        legal = repaired(candidate)
        if legal is None:
            tried.add(candidate)
            return None
        short = _most_compact(legal)
        is_new = short not in tried
        tried.update([candidate, short])
        return short if is_new and _weight(short) < _weight(best) and fails(short) else None

    return descend(compact(scenario), _simpler, retry, deadline)


def is_alike(first: Violation, second: Violation) -> bool:
    """True if two violations may have the same cause. This keeps a search on one bug."""
    if first.rule and second.rule and "should" in (first.rule.level, second.rule.level):
        return first.rule == second.rule
    if Check.UNCHANGED_BUFFER in (first.check, second.check):
        return first.check == second.check
    return first.kind == second.kind


def _most_compact(scenario: Scenario) -> Scenario:
    """Compact the scenario. Writing out its repeats first may let nearby steps merge into them."""
    forms = [scenario, unrolled(scenario)] if count_steps(scenario) < _SHORT else [scenario]
    return min(map(compact, forms), key=_weight)


def _weight(scenario: Scenario) -> tuple[int, ...]:
    """Return a sort key that is lower for a simpler scenario."""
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
    """Yield edits of the scenario, the boldest first. An edit need not be legal."""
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
        # With all writes first, equal calls stand together and can become a repeat.
        world, *others = unrolled(scenario)
        yield world, *sorted(others, key=lambda step: not isinstance(step, Write))
    yield from _without_runs(scenario, counts[_COARSE_CUTS:])
    # A call and the write that it reads can only be left out together.
    for neighbours in pairwise(steps[1:]):
        yield without(scenario, neighbours)
    for length in lengths:
        for shorter in _smaller(length):
            yield rewritten(scenario, partial(_with_lengths, {length: shorter}))
    for old in all_steps(scenario):
        for new in _simpler_steps(old):
            yield rewritten(scenario, partial(_replacing, old, new))


def _without_runs(scenario: Scenario, counts: list[int]) -> Iterator[Scenario]:
    """For each count, yield the scenario without each run of that many steps, last run first."""
    steps = list(leaves(scenario))
    for count in counts:
        for end in range(len(steps), 1, -count):
            yield without(scenario, steps[max(end - count, 1) : end])


def _with_arrays(step: Step, change: Callable[[Values], Values]) -> Step:
    if isinstance(step, Call) and step.values:
        return replace(step, values=change(step.values))
    if isinstance(step, Write):
        return replace(step, frames=tuple(map(change, step.frames)))
    return step


def _with_plain_values(step: Step) -> Step:
    return _with_arrays(step, lambda values: Values(values.length))


def _with_values(old: Values, new: Values, step: Step) -> Step:
    return _with_arrays(step, lambda values: new if values is old else values)


def _halves(number: int) -> Iterator[int]:
    while number > 0:
        yield number
        number //= 2


def _smaller(number: int) -> list[int]:
    """Return a few smaller numbers, mostly near powers of two, where limits tend to lie."""
    power = 2 ** (max(number - 1, 1).bit_length() - 1)
    smaller = (1, 3, 67, number // 16, power // 2 + 1, power, power + 1, (power + number) // 2)
    return sorted({other for other in smaller if 0 < other < number})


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
    """Shorten the step's arrays. `lengths` maps an old length to a new one."""

    def changed(values: Values) -> Values:
        length = lengths.get(values.length, values.length)
        if length > values.length:
            return values
        return replace(values, length=length, literal=values.literal[:length])

    step = _with_arrays(step, changed)
    if isinstance(step, Write) and step.frames and step.up_to:
        return replace(step, up_to=min(step.up_to, frame_bytes(step.frames[-1].length) - 1))
    return step


def _without_ranks(gone: range, step: Step) -> Step | None:
    """Remove the ranks `gone` from the step, and renumber the higher ranks to close the gap."""

    def renumbered(rank: int) -> int:
        return rank - min(max(rank - gone.start, 0), len(gone))

    def remaining(ranks: range) -> range:
        kept = [renumbered(rank) for rank in ranks if rank not in gone]
        return range(kept[0], kept[-1] + ranks.step, ranks.step) if kept else range(0)

    match step:
        case NewWorld():
            return replace(
                step,
                size=renumbered(step.size),
                port=None if step.port is None else renumbered(step.port),
            )
        case Fault() if step.sender in gone or step.receiver in gone:
            return None
        case Fault():
            number = renumbered(step.number) if step.kind in ("stop", "kill") else step.number
            return replace(
                step,
                sender=renumbered(step.sender),
                receiver=renumbered(step.receiver),
                number=number,
            )
        case Call(peers=range() as peers):
            step = replace(step, peers=remaining(peers))
            if not step.peers:
                return None
        case Join(announces=int(rank)):
            step = replace(step, announces=renumbered(rank))
    if isinstance(step, RankStep):
        return replace(step, ranks=remaining(step.ranks)) if remaining(step.ranks) else None
    return step
