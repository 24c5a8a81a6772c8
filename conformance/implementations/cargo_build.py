"""Finding the program that a configured `cargo build` has written.

cargo's settings, such as `build.target`, move its output. The path in the configured command may
then hold the program of an earlier build.
"""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

from conformance.implementations.cache import run_tool
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation

_SHELL = ["/bin/sh", "-c"]
# The last command of a shell line, or a list of words once it is joined.
_CARGO_BUILD = re.compile(r"(?:^|[\s/])cargo(?: \+\S+)? (?:build|b)(?: [^;&|<>#\n']*)?$")
_LIST_PRODUCTS = "--message-format=json-render-diagnostics"


def with_built_program(implementation: Implementation) -> Implementation:
    """Call this after the build. The command then starts what that build wrote."""
    command, programs = implementation.command, _programs(implementation)

    def moved(word: str) -> str:
        # Such as release/adapter.
        path = Path(implementation.folder or "", word)
        namesakes = [program for program in programs if program.parts[-2:] == path.parts[-2:]]
        if not namesakes or path.resolve() in map(Path.resolve, namesakes):
            return word
        if len(namesakes) > 1:
            cause = f"cargo built {' and '.join(map(str, namesakes))}, and not {word}"
            raise NoVerdictError(cause, "put one of them in the `command` of the configuration")
        return str(namesakes[0])

    def moved_in_shell(word: re.Match[str]) -> str:
        return word[0] if moved(word[0]) == word[0] else shlex.quote(moved(word[0]))

    if command[:2] == _SHELL:
        line = re.sub(r"(?<!\S)[\w./-]+(?!\S)", moved_in_shell, command[2])
        return replace(implementation, command=[*_SHELL, line, *command[3:]])
    return replace(implementation, command=list(map(moved, command)))


def _programs(implementation: Implementation) -> list[Path]:
    build = implementation.build
    line = build[2].strip() if build[:2] == _SHELL else shlex.join(build)
    if not _CARGO_BUILD.search(line) or "--message-format" in line:
        return []
    # All is up to date by now, so this only lists it. The first build's errors were plain text.
    listing = [*_SHELL, f"{line} {_LIST_PRODUCTS}"]
    output = run_tool(listing, implementation.folder, "", implementation.environment)
    messages = [json.loads(row) for row in output.splitlines() if row.startswith('{"reason":')]
    return [Path(message["executable"]) for message in messages if message.get("executable")]
