"""What `init` writes for each language."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.implementations.builtin import JAVAC_FLAGS, JVM_FLAGS, RECIPES, SOURCES

_STARTERS = SOURCES / "starters"
# Here the Python adapter imports its transport from this package; there, from beside it.
_PYTHON_PACKAGE = b"conformance.implementations.starters.python."
# Above this line, the Rust adapter names its transport.
_RUST_BODY = b"\n// The rest is the same wherever the transport comes from.\n"
_CLASSES = "adapter-classes"


@dataclass(frozen=True)
class Starter:
    # By relative path, the adapter's first.
    files: dict[str, bytes]
    command: list[str]
    # A list of words, or one string for the shell.
    build: list[str] | str = ""
    # The files and folders that the build writes.
    products: tuple[str, ...] = ()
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
    # Python's own check of a .pyc file misses an edit that keeps the size and the second.
    return replace(starter, build=shlex.split("python3 -m compileall -q -f -l ."))


def _java() -> Starter:
    # The class of a source that has gone must neither satisfy the compiler nor run.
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
        # The user's settings may name a folder that other projects' adapters share.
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
