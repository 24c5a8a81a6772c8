"""The report options, and the writing of the reports, which happens however a run ends."""

import argparse
import shlex
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from conformance.cli.output_kinds import REPORTS
from conformance.cli.outputs import (
    is_ordinary_file,
    require_replaceable,
    require_writable,
    write_output,
)
from conformance.model.errors import NoVerdictError
from conformance.model.results import Run
from conformance.reports.formats import RENDERERS
from conformance.reports.terminal import Terminal
from conformance.system.versions import platform_words, suite_version

_UNFINISHED = "the run has not ended, or was killed"


def add_report_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reports")
    for name in RENDERERS:
        group.add_argument(
            f"--{name}", metavar="FILE", type=Path, help=f"write the {REPORTS[name].name}"
        )
    return group


def check_outputs(options: argparse.Namespace) -> None:
    """Refuse bad output paths. Call this before `reported`, which replaces old reports at once."""
    reports, known_failures = _paths(options), getattr(options, "write_known_failures", None)
    if hasattr(options, "names"):
        _refuse_implementation_as_path(options, reports)
    require_writable([*reports.values(), *filter(None, [known_failures])])
    for name, path in reports.items():
        require_replaceable(path, REPORTS[name])


def _refuse_implementation_as_path(options: argparse.Namespace, paths: dict[str, Path]) -> None:
    """Refuse `run --json go`, which would test the default port and write a file called `go`."""
    if options.names or options.adapter or getattr(options, "python", None) or not paths:
        return
    # These are imported late so that `decode` does not load them.
    from conformance.config.file import load_config
    from conformance.implementations.builtin import BUILT_IN

    configured: Collection[str] = ()
    # The run reports a bad configuration later. A pipe is skipped, as it can be read only once.
    with suppress(NoVerdictError):
        if options.config is None or options.config.is_file():
            configured = load_config(options.config).implementations
    for flag, path in paths.items():
        if str(path) in (*configured, *BUILT_IN):
            cause = f"--{flag} needs a file, and {path} is the name of an implementation"
            raise NoVerdictError(cause, f"write {path} --{flag} FILE")


@contextmanager
def reported(
    options: argparse.Namespace,
    terminal: Terminal,
    *,
    verbose: bool,
    stopped_early: bool = False,
    subject: str = "",
) -> Iterator[Run]:
    """Yield a new Run for the caller to fill in, and write its reports even after an error."""
    subject = subject or ", ".join(options.names) or shlex.join(options.adapter or [])
    run = Run(subject or "(not yet chosen)", strict=options.strict, seed=options.seed)
    run.suite_version, run.platform = suite_version(), platform_words()
    paths, start = _paths(options), time.monotonic()
    try:
        # Replace old reports at once, so that a killed run does not leave an earlier pass behind.
        earlier = {name: path for name, path in paths.items() if is_ordinary_file(path)}
        _write_reports(earlier, replace(run, error=_UNFINISHED))
        yield run
    except BaseException as error:
        run.error = (
            "interrupted" if isinstance(error, KeyboardInterrupt) else str(error) or "failed"
        )
        raise
    finally:
        run.seconds = time.monotonic() - start
        failures = _write_reports(paths, run)
        if run.results:
            terminal.report(run, verbose=verbose, stopped_early=stopped_early)
        if failures:
            raise NoVerdictError("\n".join(filter(None, [run.error, *failures])))


def _write_reports(paths: dict[str, Path], run: Run) -> list[str]:
    """Write as many of the reports as possible, and return the errors of the others."""
    failures = []
    for name, path in paths.items():
        try:
            write_output(path, REPORTS[name], RENDERERS[name](run))
        except NoVerdictError as error:
            failures.append(str(error))
    return failures


def _paths(options: argparse.Namespace) -> dict[str, Path]:
    return {name: path for name in RENDERERS if (path := getattr(options, name))}
