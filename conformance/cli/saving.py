"""Implements `--save-failures`, which writes one scenario file for each cause of failure."""

import argparse
import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from conformance.cli.outputs import write_text
from conformance.config.settings import Settings
from conformance.config.textfile import MOST_BYTES, read_text
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, ProblemGroup, Run
from conformance.reports.escaping import printable
from conformance.runner.keeping import shortest_scenario
from conformance.scenario.parsing import ScenarioError, parse

# If this many failures of one cause cannot be replayed, the rest probably cannot either.
_MOST_TRIED = 4
_LONGEST_NAME = 70


def add_saving_option(add: Callable[..., object]) -> None:
    add(
        "--save-failures",
        metavar="DIR",
        help="save each cause of failure in DIR, as a scenario file that you can replay",
    )


def require_folder(options: argparse.Namespace) -> None:
    """Check before the run that the folder could be written, without creating it."""
    if options.save_failures is None:
        return
    if not options.save_failures:
        raise NoVerdictError("--save-failures needs a folder")
    path = Path(options.save_failures).absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        cause = f"{nearest} is not a folder that can be written to"
        raise NoVerdictError(f"cannot save failures in {options.save_failures}: {cause}")


def save_failures(run: Run, settings: Settings, folder: Path, say: Callable[[str], None]) -> None:
    """Write a scenario for each cause, and add it to the cause's first result for the reports."""
    for cause in run.causes():
        first = cause.results[0]
        if first.outcome not in ("fail", "unsupported"):
            continue
        ports = settings.implementations
        port = next((port for port in ports if port.name in first.at_fault), ports[0])
        tried = [result for result in cause.results if result.drafts][:_MOST_TRIED]
        if tried:
            say(f"searching for the shortest scenario of: {cause.title}")
        scenario = shortest_scenario(tried, port, settings.timeout)
        # A file over MOST_BYTES could not be read back. Half of that is left for the heading.
        if scenario is None or len(scenario) > MOST_BYTES // 2:
            run.remarks.append(f"not saved, as no scenario reproduces it: {cause.title}")
            continue
        text = _heading(cause) + scenario
        path = _store(folder, _name_of(first), text)
        run.remarks.append(f"saved {path}")
        saved = replace(first, scenario=text, rerun=settings.rerun_file(port, path, first))
        run.results = [saved if result is first else result for result in run.results]


def _heading(cause: ProblemGroup) -> str:
    first = cause.results[0]
    rule = first.blamed_rule
    lines = [f"{rule.id} ({rule.level}): {rule.text}", first.diagnosis or first.trigger or ""]
    return "".join(f"# {printable(' '.join(line.split()))}\n" for line in lines if line)


def _name_of(result: CaseResult) -> str:
    words = result.diagnosis or f"{result.blamed_rule.id} {result.kind}"
    return "-".join(re.findall("[a-z0-9]+", words.lower()))[:_LONGEST_NAME].strip("-")


def _store(folder: Path, name: str, text: str) -> Path:
    """Write the text under an unused name, and return the path.

    If a file of this name already has the same steps, return that file and write nothing.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NoVerdictError(f"cannot make {folder}: {error.strerror}") from None
    for number in itertools.count(1):
        file_name = f"{name}.scenario" if number == 1 else f"{name}-{number}.scenario"
        # Subfolders count too, because a scenario's case id depends only on its file name.
        path = next(folder.rglob(file_name), folder / file_name)
        if not os.path.lexists(path):
            write_text(path, text)
            break
        with suppress(NoVerdictError, ScenarioError):
            if path.is_file() and parse(read_text(path)) == parse(text):
                break
    return path
