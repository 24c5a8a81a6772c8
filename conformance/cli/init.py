"""The `init` command."""

import argparse
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from conformance.implementations.builtin import RECIPES, SOURCES
from conformance.model.errors import NoVerdictError
from conformance.reports.text import printable

_NAME = "my-port"
_STARTERS = SOURCES / "starters"
# Here the Python adapter imports its transport from this package; there, from beside it.
_PYTHON_PACKAGE = b"conformance.implementations.starters.python."

_CONFIG = """\
# Judge this port with: tcpreduce-conformance run {name}

[implementations.{name}]
# Starts the adapter: a list of words, or one string for the shell.
command = {command}

# Runs once before the cases.
{build}

# Where those commands run. Paths start from this file's folder, which is the default.
# folder = "."

# Cases that are expected to fail. --write-known-failures writes the file.
# known-failures = "known-failures.txt"

# The seconds that a reply may take before it is a hang.
# timeout = 5

# Added to the environment of those commands.
# environment = {{ LOG_LEVEL = "debug" }}
"""


@dataclass(frozen=True)
class _Starter:
    adapter: Path
    transport_folder: Path
    suffixes: tuple[str, ...]
    command: list[str]
    build: list[str]

    def sources(self) -> list[Path]:
        # An installed package may hold more than sources, such as __pycache__.
        found = {path for path in self.transport_folder.iterdir() if path.suffix in self.suffixes}
        return [self.adapter, *sorted(found - {self.adapter})]


def _compiled(language: str, adapter: str, transport_folder: Path, *suffixes: str) -> _Starter:
    build = [RECIPES[language].tool, *RECIPES[language].build]
    return _Starter(SOURCES / language / adapter, transport_folder, suffixes, ["./adapter"], build)


def _interpreted(interpreter: str, adapter: Path) -> _Starter:
    return _Starter(adapter, adapter.parent, (adapter.suffix,), [interpreter, adapter.name], [])


_LANGUAGES = {
    "python": _interpreted("python3", _STARTERS / "python" / "adapter.py"),
    "rust": _compiled("rust", "main.rs", _STARTERS / "rust", ".rs"),
    "go": _compiled("go", "adapter.go", SOURCES / "go", ".go", ".mod"),
    "c": _compiled("c", "adapter.c", SOURCES / "c", ".c", ".h"),
    "node": _interpreted("node", SOURCES / "node" / "adapter.mjs"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--language", required=True, choices=_LANGUAGES, help="of the port")
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if it is missing")
    parser.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace) -> int:
    starter, folder = _LANGUAGES[options.language], options.folder
    files = {
        path.name: path.read_bytes().replace(_PYTHON_PACKAGE, b"") for path in starter.sources()
    }
    files["tcpreduce.toml"] = _config(starter).encode()
    # The first run's build would overwrite a file of this name.
    _require_room(folder, [*files, "adapter"] if starter.build else list(files))
    _write_all(folder, files)
    print(printable(f"wrote {', '.join(files)} in {folder}"))
    print(f"{starter.adapter.name} calls a sample transport, for you to replace. Next:")
    if folder.resolve() != Path.cwd():
        place = f"./{folder}" if str(folder).startswith("-") else str(folder)
        print(printable(f"  cd {shlex.quote(place)}"))
    print(f"  tcpreduce-conformance run {_NAME}")
    print(f"  tcpreduce-conformance interop reference {_NAME}")
    return 0


def _config(starter: _Starter) -> str:
    # A JSON list of these words is valid TOML too.
    build = f"build = {json.dumps(starter.build)}" if starter.build else '# build = "make"'
    return _CONFIG.format(name=_NAME, command=json.dumps(starter.command), build=build)


def _require_room(folder: Path, names: list[str]) -> None:
    # lexists also sees a link that points nowhere.
    nearest = next(filter(os.path.lexists, [folder, *folder.parents]), folder)
    if os.path.lexists(nearest) and not nearest.is_dir():
        raise NoVerdictError(f"cannot write in {folder}: {nearest} is not a folder")
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        hint = "init never overwrites: choose another folder, or move what is in the way"
        raise NoVerdictError(f"{folder} already has {', '.join(taken)}", hint)


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except OSError as error:
        # Half a starter would be in the way of the next attempt.
        for path in written:
            path.unlink()
        raise NoVerdictError(f"cannot write in {folder}: {error.strerror}") from None
