"""Warns of repeated flags and names, and refuses a repeat that could make a verdict misleading."""

import argparse
from collections import Counter
from typing import Any

from conformance.cli.streams import complain
from conformance.reports.formats import RENDERERS

# Ignoring the first value of these flags would leave a port untested, or an output file stale.
_ONLY_ONCE = ("python", "rust_source", "write_known_failures", *RENDERERS)


class StoreLast(argparse.Action):
    """Like argparse's `store` action, but reports a value that a later value replaces."""

    was_given = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if self.was_given and (earlier := getattr(namespace, self.dest)) != values:
            if self.dest in _ONLY_ONCE:
                parser.error(f"{option_string} is given twice, and takes only one value")
            complain(
                f"warning: {option_string} {earlier} is ignored:"
                f" only the last {option_string} counts"
            )
        self.was_given = True
        setattr(namespace, self.dest, values)


def warn_of_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            hint = (
                "; for two sources, configure two names with rust-source" if name == "rust" else ""
            )
            complain(f"warning: {name} is named {count} times, and counts once{hint}")
