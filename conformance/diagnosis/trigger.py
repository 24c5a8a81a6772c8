"""Searches for a failure's trigger: the number or condition that the failure depends on.

The search simplifies the failure's sketch in one respect after another. If the simplest value still
fails, the search keeps that value. If it passes, the search bisects between the two values and
notes the boundary.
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

# A port's limits are mostly round numbers, so bisection tries these and their neighbours first.
_ROUND_NUMBERS = {
    *(factor * 2**power for factor in (1, 3) for power in range(23)),
    *(factor * 10**power for factor in (*range(1, 10), 15, 25, 75) for power in range(7)),
}
_PREFERRED_GUESSES = sorted({number + step for number in _ROUND_NUMBERS for step in (-1, 0, 1)})
# The keys are byte offsets in a frame. One offset is tried for each kind of cut, and for each place
# at which a stream can end.
_CUTS = {
    2: "the count is cut in two",
    4: "the frame is cut after its count",
    6: "a value is cut in two",
    8: "the frame is cut between two values",
}
_ENDS = {0: "before a frame", 2: "inside the count", 4: "after the count", 10: "inside the values"}
# The cases of these rules give their own trigger, as the violation's example.
_RULES_WITH_OWN_TRIGGER = ("stream.combined", "history.long-life")
# The search starts from these two lengths. A vectorised loop has no tail at _ALIGNED.
_SHORT, _ALIGNED = 3, 64
_SMALL_WORLD = 8


@dataclass(frozen=True)
class Trigger:
    text: str
    # The rule that the failure probably breaks, if the trigger suggests one.
    rule: Rule | None = None


def find_trigger(evidence: Evidence, diagnosis: Diagnosis | None, seconds: float) -> Trigger | None:
    """Search for up to `seconds`, and return all that was found as one trigger."""
    search = _Search(evidence)
    with evidence.experiments.limited_to(seconds):
        search.run(diagnosis.rule if diagnosis else None)
    if not search.found:
        return None
    rules = (trigger.rule for trigger in search.found if trigger.rule)
    return Trigger("; ".join(trigger.text for trigger in search.found), next(rules, None))


class _Search:
    """The state of a search. Each `_vary_` method notes whether one part of the sketch matters."""

    # The simplest sketch that has failed so far.
    sketch: Sketch

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.found: list[Trigger] = []
        self._is_misrounded = is_misrounded(evidence)
        # On only a few elements, a wrong rounding may give the right sum by chance.
        self._short = _ALIGNED if self._is_misrounded else _SHORT

    def run(self, broken: Rule | None) -> None:
        evidence = self.evidence
        if evidence.kind in ("unsupported", "malformed") or evidence.check in LEAKS:
            return
        simpler = simpler_failure(evidence)
        if not (evidence.calls or simpler):
            return
        if not simpler and evidence.needs_time_or_history:
            self._note(_hold_or_history_words(evidence))
            return
        has_example = evidence.rule_id in _RULES_WITH_OWN_TRIGGER and evidence.violation.example
        if not simpler and has_example and evidence.control_passes:
            self._note(f"only in {evidence.violation.example}")
            return
        if self._is_misrounded and evidence.experiments.play_text("coordinator", TELLING_ROUNDS):
            return
        if simpler and evidence.is_among_processes:
            evidence = simpler
        self.sketch = evidence.sketch
        # Failures of one fault often share their simplest sketch, whose outcome is then cached.
        simplest = Sketch(
            evidence.role, (PlainCall(evidence.verb, self._short),) if evidence.history else ()
        )
        if evidence.resembles(evidence.experiments.play(simplest)):
            self.sketch = simplest
        is_about_pieces = (broken.id if broken else evidence.rule_id) == "stream.split"
        if (
            broken
            and is_about_pieces
            and evidence.verb in READS
            and self.sketch == self.sketch.control()
        ):
            # A long frame is split by chance, so blame the cuts and not the length.
            self._adopt(replace(self.sketch.alone(length=_SHORT), cuts=tuple(_CUTS)))
        failure = evidence.experiments.play(self.sketch)
        if failure and (self.sketch != evidence.sketch or evidence.resembles(failure)):
            self._simplify()
        elif is_about_pieces and evidence.pause_is_to_blame:
            self._note(f"only after a pause of {evidence.longest_pause:.1f} s")

    def _simplify(self) -> None:
        self._adopt(self.sketch.control())
        if self.sketch.order and not self._adopt(replace(self.sketch, order=())):
            self._note("only when the workers connect out of rank order")
        if self.sketch.rank_cuts:
            self._note("only when the rank is cut in two", "stream.split")
        if self.sketch.steps and not self._adopt(replace(self.sketch, steps=())):
            self._vary_history()
            self._vary_peer()
        self._vary_world()
        if len(self.sketch.steps) == 1:
            self._vary_length()
        self._vary_cuts()
        self._vary_surplus()
        self._vary_end()

    def _vary_history(self) -> None:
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
                self._note(f"only when {_call_words(last)} follows {_call_words(before)}", rule)
                return
        self._note(f"only as call {len(sketch.steps):,} of this case; the call alone passes", rule)

    def _vary_peer(self) -> None:
        sketch = self.sketch

        def with_peer(peer: int) -> Sketch:
            return replace(sketch, steps=tuple(replace(step, peer=peer) for step in sketch.steps))

        if len({step.peer for step in sketch.steps}) == 1 and not self._adopt(with_peer(0)):
            words = "passes with the peer of rank {:,} and fails with rank {:,}".format
            self._bisect(
                with_peer, 0, sketch.steps[0].peer, lambda good, bad: words(good + 1, bad + 1)
            )

    def _vary_world(self) -> None:
        sketch = self.sketch
        if sketch.role == "worker":
            self._adopt(replace(sketch, size=2))
            sketch = self.sketch
            if not self._adopt(replace(sketch, rank=1)):
                words = "passes as rank {:,} and fails as rank {:,}".format
                self._bisect(lambda rank: replace(sketch, rank=rank), 1, sketch.rank, words)
            return

        def sized(workers: int) -> Sketch:
            return replace(sketch, size=workers + 1)

        fewest = 1 + max((step.peer for step in sketch.steps), default=0)
        if sketch.size == 1 or sketch.order or self._adopt(sized(fewest)):
            return
        is_large = sketch.size > _SMALL_WORLD + 1
        rule = "range.world-size" if is_large and not self._is_misrounded else ""
        words = partial(_boundary_words, "worker")
        self._bisect(sized, fewest, sketch.size - 1, words, rule, MAX_WORLD_SIZE - 1)

    def _vary_length(self) -> None:
        sketch = self.sketch
        step = sketch.steps[0]
        is_plain = sketch == sketch.control()

        def of_length(length: int) -> Sketch:
            ends_at = sketch.ends_at and min(sketch.ends_at, 4 * length + 3)
            return replace(sketch.alone(length=length), ends_at=ends_at)

        # The peer's frame has `surplus` more elements, and its length must not be negative.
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
        words = partial(_boundary_words, "element")
        rule = rule if is_plain and failing else ""
        self._bisect(of_length, passing, failing, words, rule, MAX_ELEMENTS)

    def _vary_cuts(self) -> None:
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

    def _vary_surplus(self) -> None:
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
                f"when a buffer of {length:,} gets a frame of {frame_length:,};"
                " a frame that is off by one element passes"
            )

    def _vary_end(self) -> None:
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
        """Find neighbouring numbers of which one passes and one fails, and note that boundary.

        `vary` makes the sketch for a number, and `words` describes the pair. If the failing number
        is the higher one and is below `largest`, the next number is tried too. If time runs out,
        the closest pair so far is noted.
        """
        # Cases try numbers in rising order, so the boundary is often right next to the failing one.
        guess = failing - 1 if failing > passing else failing + 1
        is_steady, is_isolated = True, False
        try:
            while abs(failing - passing) > 1:
                if self._fails(vary(guess)):
                    failing = guess
                else:
                    passing = guess
                low, high = sorted((passing, failing))
                between = [number for number in _PREFERRED_GUESSES if low < number < high]
                guess = between[len(between) // 2] if between else (low + high) // 2
            # An intermittent failure has no boundary, so both sides must repeat.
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
        """Play `simpler`. If it fails, make it the current sketch and return True."""
        if is_failing := self._fails(simpler):
            self.sketch = simpler
        return is_failing

    def _note(self, text: str, rule: str = "") -> None:
        self.found.append(Trigger(text, RULES.get(rule)))


def _hold_or_history_words(evidence: Evidence) -> str:
    if evidence.hold:
        return f"only after {evidence.hold.seconds:g} s {evidence.hold.place.value}"
    past = evidence.all(Elided)[-1]
    calls, size = _count_words(past.calls, "call"), _count_words(past.size, "byte")
    return f"only after {calls} that moved {size}"


def _count_words(number: int, unit: str) -> str:
    return f"1 {unit}" if number == 1 else f"{number:,} {unit}s"


def _boundary_words(unit: str, passing: int, failing: int) -> str:
    return f"passes with {_count_words(passing, unit)} and fails with {failing:,}"


def _call_words(step: PlainCall) -> str:
    return f"`{step.verb}` of {_count_words(step.length, 'element')}"
