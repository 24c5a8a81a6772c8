"""The `rules` command: lists the rules, or the case ids."""

import argparse
from collections import Counter

from conformance.cases.registry import all_cases
from conformance.spec.rules import RULES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases", action="store_true", help="list the case ids instead of the rules"
    )
    parser.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace) -> int:
    if options.cases:
        print("\n".join(case.id for case in all_cases()))
        return 0
    counts = Counter(case.rule for case in all_cases())
    width = max(map(len, RULES))
    for rule in RULES.values():
        print(f"{rule.id:<{width}}  {rule.level:<6}  {counts[rule]:>3} cases  {rule.text}")
    return 0
