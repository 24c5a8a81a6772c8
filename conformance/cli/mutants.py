"""The `mutants` command: checks that the suite fails faulty ports and passes legal ones."""

import argparse
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from conformance.implementations.mutants.registry import all_mutants
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.system.cores import useful_workers
from conformance.system.processes import exit_with_parent
from conformance.tools import scoring

# By default only one mutant in this many, chosen by a hash of its name, gets the whole suite.
_SAMPLE_ONE_IN = 16


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "mutants",
        nargs="*",
        metavar="NAME",
        help="the mutants to test (default: all); `run mutant:NAME` shows one mutant's failures",
    )
    add(
        "--whole-suite",
        action="store_true",
        help="run the whole suite on every mutant, not only on a sample (slow)",
    )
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
            pool.submit(
                scoring.score, known[name], whole_run=options.whole_suite or _is_sampled(name)
            )
            for name in options.mutants or known
        ]
        for future in futures:
            scores.append(future.result())
            print(_row(scores[-1]), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    problems = [] if options.mutants else scoring.shortfalls(scores)
    print("", *_totals(scores), *problems, sep="\n")
    return 0 if not problems and all(score.is_right for score in scores) else 1


def _is_sampled(name: str) -> bool:
    return zlib.crc32(name.encode()) % _SAMPLE_ONE_IN == 0


def _row(score: scoring.Score) -> str:
    mutant, first = score.mutant, score.first_failure
    said = "; ".join(filter(None, [score.cause, score.trigger]))
    verdict = ("caught" if first else "legal") if score.is_right else "WRONG"
    row = f"{mutant.name:<29} {verdict:<7}{first.case.rule.id if first else '':<30} {said}".rstrip()
    if score.is_right:
        return row
    wanted = "; ".join(filter(None, [mutant.rule, mutant.cause, mutant.trigger])) or "a pass"
    return f"{row}\n    in {first.case.id if first else 'no case'}; expected {wanted}"


def _totals(scores: list[scoring.Score]) -> list[str]:
    faults = [score for score in scores if score.mutant.rule]
    legal = [score for score in scores if not score.mutant.rule]
    right = sum(fault.cause is not None and fault.cause == fault.mutant.cause for fault in faults)
    wrong = sum(fault.cause not in (None, fault.mutant.cause) for fault in faults)
    return [
        f"{sum(fault.has_right_rule for fault in faults)} of {len(faults)} faults"
        " first fail the rule that they break"
        f" ({sum(fault.is_whole_run for fault in faults)} were scored in a whole run)",
        f"{right} got the right cause, {wrong} a wrong one, and"
        f" {sum(bool(fault.cause or fault.trigger) for fault in faults)} a cause or a trigger",
        f"{sum(score.is_right for score in legal)} of {len(legal)} legal ports passed",
    ]
