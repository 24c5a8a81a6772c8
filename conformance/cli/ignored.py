"""Warnings about what a command line says to no effect."""

import argparse
import sys
from collections import Counter
from typing import Any

from conformance.reports.text import printable


def warn(text: str) -> None:
    print(printable(f"warning: {text}"), file=sys.stderr)


class StoreLast(argparse.Action):
    """As argparse's `store`, but it tells of a value that a later one replaces."""

    was_given = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if self.was_given and (earlier := getattr(namespace, self.dest)) != values:
            warn(f"{option_string} {earlier} is ignored: only the last {option_string} counts")
        self.was_given = True
        setattr(namespace, self.dest, values)


def warn_of_choices(options: argparse.Namespace, chosen: list[str]) -> None:
    for name, count in Counter(options.names).items():
        if count > 1:
            how = "; for two sources, configure two names with rust-source" * (name == "rust")
            warn(f"{name} is named {count} times, and counts once{how}")
    if options.rust_source and "rust" not in chosen:
        warn(f"--rust-source {options.rust_source} is ignored: it applies only to the name rust")
