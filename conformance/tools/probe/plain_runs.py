"""The first runs in each role. They learn the rounds, and decide if there can be a verdict."""

from dataclasses import dataclass, replace

from conformance.diagnosis.cause import Diagnosis
from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, Violation
from conformance.tools.probe import as_worker, experiments, sums
from conformance.tools.probe.real_world import EXIT_HINT, RealWorld
from conformance.tools.probe.scenes import PLAIN, PLAIN_RULES, Scene
from conformance.tools.probe.script import DECODE_HINT, SLOW_HINT, Script, beyond_rounds
from conformance.tools.probe.stage import Stage
from conformance.tools.probe.trials import TRIALS

_HOW_TO_TELL = (
    "it learns its place from {address}, {rank} and {world_size} among its arguments, or from"
    " TCPREDUCE_ADDR, RANK and WORLD_SIZE"
)


@dataclass(frozen=True)
class PlainRun:
    scene: Scene
    script: Script
    violation: Violation | None
    diagnosis: Diagnosis | None = None
    # Why it was broken off with neither a pass nor a violation.
    doubt: NoVerdictError | None = None

    @property
    def is_unexplained(self) -> bool:
        """Whether the program stopped or hung, for a reason that the wire does not show."""
        return bool(self.violation and self.violation.check is Check.SUCCESS and not self.diagnosis)

    def record(self, stage: Stage) -> None:
        scene = self.scene
        if not (self.violation or self.script.filled):
            # A count of 0 is the same in either byte order.
            rules = tuple(rule for rule in scene.rules if rule != "frame.count-little-endian")
            scene = replace(scene, rules=rules)
        stage.record(scene, self.violation, self.diagnosis)


def as_a_worker(stage: Stage, length: int | None, role: str | None, true: Script) -> PlainRun:
    """`true` is empty, or has the rounds of a real world for a worker that refuses other sums."""
    script, true = Script(), replace(true, checks_sums=bool(true))

    def body(_: object) -> None:
        nonlocal script
        script = Script(checks_sums=true.checks_sums)
        as_worker.plain_run(stage.world, script, true, length, to_the_end=role == "worker")

    scene = Scene(PLAIN_RULES, "worker", PLAIN, body)
    violation, diagnosis = stage.play(scene), None
    if violation and violation.check is Check.CONNECTION:
        alone = "--length N" if role else "--role coordinator --length N"
        hint = f"{_HOW_TO_TELL}; if it can only coordinate, give {alone}"
        raise _unspoken("a worker", violation, _HOW_TO_TELL if role == "worker" else hint)
    if violation and violation.check in (Check.SUCCESS, Check.ALIVE):
        diagnosis = experiments.misread_by_worker(stage.world, script)
    return PlainRun(scene, script, violation, diagnosis)


def why_it_stopped(worker: PlainRun) -> NoVerdictError:
    """For a worker's plain run that is unexplained."""
    violation = worker.violation
    assert violation is not None
    if violation.kind == "hang":
        return beyond_rounds(f"as a worker, {violation}", violation.log, SLOW_HINT)
    if not len(worker.script.results[-1]):
        what = "as a worker it sends an empty frame and refuses an empty result, as in `broadcast`"
        return beyond_rounds(what, violation.log)
    cause = f"the program fails as a worker although all is right: {violation}"
    return NoVerdictError(cause, EXIT_HINT, violation.log)


class CoordinatorRun:
    """A real world. With a `length`, the workers are scripted, and the sums are not true."""

    def __init__(self, stage: Stage, size: int, length: int | None) -> None:
        self._stage, self._size, self._length = stage, size, length
        self._real = RealWorld(stage.world, size, length)
        self.run = self._play()

    def explain(self) -> PlainRun:
        """For a world of 2: look for a wrong encoding if not even the first round was answered."""
        run = self.run
        if run.violation and run.violation.check is Check.LISTENER:
            hint = f"{_HOW_TO_TELL}; if it can only be a worker, give --role worker"
            raise _unspoken("the coordinator", run.violation, hint)
        if run.is_unexplained and run.scene.role == "coordinator" and not run.script.filled:
            cause = experiments.misread_by_coordinator(self._stage.world, self._real.length)
            self.run = replace(run, diagnosis=cause)
        return self.run

    def confirm(self) -> None:
        """Raise NoVerdictError unless the run passed, or its failure is the program's fault."""
        run, violation = self.run, self.run.violation
        if run.doubt:
            raise run.doubt
        if violation is None:
            return
        if violation.check in (Check.CONNECTION, Check.LISTENER, Check.READING):
            raise NoVerdictError(
                f"a real world did not work: {violation}", SLOW_HINT, violation.log
            )
        if not run.is_unexplained:
            return
        cause = f"as the {run.scene.role} it goes no further: {violation}"
        if violation.kind == "hang":
            raise NoVerdictError(cause, f"{SLOW_HINT}; {DECODE_HINT}", violation.log)
        if self._length is not None:
            hint = f"check that --length is that of all its rounds; {EXIT_HINT}"
            raise NoVerdictError(cause, hint, violation.log)
        if not all(sums.is_swamped(result).all() for result in run.script.results):
            raise NoVerdictError(cause, sums.WILD_HINT, violation.log)
        # A worker has to wait for a coordinator that probe starts after it.
        if (
            run.scene.role == "worker"
            and run.script.played < 2
            and not self._real.has_ended_together
        ):
            raise NoVerdictError(cause, EXIT_HINT, violation.log)
        # Ranks that go by the clock, or by their address, may disagree only behind probe.
        signature = self._signature(run)
        if any(self._signature(self._play()) != signature for _ in range(TRIALS)):
            hint = f"it does not in every run; fix its seeds and its rounds; {DECODE_HINT}"
            raise NoVerdictError(cause, hint, violation.log)

    def _play(self) -> PlainRun:
        scene = Scene(PLAIN_RULES, "coordinator", PLAIN, lambda _: self._real.play())
        try:
            violation = self._stage.play(scene)
        except NoVerdictError as doubt:
            return PlainRun(scene, self._real.script, None, doubt=doubt)
        if violation:
            # The join is this run's subject too.
            scene, violation = (
                replace(scene, role=self._real.role),
                replace(violation, in_setup=False),
            )
        if self._size > 2 or scene.role == "worker":
            scene = replace(scene, variant=f"{PLAIN}-in-a-world-of-{self._size}")
        return PlainRun(scene, self._real.script, violation)

    def _signature(self, run: PlainRun) -> object:
        """Return what must repeat. The round need not, if all ranks agree that it is the last."""
        if run.violation is None:
            return None
        where = None if self._real.has_ended_together else (run.script.played, self._real.length)
        return run.scene.role, run.violation.seen, where


def _unspoken(role: str, violation: Violation, hint: str) -> NoVerdictError:
    cause = f"as {role}, the program never spoke the protocol: {violation}"
    slow = f"; {SLOW_HINT}" * ("exited" not in violation.seen)
    return NoVerdictError(cause, hint + slow, violation.log)
