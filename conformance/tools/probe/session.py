"""Runs a whole probe: a plain run in each role, and then each role's scenes."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from conformance.config.options import DEFAULT_TIMEOUT
from conformance.config.settings import Settings
from conformance.diagnosis.causes.bursts import SWAPPED_VALUES, looks_swapped
from conformance.harness.program_world import ProgramWorld
from conformance.model.ending import NO_CHECKER_REPORT
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.model.violation import Check, Violation
from conformance.runner.ending_judge import EndingJudge
from conformance.runner.worlds import show_log
from conformance.tools.probe import as_worker, plain_runs, scenes
from conformance.tools.probe.coordinator_role import CoordinatorRole
from conformance.tools.probe.plain_runs import CoordinatorRun, PlainRun
from conformance.tools.probe.real_world import allowing_for_closes
from conformance.tools.probe.scenes import Scene
from conformance.tools.probe.script import EARLY_ROUNDS, BeyondRoundsError, Script
from conformance.tools.probe.stage import Stage

# This rank needs two bytes. The world size has many divisors, for programs that divide their data.
_HIGH_RANK, _HIGH_RANK_WORLD_SIZE = 258, 280
_RULES_OF_ANY_ROLE = (
    *scenes.PLAIN_RULES,
    *("stream.split", "stream.coalesced", "mismatch.is-an-error", "failure.end-of-stream"),
)
_COORDINATOR_RULES = (
    *("frame.values-little-endian", "join.rank-in-range", "join.bad-announcement"),
    *("sum.rank-order", "sum.float32", "sum.subnormals", "sum.non-finite"),
    *("mismatch.no-result", "join.duplicate-rank"),
)


@dataclass(frozen=True)
class ProbeOptions:
    """The program to probe, and the options from the command line."""

    command: list[str]
    role: str | None
    length: int | None
    timeout: float
    shows_log: bool = False
    strict: bool = False

    def as_command(self) -> str:
        words = ["tcpreduce-conformance", "probe"]
        if self.strict:
            words.append("--strict")
        if self.role:
            words.append(f"--role={self.role}")
        if self.length is not None:
            words.append(f"--length={self.length}")
        if self.timeout != DEFAULT_TIMEOUT:
            words.append(f"--timeout={self.timeout:g}")
        return shlex.join([*words, "--", *self.command])


class Probe:
    def __init__(
        self,
        options: ProbeOptions,
        run: Run,
        say: Callable[[str], None],
        on_result: Callable[[CaseResult], None],
    ) -> None:
        self._options, self._run, self._say = options, run, say
        self._world = ProgramWorld(options.command, options.timeout)
        self._stage = Stage(self._world, run, options.length, options.as_command(), on_result)
        self._endings = EndingJudge(Settings(), lambda *_: options.as_command())
        self._world.on_bad_end = lambda end: self._endings.add(replace(end, origin="the program"))
        self._world.on_log = show_log if options.shows_log else None

    def judge(self) -> None:
        """Add the results to the run. Raise the first doubt, unless something failed."""
        run, doubts = self._run, self._stage.doubts
        try:
            with self._world:
                self._judge_roles()
            self._require_evidence()
        except NoVerdictError as doubt:
            doubts.append(doubt)
        finally:
            self._add_findings()
            run.leave_unjudged(self._reasons(), "only `run`, with an adapter, can check them")
        if doubts and not any(map(run.gates, run.results)):
            run.remarks.extend(dict.fromkeys(doubt.cause for doubt in doubts[1:]))
            raise doubts[0]
        run.remarks.extend(dict.fromkeys(doubt.cause for doubt in doubts))

    def _add_findings(self) -> None:
        """Add the reports of sanitizers and other checkers, or else a pass for each role."""
        results = self._run.results
        if findings := self._endings.failures():
            results[:0] = findings
            return
        for role in dict.fromkeys(result.case.role for result in results):
            results.append(CaseResult(replace(NO_CHECKER_REPORT, role=role), "pass"))

    def _judge_roles(self) -> None:
        role, length = self._options.role, self._options.length
        worker = coordinator = None
        if role != "coordinator" or length is None:
            worker = self._run_as_a_worker(Script())
            is_stuck = worker.violation is not None and worker.violation.kind == "hang"
            if worker.is_unexplained and (role == "worker" or is_stuck):
                raise plain_runs.why_it_stopped(worker)
            if worker.violation and not worker.is_unexplained:
                worker.record(self._stage)
                worker = None
                if role == "worker" or length is None:
                    return
        if role != "worker":
            coordinator = self._run_as_the_coordinator(worker)
        if worker and worker.violation:
            # The worker may have refused a made-up sum, so it is retried with a real world's sums.
            if coordinator is None:
                return
            worker = self._run_as_a_worker(coordinator)
            if worker.is_unexplained:
                raise plain_runs.why_it_stopped(worker)
        if worker and (role != "coordinator" or worker.violation):
            worker.record(self._stage)
            if not worker.violation:
                self._judge_worker(worker.script, coordinator)
        if coordinator is not None:
            self._role(worker).judge(coordinator)

    def _run_as_a_worker(self, real_script: Script) -> PlainRun:
        return plain_runs.as_a_worker(
            self._stage, self._options.length, self._options.role, real_script
        )

    def _run_as_the_coordinator(self, worker: PlainRun | None) -> Script | None:
        """Do the plain run in a real world of 2. Return its script, or None unless it passes."""
        stage = self._stage
        try:
            real = CoordinatorRun(stage, 2, None if worker else self._options.length)
            run = real.explain()
            # A worker that checks its sums stops at a wrong one. So the coordinator's sum is tested
            # before any rank is blamed for stopping.
            is_in_doubt = run.doubt and not isinstance(run.doubt, BeyondRoundsError)
            needs_sum = (run.is_unexplained or is_in_doubt) and run.script.filled
            if needs_sum and not self._role(worker).judge_sum(run.script):
                return None
            real.confirm()
        except NoVerdictError as doubt:
            if worker and worker.violation:
                raise plain_runs.why_it_stopped(worker) from None
            if isinstance(doubt, BeyondRoundsError):
                raise
            stage.doubts.append(doubt)
            return None
        run.record(stage)
        if run.violation:
            return None
        if not run.script:
            stage.doubts.append(NoVerdictError("copies of the program did no round together"))
            return None
        self._tell("the coordinator", run.script, is_followed=True)
        return run.script

    def _role(self, worker: PlainRun | None) -> CoordinatorRole:
        if worker is None:
            return CoordinatorRole(self._stage, None, self._options.length)
        return CoordinatorRole(self._stage, worker.script, None)

    def _judge_worker(self, script: Script, real: Script | None) -> None:
        """Run the worker's scenes. `real` is the script of a real world, if one was played."""
        self._tell("a worker", script, is_followed=self._options.role == "worker")
        early = [script.frame(index)[:256] for index in script.filled[:EARLY_ROUNDS]]
        # A short frame has too few values to show their byte order, so the frames are also pooled.
        if early and (any(map(looks_swapped, early)) or looks_swapped(np.concatenate(early), 2)):
            scene = Scene(("frame.values-little-endian",), "worker", scenes.PLAIN)
            seen = "its values are ordinary numbers only with their bytes reversed"
            violation = Violation(Check.VALUES, "wrong", "little-endian values", seen)
            hint = "if these values are intended, judge the transport with `run`"
            self._stage.warn(scene, violation, SWAPPED_VALUES.text, hint)
        if not script.filled and self._options.role == "worker":
            cause = "all of the program's rounds are empty, so its frames show nothing"
            self._stage.doubts.append(NoVerdictError(cause, "give it some values to add"))
        self._judge_high_rank()
        if real and real.ends_by_closing:
            script = replace(script, ends_by_itself=False)
        others = scenes.again_later(scenes.of_worker, script)
        self._stage.judge_each(allowing_for_closes(others) if real else others)

    def _tell(self, role: str, script: Script, *, is_followed: bool) -> None:
        """Print the rounds that the program does.

        Add a remark if the run `is_followed`, so that probe waited for its end, and none came.
        """
        self._say(f"as {role} it does {script}")
        if is_followed and not script.has_ended:
            self._run.remarks.append(
                f"the program had not finished after {script.played:,} rounds, so its end was not"
                " judged; give it fewer rounds, or a longer --timeout"
            )

    def _judge_high_rank(self) -> None:
        body = partial(as_worker.start_worker, rank=_HIGH_RANK, size=_HIGH_RANK_WORLD_SIZE)
        scene = Scene(("join.rank-little-endian",), "worker", f"rank-{_HIGH_RANK}", body)
        violation = self._stage.play(scene)
        if violation and violation.stream and violation.stream.received[:4] == b"\1\0\0\0":
            text = "the program announces rank 1 whatever it is told"
            self._stage.warn(scene, violation, text, "pass it {rank}, or make it read RANK")
        # A program may refuse so large a world, so only a wrong rank or a crash is a failure.
        elif not violation or violation.check in (Check.ANNOUNCEMENT, Check.ALIVE):
            self._stage.record(scene, violation)

    def _require_evidence(self) -> None:
        """Raise NoVerdictError if the run would pass with no result for a required rule."""
        if self._stage.doubts or any(map(self._run.gates, self._run.results)):
            return
        judged = {(result.case.role, result.case.rule.id) for result in self._run.results}
        # A worker with only one round cannot be sent two results in one write.
        needed = [("worker", rule) for rule in _RULES_OF_ANY_ROLE if rule != "stream.coalesced"]
        needed += [("coordinator", rule) for rule in _RULES_OF_ANY_ROLE + _COORDINATOR_RULES]
        for role, rule in needed:
            if self._options.role in (None, role) and (role, rule) not in judged:
                cause = f"as the {role}, the program never got far enough to show {rule}"
                raise NoVerdictError(cause, "make it do at least one round in a world of any size")

    def _reasons(self) -> dict[str, str]:
        """Return, for each rule that probe can judge, the reason to give if it has no result."""
        doubts = self._stage.doubts
        reason = "the run was interrupted, or the program makes too few rounds"
        if any(result.is_problem for result in self._run.results):
            reason = "a check that they rely on failed"
        elif doubts:
            reason = "a check that they rely on has no verdict"
        reasons = dict.fromkeys(_RULES_OF_ANY_ROLE + _COORDINATOR_RULES, reason)
        if self._options.role == "worker":
            reasons |= dict.fromkeys(_COORDINATOR_RULES, "only a coordinator shows them")
        return reasons
