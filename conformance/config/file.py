"""Reads `tcpreduce.toml` or `pyproject.toml`, and finds an implementation by its name."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conformance.config.known_failures import SHIPPED
from conformance.config.options import LONGEST_TIMEOUT
from conformance.config.textfile import mentions, parse_toml, read_text
from conformance.implementations.builtin import BUILT_IN, REFERENCE, built_in
from conformance.implementations.mutants.registry import MUTANT_PREFIX, all_mutants
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.model.implementation import Implementation
from conformance.system.measuring import variables_to_measure_children

# An implementation's table must have exactly one of these keys.
_KINDS = ("command", "python", "rust-source")
_KEYS = (
    *_KINDS,
    "build",
    "folder",
    "environment",
    "known-failures",
    "scenarios",
    "timeout",
    "reuse",
)
_PYTHON_ADAPTER = "conformance.implementations.python_class"
_CLASS_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
# A name becomes part of interop case ids, which must be safe in a shell and in a glob.
_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class Config:
    path: Path | None
    implementations: dict[str, Implementation]

    def default(self) -> Implementation:
        """Return the only configured implementation, or the reference if there is none."""
        if len(self.implementations) > 1:
            cause = f"{self.path} has several implementations: {', '.join(self.implementations)}"
            raise NoVerdictError(cause, "name the one to test, or `reference`")
        return next(iter(self.implementations.values()), REFERENCE)

    def find(self, name: str) -> Implementation:
        known = BUILT_IN | self.implementations
        if name.startswith(MUTANT_PREFIX):
            mutants = [mutant.implementation for mutant in all_mutants().values()]
            known = {mutant.name: mutant for mutant in mutants}
        if found := built_in(name) or known.get(name):
            return found
        where = f"{self.path} does not have it" if self.path else "no tcpreduce.toml was found"
        hint = did_you_mean(
            name, known, f"the names are {', '.join(BUILT_IN | self.implementations)}"
        )
        if "/" in name or Path(name).is_file():
            hint = f"a command goes after two dashes: -- {shlex.quote(name)}"
        elif _CLASS_NAME.fullmatch(name) and not name.startswith(MUTANT_PREFIX):
            hint = (
                f'a Python class is `run --python {name}`, or python = "{name}" in a configuration'
            )
        raise NoVerdictError(
            f"no implementation is called {name}: it is not built in, and {where}", hint
        )


def from_command(command: list[str], name: str = "") -> Implementation:
    return Implementation(name or shlex.join(command), command, folder=str(Path.cwd()))


def from_class(name: str) -> Implementation:
    return _with_class(Implementation(name, folder=str(Path.cwd())), name)


def _with_class(implementation: Implementation, name: str) -> Implementation:
    if not _CLASS_NAME.fullmatch(name) or ".py:" in name:
        hint = "for the class Transport in port/tcp.py, write port.tcp:Transport"
        raise NoVerdictError(f"{name!r} is not of the form MODULE:CLASS", hint)
    arguments, measuring = [name, implementation.folder or "."], variables_to_measure_children()
    if implementation.environment:
        # Python reads variables such as PYTHONPATH only at start-up, so a fork would miss them.
        command = [sys.executable, "-P", "-m", _PYTHON_ADAPTER, *arguments]
        environment = measuring | implementation.environment
        return replace(implementation, python=name, command=command, environment=environment)
    # Record sys.path before pytest puts the installed packages ahead of the user's PYTHONPATH.
    arguments += map(str, sys.path)
    return replace(
        implementation,
        python=name,
        module=_PYTHON_ADAPTER,
        command=arguments,
        environment=measuring,
    )


def load_config(path: Path | None = None, start: Path | None = None) -> Config:
    """Read `path`, or else the nearest configuration in or above the folder `start`.

    `start` defaults to the working folder.
    """
    if path is not None:
        return _Reader(path.absolute()).config()
    start = start or Path.cwd()
    for folder in (start, *start.parents):
        dedicated, shared = folder / "tcpreduce.toml", folder / "pyproject.toml"
        # A dangling link must give an error, or the run would silently test the reference.
        config = (
            _Reader(dedicated).config() if dedicated.is_file() or dedicated.is_symlink() else None
        )
        if config and config.implementations:
            return config
        # A pyproject.toml that never mentions tcpreduce is not parsed, so it may be invalid.
        if shared.is_file() and mentions(shared, "tcpreduce"):
            in_pyproject = _Reader(shared).config()
            if in_pyproject.implementations:
                return in_pyproject
        if config:
            return config
    return Config(None, {})


def _strings_in(value: object) -> list[str]:
    """Return the strings of a TOML value, ignoring nested arrays and tables, which no key takes."""
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    parts = value if isinstance(value, list) else [value]
    return [part for part in parts if isinstance(part, str)]


class _Reader:
    """Reads and checks one configuration file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_text(path)

    def config(self) -> Config:
        document = parse_toml(self._text, self._path)
        if self._path.name == "pyproject.toml":
            tools = self._table(document.get("tool", {}), "tool")
            for name in ("tcpreduce-conformance", "tcpreduce_conformance"):
                if name in tools:
                    raise self._error(f"unknown table tool.{name}", "write tool.tcpreduce", name)
            document = tools.get("tcpreduce", {})
        self._check_keys(self._table(document, "tcpreduce"), ("implementations",))
        tables = self._table(document.get("implementations", {}), "implementations")
        return Config(self._path, {name: self._entry(name, tables[name]) for name in tables})

    def _entry(self, name: str, value: object) -> Implementation:
        if name in BUILT_IN:
            raise self._error(f"{name} is a built-in name", f"call yours my-{name}", name)
        if not _NAME.fullmatch(name):
            raise self._error(
                f"{name!r} is not a valid name", "use letters, digits, '.', '_' and '-'", name
            )
        table = self._table(value, name)
        self._check_keys(table, _KEYS, name)
        self._check_kind(table, name)
        for key in table:
            # No path, argument or environment variable can contain a NUL.
            if any("\0" in text for text in _strings_in(table[key])):
                raise self._error(f"{key} has a NUL character", "", name, key)
        folder = self._path_at(table, name, "folder") or str(self._path.parent)
        if not os.path.isdir(folder):  # noqa: PTH112 - `is_dir` raises if the name is too long
            raise self._error(f"there is no folder {folder}", "", name, "folder")
        implementation = Implementation(
            name,
            command=self._command(table, name, "command") if "command" in table else [],
            build=self._command(table, name, "build") if "build" in table else [],
            folder=folder,
            environment=self._environment(table, name),
            known_failures=self._path_at(table, name, "known-failures"),
            scenarios=self._path_at(table, name, "scenarios"),
            timeout=self._timeout(table, name),
            reuse=self._reuse(table, name),
            rust_source=self._path_at(table, name, "rust-source"),
        )
        if "python" not in table:
            return implementation
        try:
            return _with_class(implementation, str(table["python"]))
        except NoVerdictError as error:
            raise self._error(error.cause, error.hint, name, "python") from None

    def _check_kind(self, table: dict[str, Any], name: str) -> None:
        kinds = [key for key in table if key in _KINDS]
        if not kinds:
            hint = 'add command = "./adapter", or the key python or rust-source'
            raise self._error(f"{name} has no command", hint, name)
        if kinds == ["rust-source"] and "build" in table:
            kinds.append("build")
        if len(kinds) > 1:
            cause = f"{name} has both {kinds[0]} and {kinds[1]}"
            raise self._error(cause, "keep one of them", name, kinds[1])

    def _reuse(self, table: dict[str, Any], name: str) -> bool:
        value = table.get("reuse", False)
        if not isinstance(value, bool):
            raise self._error("reuse must be true or false, without quotes", "", name, "reuse")
        return value

    def _command(self, table: dict[str, Any], name: str, key: str) -> list[str]:
        value = table[key]
        if isinstance(value, str) and value.strip():
            return ["/bin/sh", "-c", value]
        if isinstance(value, list) and value and all(isinstance(word, str) for word in value):
            return value
        raise self._error(f"{key} must be a shell command or a list of words", "", name, key)

    def _path_at(self, table: dict[str, Any], name: str, key: str) -> str | None:
        value = table.get(key)
        if value is None:
            return None
        if not isinstance(value, str):
            raise self._error(f"{key} must be a path in quotes", "", name, key)
        # `Path.expanduser` would raise for a user who does not exist.
        expanded = os.path.expanduser(value)  # noqa: PTH111
        return value if value in SHIPPED else str(self._path.parent / expanded)

    def _environment(self, table: dict[str, Any], name: str) -> dict[str, str]:
        variables = self._table(table.get("environment", {}), name, "environment")
        for variable, value in variables.items():
            if type(value) not in (str, int) or not variable or "=" in variable:
                cause = f"the variable {variable!r} needs a name without '=', and a string as value"
                raise self._error(cause, "", name, variable)
        return {variable: str(value) for variable, value in variables.items()}

    def _timeout(self, table: dict[str, Any], name: str) -> float | None:
        value = table.get("timeout")
        if value is None:
            return None
        if type(value) not in (int, float) or not 0 < value <= LONGEST_TIMEOUT:
            cause = f"timeout must be a positive number of seconds, up to a day, not {value!r:.40}"
            how = "write it without quotes" if isinstance(value, str) else "for example"
            raise self._error(cause, f"{how}: timeout = 10", name, "timeout")
        return float(value)

    def _table(self, value: object, *keys: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            example = "an implementation is a table: [implementations.NAME]"
            raise self._error(f"{keys[-1]} must be a table", example, *keys)
        return value

    def _check_keys(self, table: dict[str, Any], legal: tuple[str, ...], *within: str) -> None:
        for key in table:
            if key not in legal:
                hint = did_you_mean(key, legal, f"the keys here are {', '.join(legal)}")
                raise self._error(f"unknown key {key}", hint, *within, key)

    def _error(self, cause: str, hint: str, *keys: str) -> NoVerdictError:
        """Return an error that gives the line of the last of these nested keys.

        tomllib keeps no positions, so the keys are searched for in the text, one after another.
        """
        position = max(self._text.find("tool.tcpreduce"), 0)
        for key in keys:
            as_key = rf"""^[^#\n]*?(?<![\w-])({re.escape(key)})["']?\s*[=.\]]"""
            line_start = self._text.rfind("\n", 0, position) + 1
            if found := re.compile(as_key, re.MULTILINE).search(self._text, line_start):
                position = found.start(1)
        line = self._text.count("\n", 0, position) + 1
        return NoVerdictError(f"{self._path}:{line}: {cause}", hint)
