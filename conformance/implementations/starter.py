"""Defines the starters: the sample port and adapter that `init` writes for each language."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.implementations.builtin import JAVAC_FLAGS, JVM_FLAGS, RECIPES, SOURCES

_STARTERS = SOURCES / "starters"
# This prefix is removed from the Python adapter's import, so that the copy uses its own transport.
_PYTHON_PACKAGE = b"conformance.implementations.starters.python."
# The cargo starter is head.rs, followed by the part of rust/main.rs below this comment.
_RUST_BODY = b"\n// The code below is the same whether the transport is a local file or a crate.\n"
_CLASSES = "adapter-classes"


@dataclass(frozen=True)
class Starter:
    # Maps each relative path to its content. The adapter's file comes first.
    files: dict[str, bytes]
    command: list[str]
    # The build command is a list of arguments, or one string for the shell.
    build: list[str] | str = ""
    # The build writes these files and folders, so `init` refuses a folder that has any of them.
    products: tuple[str, ...] = ()
    # `init` prints this after "ADAPTER calls".
    transport: str = "a sample transport, for you to replace"


def _read(adapter: Path, transport_folder: Path, *suffixes: str) -> dict[str, bytes]:
    # An installed package may hold more than sources, such as __pycache__.
    found = sorted(path for path in transport_folder.iterdir() if path.suffix in suffixes)
    return {path.name: path.read_bytes() for path in [adapter, *found]}


def _compiled(language: str, adapter: str, transport_folder: Path, *suffixes: str) -> Starter:
    files = _read(SOURCES / language / adapter, transport_folder, *suffixes)
    build = [RECIPES[language].tool, *RECIPES[language].build]
    return Starter(files, ["./adapter"], build, ("adapter",))


def _interpreted(interpreter: str, adapter: Path) -> Starter:
    return Starter(_read(adapter, adapter.parent, adapter.suffix), [interpreter, adapter.name])


def _python() -> Starter:
    starter = _interpreted("python3", _STARTERS / "python" / "adapter.py")
    starter.files["adapter.py"] = starter.files["adapter.py"].replace(_PYTHON_PACKAGE, b"")
    # Always recompile: Python misses an edit that keeps a file's size within the same second.
    return replace(starter, build=shlex.split("python3 -m compileall -q -f -l ."))


def _java() -> Starter:
    # Delete old .class files first, or the class of a deleted source would still be found and run.
    steps = [
        ["mkdir", "-p", _CLASSES],
        ["find", _CLASSES, "-name", "*.class", "-delete"],
        ["javac", *JAVAC_FLAGS, "-g", "-d", _CLASSES, "-cp", _CLASSES],
    ]
    return Starter(
        _read(SOURCES / "java" / "Adapter.java", SOURCES / "java", ".java"),
        ["java", *JVM_FLAGS, "-cp", _CLASSES, "Adapter"],
        " && ".join(map(shlex.join, steps)) + " *.java",
        (_CLASSES,),
    )


def _cargo() -> Starter:
    _, body = (SOURCES / "rust" / "main.rs").read_bytes().split(_RUST_BODY)
    return Starter(
        {
            "src/main.rs": (_STARTERS / "cargo" / "head.rs").read_bytes() + body,
            "Cargo.toml": (_STARTERS / "cargo" / "Cargo.toml").read_bytes(),
        },
        ["target/release/adapter"],
        # The user's cargo settings may name a shared target folder, which holds other adapters.
        ["cargo", "build", "--release", "--target-dir", "target"],
        ("Cargo.lock", "target"),
        "the crate that Cargo.toml names, whose first build takes minutes",
    )


STARTERS: dict[str, Callable[[], Starter]] = {
    "python": _python,
    "rust": lambda: _compiled("rust", "main.rs", _STARTERS / "rust", ".rs"),
    "go": lambda: _compiled("go", "adapter.go", SOURCES / "go", ".go", ".mod"),
    "c": lambda: _compiled("c", "adapter.c", SOURCES / "c", ".c", ".h"),
    "node": lambda: _interpreted("node", SOURCES / "node" / "adapter.mjs"),
    "java": _java,
    "cargo": _cargo,
}
