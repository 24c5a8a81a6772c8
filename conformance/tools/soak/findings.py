"""What an episode has shown to be wrong, and the rule that this breaks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from conformance.harness.world import World
from conformance.model.events import WrongElement
from conformance.model.implementation import Implementation
from conformance.model.violation import Check, Violation, ViolationError
from conformance.spec.rules import RULES, Rule
from conformance.tools.soak.player import Player
from conformance.tools.soak.schedule import FATAL, Episode

_RULES_OF_CHECKS = {
    Check.ANNOUNCEMENT: "join.rank-little-endian",
    Check.FRAME: "frame.any-length",
    Check.SILENCE: "frame.no-extra-bytes",
    Check.UNCHANGED_BUFFER: "failure.buffer-unchanged",
    Check.ERROR: "mismatch.is-an-error",
}
_PORT_ATTEMPTS = 4


@dataclass(frozen=True)
class Finding:
    episode: Episode
    violation: Violation
    rule: Rule

    def is_like(self, other: "Finding") -> bool:
        if "should" in (self.rule.level, other.rule.level):
            return self.rule == other.rule
        return self.violation.check == other.violation.check


def examine(
    world: World,
    episode: Episode,
    implementations: Mapping[str, Implementation],
    tally: Counter[str],
) -> Finding | None:
    """Play an episode. If all is well, its processes stay for the next, so that they grow old."""
    for _ in range(_PORT_ATTEMPTS):
        world.ports.was_stolen = False
        try:
            found = Player(world, episode, implementations, tally).play().unexplained()
            if found is None:
                world.finish()
                return None
            failure, rule = found
            violation = world.violation_of(ViolationError(failure.violation))
            events = tuple(it for it in violation.events if it.time <= failure.end)
            violation = replace(violation, events=events)
        except ViolationError as error:
            violation, rule = _with_remark_in_place(world.violation_of(error)), None
        world.clear()
        if not world.ports.was_stolen:
            return Finding(episode, violation, RULES[rule or _broken_rule(violation, episode)])
    raise OSError(f"another program took the port {_PORT_ATTEMPTS} times in a row")


def _with_remark_in_place(violation: Violation) -> Violation:
    """A transcript shows a remark under the line before it, which must be its own rank's."""
    events = list(violation.events)
    if events and isinstance(remark := events[-1], WrongElement):
        while events[-2].lane != remark.lane:
            del events[-2]
    return replace(violation, events=tuple(events))


def _broken_rule(violation: Violation, episode: Episode) -> str:
    """Where the check does not tell, the faults do: after shrinking, each of them is needed."""
    check, verb = violation.check, violation.call.verb if violation.call else "allreduce"
    kinds = {fault.kind for step in episode.steps for fault in step.faults}
    plain = "frame.any-length" if verb in ("send", "recv") else "allreduce.real-processes"
    if check in _RULES_OF_CHECKS:
        return _RULES_OF_CHECKS[check]
    if check == Check.VALUES:
        return plain
    if (check, verb) == (Check.WAITING, "coordinator"):
        return "join.waits-for-all"
    if check != Check.SUCCESS and kinds.intersection(FATAL):
        return "failure.dead-peer" if violation.kind == "crash" else "failure.end-of-stream"
    if check != Check.SUCCESS and episode.steps[-1].verb == "mismatch":
        return "mismatch.is-an-error"
    if kinds:
        return "stream.split" if kinds == {"chop"} else "stream.combined"
    return plain
