"""Finds the executable that the user's `cargo build` has written.

Some of cargo's settings, such as `build.target`, change where the executable goes. The path in the
user's configured command may then point to a stale executable from an earlier build.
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
# Matches a shell line whose last command is `cargo build`, so that a flag can be appended.
_CARGO_BUILD = re.compile(r"(?:^|[\s/])cargo(?: \+\S+)? (?:build|b)(?: [^;&|<>#\n']*)?$")
_LIST_PRODUCTS = "--message-format=json-render-diagnostics"


def with_built_program(implementation: Implementation) -> Implementation:
    """Point the command at the executable that cargo has written. Call this after the build."""
    command, programs = implementation.command, _programs(implementation)

    def corrected(word: str) -> str:
        path = Path(implementation.folder or "", word)
        # Compare only the profile's folder and the file name, such as release/adapter.
        namesakes = [program for program in programs if program.parts[-2:] == path.parts[-2:]]
        if not namesakes or path.resolve() in map(Path.resolve, namesakes):
            return word
        if len(namesakes) > 1:
            cause = f"cargo built {' and '.join(map(str, namesakes))}, and not {word}"
            raise NoVerdictError(cause, "put one of them in the `command` of the configuration")
        return str(namesakes[0])

    def corrected_in_shell(word: re.Match[str]) -> str:
        return word[0] if corrected(word[0]) == word[0] else shlex.quote(corrected(word[0]))

    if command[:2] == _SHELL:
        line = re.sub(r"(?<!\S)[\w./-]+(?!\S)", corrected_in_shell, command[2])
        return replace(implementation, command=[*_SHELL, line, *command[3:]])
    return replace(implementation, command=list(map(corrected, command)))


def _programs(implementation: Implementation) -> list[Path]:
    """Ask cargo which executables the build has written. Any other build command gives []."""
    build = implementation.build
    line = build[2].strip() if build[:2] == _SHELL else shlex.join(build)
    if not _CARGO_BUILD.search(line) or "--message-format" in line:
        return []
    # This second build has nothing left to compile. The first ran without the flag, so that the
    # user sees its errors as plain text.
    listing = [*_SHELL, f"{line} {_LIST_PRODUCTS}"]
    output = run_tool(listing, implementation.folder, "", implementation.environment)
    messages = [json.loads(row) for row in output.splitlines() if row.startswith('{"reason":')]
    return [Path(message["executable"]) for message in messages if message.get("executable")]
