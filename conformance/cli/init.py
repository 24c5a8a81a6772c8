"""The `init` command: writes a starter port and its configuration into a folder."""

import argparse
import json
import os
import shlex
from pathlib import Path

from conformance.implementations.starter import STARTERS, Starter
from conformance.model.errors import NoVerdictError
from conformance.reports.escaping import say

_NAME = "my-port"

_CONFIG = """\
# Test this port with: tcpreduce-conformance run {name}

[implementations.{name}]
# Starts the adapter: a list of words, or one string for the shell.
command = {command}

# Builds the adapter, once before each run.
{build}

# The working folder of `command` and `build`. Paths here are relative to this file.
# folder = "."

# Cases that are expected to fail. --write-known-failures writes the file.
# known-failures = "known-failures.txt"

# How many seconds to wait for a reply before it counts as a hang.
# timeout = 5

# Extra environment variables for `command` and `build`.
# environment = {{ LOG_LEVEL = "debug" }}
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--language",
        required=True,
        choices=STARTERS,
        help="the port's language; `cargo` makes an adapter for the whole yscv-model crate",
    )
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="the folder to write in; created if it is missing"
    )
    parser.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace) -> int:
    starter, folder = STARTERS[options.language](), options.folder
    files = {**starter.files, "tcpreduce.toml": _config(starter).encode()}
    # The build's outputs must not exist either, or the first run would overwrite them.
    _require_unused(folder, [*files, *starter.products])
    _write_all(folder, files)
    say(f"wrote {', '.join(files)} in {folder}")
    print(f"{next(iter(files))} calls {starter.transport}. Next:")
    if folder.resolve() != Path.cwd():
        place = f"./{folder}" if str(folder).startswith("-") else str(folder)
        say(f"  cd {shlex.quote(place)}")
    print(f"  tcpreduce-conformance run {_NAME}")
    print(f"  tcpreduce-conformance interop reference {_NAME}")
    return 0


def _config(starter: Starter) -> str:
    # The JSON form of these strings and lists is also valid TOML.
    build = f"build = {json.dumps(starter.build)}" if starter.build else '# build = "make"'
    return _CONFIG.format(name=_NAME, command=json.dumps(starter.command), build=build)


def _require_unused(folder: Path, names: list[str]) -> None:
    # Unlike `exists`, `lexists` also finds a dangling symbolic link.
    for name in names:
        nearest = next(filter(os.path.lexists, (folder / name).parents), None)
        if nearest and not nearest.is_dir():
            raise NoVerdictError(f"cannot write in {folder}: {nearest} is not a folder")
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        hint = "init never overwrites: choose another folder, or move what is in the way"
        raise NoVerdictError(f"{folder} already has {', '.join(taken)}", hint)


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    written = []
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except OSError as error:
        # `init` never overwrites, so files that are left behind would block the next attempt.
        for path in written:
            path.unlink()
        raise NoVerdictError(f"cannot write in {folder}: {error.strerror}") from None
