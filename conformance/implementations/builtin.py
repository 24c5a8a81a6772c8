"""The implementations that come with the suite, and making any implementation ready to run."""

import os
import platform
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.implementations import rust_source
from conformance.implementations.cache import Announce, cached, require_tool, run_tool
from conformance.model.implementation import Implementation

SOURCES = Path(__file__).parent
REFERENCE = Implementation("reference", module="conformance.implementations.reference")

# Joining strings the usual way, at run time, adds a third to an adapter's start-up time.
JAVAC_FLAGS = ["--release", "17", "-XDstringConcat=inline"]
JVM_FLAGS = [
    # A run starts over a thousand processes: no optimising compiler, and no collector threads.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    # A killed JVM would leave its file of statistics in the temporary folder.
    "-XX:-UsePerfData",
    # A heap that starts small levels off soon, and so is not taken for a leak.
    *("-Xmn16m", "-Xms64m", "-Xmx1g"),
]
_JDK_HINT = "install a JDK, version 17 or later (https://adoptium.net); a JRE has no compiler"


@dataclass(frozen=True)
class Recipe:
    """`build` are the tool's arguments, and make `adapter`. Without them, it runs `script`."""

    tool: str
    hint: str
    build: list[str] = field(default_factory=list)
    script: str = ""
    version_argument: str = "--version"
    build_hint: str = ""


RECIPES = {
    "rust": Recipe(
        "rustc", rust_source.INSTALL_HINT, shlex.split("--edition 2021 -O -o adapter main.rs")
    ),
    "go": Recipe(
        "go",
        "install Go (https://go.dev/dl)",
        shlex.split("build -buildvcs=false -o adapter ."),
        version_argument="version",
    ),
    "c": Recipe(
        "cc",
        "install a C compiler: gcc or clang",
        shlex.split("-std=c11 -O2 -pthread -o adapter adapter.c join.c sockets.c transport.c"),
    ),
    "node": Recipe(
        "node", "install Node.js 20 or later (https://nodejs.org)", script="adapter.mjs"
    ),
    "java": Recipe(
        "javac",
        _JDK_HINT,
        [*JAVAC_FLAGS, "-classpath", ".", "Adapter.java"],
        # Java 8 knows only this spelling.
        version_argument="-version",
        build_hint="this port needs JDK 17 or later",
    ),
}

BUILT_IN = {"reference": REFERENCE, **{name: Implementation(name) for name in RECIPES}}


def built_in(name: str) -> Implementation | None:
    return BUILT_IN.get(name)


def prepare(
    implementation: Implementation, rust_path: str | None, announce: Announce
) -> Implementation:
    """Build what needs building. The result needs no more preparing."""
    if implementation.build:
        announce(f"building {implementation.name}")
        hint = "this is the `build` command of the configuration"
        run_tool(implementation.build, implementation.folder, hint, implementation.environment)
        return replace(implementation, build=[])
    if implementation.command or implementation.module:
        return implementation
    return replace(implementation, command=_built(implementation.name, rust_path, announce))


def _built(name: str, rust_path: str | None, announce: Announce) -> list[str]:
    recipe = RECIPES[name]
    tool = require_tool(recipe.tool, f"the {name} adapter", recipe.hint)
    version = run_tool([tool, recipe.version_argument], None, recipe.hint)
    if not recipe.build:
        return [tool, str(SOURCES / name / recipe.script)]
    files = {path.name: path.read_bytes() for path in sorted((SOURCES / name).iterdir())}
    if name == "rust":
        files[rust_source.FILE_NAME] = (
            rust_source.read_source(rust_path)
            if rust_path
            else rust_source.published_source(announce)
        )

    def build(folder: Path) -> None:
        announce(f"building the {name} adapter with {version.splitlines()[0]}")
        for file_name, content in files.items():
            (folder / file_name).write_bytes(content)
        # A go.work above the cache folder must not adopt this module.
        run_tool([tool, *recipe.build], folder, recipe.build_hint, {"GOWORK": "off"})

    setting = [version, platform.system(), platform.machine(), *recipe.build, *files]
    folder = cached(name, [*map(os.fsencode, setting), *files.values()], build)
    if name == "java":
        return [_java_beside(tool), *JVM_FLAGS, "-cp", str(folder), "Adapter"]
    return [str(folder / "adapter")]


def _java_beside(javac: str) -> str:
    """The first `java` on the PATH may be an older one, from another installation."""
    beside = shutil.which("java", path=Path(javac).resolve().parent)
    return beside or require_tool("java", "the java adapter", _JDK_HINT)
