"""Edits scenarios: rewrites their steps, makes them legal again, and makes them short to read."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from conformance.scenario.model import IllegalStepError, Model
from conformance.scenario.parsing import DEEPEST_REPEAT, ScenarioError
from conformance.scenario.state import DeadlockError
from conformance.scenario.steps import Call, NewWorld, RankStep, Repeat, Scenario, Step

_MOST_REPAIRS = 12
_LONGEST_TURN = 6


def rewritten(scenario: Scenario, change: Callable[[Step], Step | None]) -> Scenario:
    """Return the scenario with `change` applied to every step, those inside repeats included.

    A step is left out if `change` returns None. So is a repeat that has no steps left.
    """
    steps: list[Step] = []
    for step in scenario:
        if isinstance(step, Repeat):
            inner = rewritten(step.steps, change)
            changed = change(step)
            if not (inner and isinstance(changed, Repeat)):
                continue
            steps += inner if changed.times == 1 else [replace(changed, steps=inner)]
        elif changed := change(step):
            steps.append(changed)
    return tuple(steps)


def repaired(scenario: Scenario) -> Scenario | None:
    """Drop the steps that the model refuses, and add the writes that calls wait for.

    Return None if that does not give a legal scenario.
    """
    for _ in range(_MOST_REPAIRS):
        model, position = Model(), 0
        try:
            for step in scenario:
                model.apply_all(model.moves_of(step))
                position += 1
            model.apply_all(model.ending_moves())
        except IllegalStepError as error:
            if isinstance(error.step, NewWorld):
                return None
            scenario = without(scenario, [error.step])
        except DeadlockError as error:
            if not error.missing_writes:
                return None
            scenario = (*scenario[:position], *error.missing_writes, *scenario[position:])
        except ScenarioError:
            return None
        else:
            return scenario or None
    return None


def without(scenario: Scenario, unwanted: Iterable[Step]) -> Scenario:
    """Return the scenario without these very steps. Other steps that equal them stay."""
    identities = set(map(id, unwanted))
    return rewritten(scenario, lambda step: None if id(step) in identities else step)


def unrolled(scenario: Scenario) -> Scenario:
    steps: list[Step] = []
    for step in scenario:
        steps += unrolled(step.steps) * step.times if isinstance(step, Repeat) else [step]
    return tuple(steps)


def compact(scenario: Scenario) -> Scenario:
    """Return the same steps in fewer lines, by using ranges and repeats."""
    merged: list[Step] = []
    for step in scenario:
        if isinstance(step, Repeat):
            turn = compact(step.steps)
            is_uniform = len(set(turn)) == 1
            step = (
                Repeat(step.times * len(turn), turn[:1]) if is_uniform else Repeat(step.times, turn)
            )
        if merged and (both := _merged(merged[-1], step)):
            merged[-1] = both
        else:
            merged.append(step)
    start = 0
    while start < len(merged):
        period, times = _longest_run(merged, start)
        turn = tuple(merged[start : start + period])
        # `repeat` and `end` take two lines, so a repeat must save more than that.
        if period * (times - 1) > 2 and _depth(turn) < DEEPEST_REPEAT:
            merged[start : start + period * times] = [Repeat(times, turn)]
        start += 1
    return tuple(merged)


def _merged(first: Step, second: Step) -> Step | None:
    """Return one step that does what the two do in turn, or None if there is no such step."""
    if isinstance(first, Repeat) or isinstance(second, Repeat):
        before = first if isinstance(first, Repeat) else Repeat(1, (first,))
        after = second if isinstance(second, Repeat) else Repeat(1, (second,))
        is_same_turn = before.steps == after.steps
        return Repeat(before.times + after.times, before.steps) if is_same_turn else None
    if not (isinstance(first, RankStep) and isinstance(second, RankStep)):
        return None
    if isinstance(first, Call) and isinstance(second, Call) and first.peers and second.peers:
        peers = _joined(first.peers, second.peers) if len(first.ranks) == 1 else None
        if peers and replace(first, peers=second.peers) == second:
            return replace(first, peers=peers)
    ranks = _joined(first.ranks, second.ranks)
    if ranks and replace(first, ranks=second.ranks) == second:
        return replace(first, ranks=ranks)
    return None


def _joined(first: range, second: range) -> range | None:
    """Return the two ranges as one, or None if the second does not continue the first."""
    direction = second[0] - first[-1]
    both = range(first[0], second[-1] + direction, direction) if direction in (1, -1) else None
    return both if both and len(both) == len(first) + len(second) else None


def _longest_run(steps: list[Step], start: int) -> tuple[int, int]:
    """Find the repeat at `start` that saves most steps. Return its steps per turn and its turns."""
    runs = []
    for period in range(1, _LONGEST_TURN + 1):
        end = start + period
        while end < len(steps) and steps[end] == steps[end - period]:
            end += 1
        runs.append((period, (end - start) // period))
    return max(runs, key=lambda run: run[0] * (run[1] - 1))


def _depth(scenario: Scenario) -> int:
    return max((1 + _depth(step.steps) for step in scenario if isinstance(step, Repeat)), default=0)
