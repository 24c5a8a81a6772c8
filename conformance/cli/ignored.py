"""What a command line says to no effect: a warning or, if a verdict could mislead, an error."""

import argparse
from collections import Counter
from typing import Any

from conformance.cli.streams import complain
from conformance.reports.formats import RENDERERS

# A second value would leave the first one unjudged, or its file with an earlier run's verdict.
_ONLY_ONCE = ("python", "rust_source", "write_known_failures", *RENDERERS)


def warn(text: str) -> None:
    complain(f"warning: {text}")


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
            if self.dest in _ONLY_ONCE:
                parser.error(f"{option_string} is given twice, and takes only one value")
            warn(f"{option_string} {earlier} is ignored: only the last {option_string} counts")
        self.was_given = True
        setattr(namespace, self.dest, values)


def warn_of_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            how = "; for two sources, configure two names with rust-source" * (name == "rust")
            warn(f"{name} is named {count} times, and counts once{how}")
