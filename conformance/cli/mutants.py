"""The `mutants` command: the suite's own gate."""

import argparse
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from conformance.implementations.mutants.registry import all_mutants
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.system.cores import useful_workers
from conformance.system.processes import exit_with_parent
from conformance.tools.scoring import Score, score, shortfalls

# One mutant in this many meets the whole suite by default. Its name decides which.
_SAMPLED = 16


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mutants", nargs="*", metavar="NAME", help="default: all; `run mutant:NAME` shows one")
    add("--whole-suite", action="store_true", help="score every fault in a whole run (slow)")
    parser.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace) -> int:
    known = all_mutants()
    for name in options.mutants:
        if name not in known:
            raise NoVerdictError(f"no mutant is called {name}", did_you_mean(name, known))
    scores = []
    pool = ProcessPoolExecutor(useful_workers(), get_context("spawn"), exit_with_parent)
    try:
        futures = [
            pool.submit(score, known[name], whole_run=options.whole_suite or _is_sampled(name))
            for name in options.mutants or known
        ]
        for future in futures:
            scores.append(future.result())
            print(_row(scores[-1]), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    problems = [] if options.mutants else shortfalls(scores)
    print("", *_totals(scores), *problems, sep="\n")
    return int(bool(problems) or not all(it.is_right for it in scores))


def _is_sampled(name: str) -> bool:
    return zlib.crc32(name.encode()) % _SAMPLED == 0


def _row(it: Score) -> str:
    mutant, first = it.mutant, it.first_failure
    said = "; ".join(filter(None, [it.cause, it.trigger]))
    verdict = ("caught" if first else "legal") if it.is_right else "WRONG"
    row = f"{mutant.name:<29} {verdict:<7}{first.case.rule.id if first else '':<30} {said}".rstrip()
    wanted = "; ".join(filter(None, [mutant.rule, mutant.cause, mutant.trigger])) or "a pass"
    return (
        row
        if it.is_right
        else f"{row}\n    in {first.case.id if first else 'no case'}; expected {wanted}"
    )


def _totals(scores: list[Score]) -> list[str]:
    faults = [it for it in scores if it.mutant.rule]
    legal = [it for it in scores if not it.mutant.rule]
    right = sum(it.cause is not None and it.cause == it.mutant.cause for it in faults)
    wrong = sum(it.cause not in (None, it.mutant.cause) for it in faults)
    return [
        f"{sum(it.has_right_rule for it in faults)} of {len(faults)} faults first fail the rule"
        f" that they break ({sum(it.is_whole_run for it in faults)} were scored in a whole run)",
        f"{right} got the right cause, {wrong} a wrong one, and"
        f" {sum(bool(it.cause or it.trigger) for it in faults)} a cause or a trigger",
        f"{sum(it.is_right for it in legal)} of {len(legal)} legal ports passed",
    ]
