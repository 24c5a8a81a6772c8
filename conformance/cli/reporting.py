"""The reports of a command that judges. They are written however the command ends."""

import argparse
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conformance.cli.outputs import require_writable, write_output
from conformance.model.errors import NoVerdictError
from conformance.model.results import Run
from conformance.reports.formats import RENDERERS
from conformance.reports.terminal import Terminal
from conformance.runner import known_failures
from conformance.runner.textfile import read_text


def add_report_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reports")
    for name in RENDERERS:
        group.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"write the {name} report")
    return group


def check_outputs(options: argparse.Namespace) -> None:
    listing = options.write_known_failures
    if listing and listing.is_file():
        read_text(listing)
    check_report_paths(options, listing or options.known_failures)
    if listing:
        require_writable(listing)


def write_known_failures(path: Path, run: Run) -> None:
    old_text = read_text(path) if path.exists() else ""
    write_output(path, known_failures.updated_text(old_text, run.results))


def check_report_paths(options: argparse.Namespace, *other_files: Path | str | None) -> None:
    """No report may overwrite another, the configuration, or one of these files."""
    paths = list(_paths(options).values())
    places = [Path(path).resolve() for path in [*paths, options.config, *other_files] if path]
    for path in paths:
        if places.count(path.resolve()) > 1 and not path.is_char_device():
            raise NoVerdictError(f"{path} is given twice", "each report needs a file of its own")
    for path in paths:
        require_writable(path)


@contextmanager
def reported(
    options: argparse.Namespace, terminal: Terminal, *, verbose: bool, stopped_early: bool = False
) -> Iterator[Run]:
    subject = ", ".join(options.names) or shlex.join(options.adapter or ["reference"])
    run = Run(subject, strict=options.strict, seed=options.seed)
    start = time.monotonic()
    try:
        yield run
    except BaseException as error:
        run.error = (
            "interrupted" if isinstance(error, KeyboardInterrupt) else str(error) or "failed"
        )
        raise
    finally:
        run.seconds = time.monotonic() - start
        for name, path in _paths(options).items():
            write_output(path, RENDERERS[name](run))
        if run.results:
            terminal.report(run, verbose=verbose, stopped_early=stopped_early)


def _paths(options: argparse.Namespace) -> dict[str, Path]:
    return {name: path for name in RENDERERS if (path := getattr(options, name))}
