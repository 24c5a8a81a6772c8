"""The `mutants` command: the suite's own gate."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from conformance.implementations.mutants.registry import all_mutants
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.runner.scoring import Score, score
from conformance.spec.rules import RULES
from conformance.system.cores import useful_workers
from conformance.system.processes import exit_with_parent


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mutants", nargs="*", metavar="NAME", help="default: all; `run mutant:NAME` shows one")
    add("--whole-suite", action="store_true", help="run every case against each fault (slow)")
    parser.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace) -> int:
    known = all_mutants()
    for name in options.mutants:
        if name not in known:
            raise NoVerdictError(f"no mutant is called {name}", did_you_mean(name, known))
    chosen = [known[name] for name in options.mutants or known]
    scores = []
    pool = ProcessPoolExecutor(useful_workers(), get_context("spawn"), exit_with_parent)
    scoring = partial(score, command=options.main, whole_suite=options.whole_suite)
    try:
        for result in pool.map(scoring, chosen):
            scores.append(result)
            print(_row(result), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    faults = [result for result in scores if result.mutant.rule]
    legal = [result for result in scores if not result.mutant.rule]
    caught = [result for result in faults if result.is_judged_rightly]
    misdiagnosed = sum(bool(result.wrong_diagnoses) for result in faults)
    diagnosed = sum(bool(it.right_diagnoses) and not it.wrong_diagnoses for it in faults)
    print(f"\n{len(caught)} of {len(faults)} faults caught by the rule that they break")
    print(f"{diagnosed} diagnosed rightly, {misdiagnosed} wrongly")
    print(f"{sum(it.is_judged_rightly for it in legal)} of {len(legal)} legal ports passed")
    idle_rules = []
    if not options.mutants:
        idle_rules = [rule for rule in RULES if all(it.mutant.rule != rule for it in caught)]
        print(f"{len(RULES) - len(idle_rules)} of {len(RULES)} rules caught a fault", *idle_rules)
    all_right = all(result.is_judged_rightly for result in scores)
    return 0 if all_right and not misdiagnosed and not idle_rules else 1


def _row(result: Score) -> str:
    mutant = result.mutant
    if mutant.rule is None:
        verdict = "legal" if result.is_judged_rightly else "FAILED"
        return f"{mutant.name:<29} {verdict:<7}{' '.join(result.failed_cases[:3])}".rstrip()
    others = len(set(result.failed_rules) - {mutant.rule})
    rules = mutant.rule + (f" +{others}" if others else "")
    said = [*result.right_diagnoses[:1], *(f"WRONG: {it}" for it in result.wrong_diagnoses)]
    verdict = "caught" if result.is_judged_rightly else "MISSED"
    return f"{mutant.name:<29} {verdict:<7}{rules:<32} {'; '.join(said) or '-'}"
