"""The search for the number that a failure depends on.

The failure's sketch is made simpler in one respect after another. Where the simplest value still
fails, it is kept. Where it passes, the boundary between the two is found by bisection.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from conformance.diagnosis.cause import Diagnosis
from conformance.diagnosis.causes.circumstances import LEAKS
from conformance.diagnosis.diagnose import TELLING_ROUNDS, is_misrounded
from conformance.diagnosis.evidence import READS, ROUNDS, Evidence
from conformance.diagnosis.simpler import simpler_failure
from conformance.diagnosis.sketch import PlainCall, Sketch
from conformance.model.events import Elided
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE, RULES, Rule

# Limits are mostly round numbers, so these are tried first.
_ROUND_NUMBERS = {
    *(factor * 2**power for factor in (1, 3) for power in range(23)),
    *(factor * 10**power for factor in (*range(1, 10), 15, 25, 75) for power in range(7)),
}
_LANDMARKS = sorted({number + step for number in _ROUND_NUMBERS for step in (-1, 0, 1)})
# By an offset in a frame that stands for them.
_CUTS = {
    2: "the count is cut in two",
    4: "the frame is cut after its count",
    6: "a value is cut in two",
    8: "the frame is cut between two values",
}
_ENDS = {0: "before a frame", 2: "inside the count", 4: "after the count", 10: "inside the values"}
# Their cases say for themselves what it takes to fail.
_OF_THE_EXAMPLE = ("stream.combined", "history.long-life")
_SHORT, _ALIGNED = 3, 64
_SMALL_WORLD = 8
_NOTABLE_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Trigger:
    text: str
    # The rule that covers that number.
    rule: Rule | None = None


def find_trigger(e: Evidence, diagnosis: Diagnosis | None, seconds: float) -> Trigger | None:
    """What has been found when the time is up."""
    search = _Search(e)
    with e.experiments.limited_to(seconds):
        search.run(diagnosis.rule if diagnosis else None)
    if not search.found:
        return None
    rules = (trigger.rule for trigger in search.found if trigger.rule)
    return Trigger("; ".join(trigger.text for trigger in search.found), next(rules, None))


class _Search:
    # The simplest sketch so far that fails.
    sketch: Sketch

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.found: list[Trigger] = []
        self._is_misrounded = is_misrounded(evidence)
        # In a few elements, another rounding may give the right sum by chance.
        self._short = _ALIGNED if self._is_misrounded else _SHORT

    def run(self, broken: Rule | None) -> None:
        e = self.evidence
        if e.kind in ("unsupported", "malformed") or e.check in LEAKS:
            return
        simpler = simpler_failure(e)
        if not (e.calls or simpler):
            return
        if not simpler and e.needs_time_or_history:
            self._note(_long_past(e))
            return
        has_example = e.rule_id in _OF_THE_EXAMPLE and e.violation.example
        if not simpler and has_example and e.control_passes:
            self._note(f"only in {e.violation.example}")
            return
        if self._is_misrounded and e.experiments.play_text("coordinator", TELLING_ROUNDS):
            return
        if simpler and e.is_among_processes:
            e = simpler
        self.sketch = e.sketch
        # Many failures of one fault share their simplest sketch, and so its outcome.
        simplest = Sketch(e.role, (PlainCall(e.verb, self._short),) if e.history else ())
        if e.resembles(e.experiments.play(simplest)):
            self.sketch = simplest
        is_about_pieces = (broken.id if broken else e.rule_id) == "stream.split"
        if broken and is_about_pieces and e.verb in READS and self.sketch == self.sketch.control():
            # A long frame is cut by chance, so its length says little.
            self._adopt(replace(self.sketch.alone(length=_SHORT), cuts=tuple(_CUTS)))
        failure = e.experiments.play(self.sketch)
        if failure and (self.sketch != e.sketch or e.resembles(failure)):
            self._simplify()
        elif is_about_pieces and (pause := e.longest_pause) >= _NOTABLE_PAUSE_SECONDS:
            self._note(f"only after a pause of {pause:.1f} s")

    def _simplify(self) -> None:
        self._adopt(self.sketch.control())
        if self.sketch.order and not self._adopt(replace(self.sketch, order=())):
            self._note("only when the workers connect out of rank order")
        if self.sketch.rank_cuts:
            self._note("only when the rank is cut in two", "stream.split")
        if self.sketch.steps and not self._adopt(replace(self.sketch, steps=())):
            self._history()
            self._peer()
        self._world()
        if len(self.sketch.steps) == 1:
            self._length()
        self._cuts()
        self._surplus()
        self._end()

    def _history(self) -> None:
        sketch = self.sketch
        *earlier, last = sketch.steps
        if self._adopt(sketch.alone()):
            return
        is_round = last.verb in ROUNDS
        rule = "allreduce.any-sequence" if is_round else "frame.any-length"
        rule = rule if sketch == sketch.control() else ""

        def repeated(times: int) -> Sketch:
            return replace(sketch, steps=(last,) * times)

        if self._fails(repeated(len(sketch.steps))):
            unit = "round" if is_round else f"`{last.verb}` number"
            self._bisect(
                repeated, 1, len(sketch.steps), lambda _, times: f"from {unit} {times:,}", rule
            )
            return
        longest = max(earlier, key=lambda step: step.length)
        for before in dict.fromkeys([earlier[-1], longest, earlier[0]]):
            if self._adopt(replace(sketch, steps=(before, last))):
                self._note(f"only when {_call(last)} follows {_call(before)}", rule)
                return
        self._note(f"only as call {len(sketch.steps):,} of this case, and not alone", rule)

    def _peer(self) -> None:
        sketch = self.sketch

        def with_peer(peer: int) -> Sketch:
            return replace(sketch, steps=tuple(replace(it, peer=peer) for it in sketch.steps))

        if len({step.peer for step in sketch.steps}) == 1 and not self._adopt(with_peer(0)):
            words = "passes with the peer of rank {:,} and fails with rank {:,}".format
            self._bisect(
                with_peer, 0, sketch.steps[0].peer, lambda good, bad: words(good + 1, bad + 1)
            )

    def _world(self) -> None:
        sketch = self.sketch
        if sketch.role == "worker":
            self._adopt(replace(sketch, size=2))
            sketch = self.sketch
            if not self._adopt(replace(sketch, number=1)):
                words = "passes as rank {:,} and fails as rank {:,}".format
                self._bisect(lambda rank: replace(sketch, number=rank), 1, sketch.number, words)
            return

        def sized(workers: int) -> Sketch:
            return replace(sketch, size=workers + 1)

        fewest = 1 + max((step.peer for step in sketch.steps), default=0)
        if sketch.size == 1 or sketch.order or self._adopt(sized(fewest)):
            return
        is_large = sketch.size > _SMALL_WORLD + 1
        rule = "range.world-size" if is_large and not self._is_misrounded else ""
        words = partial(_boundary, "worker")
        self._bisect(sized, fewest, sketch.size - 1, words, rule, MAX_WORLD_SIZE - 1)

    def _length(self) -> None:
        sketch = self.sketch
        step = sketch.steps[0]
        is_plain = sketch == sketch.control()

        def of_length(length: int) -> Sketch:
            ends_at = sketch.ends_at and min(sketch.ends_at, 4 * length + 3)
            return replace(sketch.alone(length=length), ends_at=ends_at)

        # A peer's frame cannot have fewer elements than none.
        shortest = max(self._short, -sketch.surplus)
        if not self._adopt(of_length(shortest)):
            passing, failing = shortest, step.length
        elif is_plain and not self._fails(of_length(_ALIGNED)):
            passing, failing = _ALIGNED, max(step.length, shortest)
        else:
            return
        rule = "allreduce.any-length" if step.verb in ROUNDS else "frame.any-length"
        if self.evidence.kind == "error" and self._fails(of_length(MAX_ELEMENTS)):
            rule = "range.frame-size"
        words = partial(_boundary, "element")
        rule = rule if is_plain and failing else ""
        self._bisect(of_length, passing, failing, words, rule, MAX_ELEMENTS)

    def _cuts(self) -> None:
        sketch = self.sketch
        if not sketch.cuts:
            return
        places = [text for cut, text in _CUTS.items() if self._fails(replace(sketch, cuts=(cut,)))]
        if len(places) == len(_CUTS):
            places = ["the frame is cut in two, wherever that is"]
        elif not places:
            single = (cut for cut in sketch.cuts if self._fails(replace(sketch, cuts=(cut,))))
            cut = next(single, None)
            places = [
                f"the frame is cut at byte {cut:,}" if cut else "the frame is cut more than once"
            ]
        self._note(f"only when {' or '.join(places)}", "stream.split")

    def _surplus(self) -> None:
        sketch = self.sketch
        if not sketch.surplus or not sketch.steps[-1].length:
            return
        sides = {1: "longer", -1: "shorter"}
        failing = [
            word for surplus, word in sides.items() if self._fails(replace(sketch, surplus=surplus))
        ]
        if len(failing) == 1:
            self._note(f"only when the peer's frame is {failing[0]} than the buffer")
        elif not failing:
            length = sketch.steps[-1].length
            frame_length = length + sketch.surplus
            self._note(
                f"when a buffer of {length:,} gets {frame_length:,}, and not one more or less"
            )

    def _end(self) -> None:
        sketch = self.sketch
        if sketch.ends_at is None or sketch.steps[-1].length < _SHORT:
            return
        places = [text for end, text in _ENDS.items() if self._fails(replace(sketch, ends_at=end))]
        if len(places) < len(_ENDS):
            where = " or ".join(places) or f"at byte {sketch.ends_at:,}"
            self._note(f"only when the stream ends {where}")

    def _bisect(
        self,
        vary: Callable[[int], Sketch],
        passing: int,
        failing: int,
        words: Callable[[int, int], str],
        rule: str = "",
        largest: int = 0,
    ) -> None:
        """Note the boundary. If the time runs out, it is the nearest pair so far."""
        # Cases count upwards, so the number before the failing one has often just passed.
        guess = failing - 1 if failing > passing else failing + 1
        is_steady, is_isolated = True, False
        try:
            while abs(failing - passing) > 1:
                if self._fails(vary(guess)):
                    failing = guess
                else:
                    passing = guess
                low, high = sorted((passing, failing))
                between = [number for number in _LANDMARKS if low < number < high]
                guess = between[len(between) // 2] if between else (low + high) // 2
            # A failure that comes and goes has no boundary.
            is_steady = all(
                self._fails(vary(failing), repeat) and not self._fails(vary(passing), repeat)
                for repeat in (1, 2, 3)
            )
            is_isolated = passing < failing < largest and not self._fails(vary(failing + 1))
        finally:
            if is_steady:
                self.sketch = vary(failing)
                again = f", and passes again with {failing + 1:,}" if is_isolated else ""
                self._note(words(passing, failing) + again, rule)

    def _fails(self, sketch: Sketch, repeat: int = 0) -> bool:
        return self.evidence.experiments.play(sketch, repeat) is not None

    def _adopt(self, simpler: Sketch) -> bool:
        if is_failing := self._fails(simpler):
            self.sketch = simpler
        return is_failing

    def _note(self, text: str, rule: str = "") -> None:
        self.found.append(Trigger(text, RULES.get(rule)))


def _long_past(e: Evidence) -> str:
    if e.hold:
        return f"only after {e.hold.seconds:g} s {e.hold.place.value}"
    past = e.all(Elided)[-1]
    return f"only after {_count(past.calls, 'call')} that moved {_count(past.size, 'byte')}"


def _count(number: int, unit: str) -> str:
    return f"1 {unit}" if number == 1 else f"{number:,} {unit}s"


def _boundary(unit: str, passing: int, failing: int) -> str:
    return f"passes with {_count(passing, unit)} and fails with {failing:,}"


def _call(step: PlainCall) -> str:
    return f"`{step.verb}` of {_count(step.length, 'element')}"
