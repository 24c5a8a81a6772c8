"""The implementations that come with the suite, and making any implementation ready to run."""

import hashlib
import os
import platform
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.implementations import rust_source
from conformance.implementations.cache import Announce, cached, require_tool, run_tool
from conformance.implementations.cargo_build import with_built_program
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
# A go.work in a folder above must not adopt the Go port's module.
_OWN_MODULE = {"GOWORK": "off"}


@dataclass(frozen=True)
class Recipe:
    """`build` are the tool's arguments, and make `adapter`. Without them, it runs `script`."""

    tool: str
    hint: str
    build: list[str] = field(default_factory=list)
    script: str = ""
    version_argument: str = "--version"
    build_hint: str = ""
    # The environment variables that change what the tool builds.
    variables: tuple[str, ...] = ()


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
        variables=("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "SDKROOT"),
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

_RUST_VERSION_PREFIX = "rust@"

BUILT_IN = {"reference": REFERENCE, **{name: Implementation(name) for name in RECIPES}}


def built_in(name: str) -> Implementation | None:
    """Whether the version of a `rust@VERSION` is published shows only when it is prepared."""
    if name.startswith(_RUST_VERSION_PREFIX):
        rust_source.check_version(name.removeprefix(_RUST_VERSION_PREFIX))
        return Implementation(name)
    return BUILT_IN.get(name)


def prepare(
    implementation: Implementation, rust_path: str | None, announce: Announce
) -> Implementation:
    """Build what needs building. The result needs no more preparing."""
    name = implementation.name
    if implementation.build:
        announce(f"building {name}")
        hint = "this is the `build` command of the configuration"
        run_tool(implementation.build, implementation.folder, hint, implementation.environment)
        implementation = replace(with_built_program(implementation), build=[])
    if implementation.command or implementation.module:
        return implementation
    if implementation.rust_source:
        return _original(implementation, implementation.rust_source, announce)
    if name == "rust":
        return _original(implementation, rust_path, announce)
    if name.startswith(_RUST_VERSION_PREFIX):
        return _original(implementation, None, announce, name.removeprefix(_RUST_VERSION_PREFIX))
    return replace(implementation, command=_built(name, name, {}, announce))


def _original(
    implementation: Implementation,
    path: str | None,
    announce: Announce,
    version: str = rust_source.VERSION,
) -> Implementation:
    if path:
        file = rust_source.find_source(path).absolute()
        origin, content = str(file), rust_source.read_source(file)
    else:
        origin = f"{rust_source.CRATE} {version}"
        content = rust_source.published_source(announce, version)
    command = _built(implementation.name, "rust", {rust_source.FILE_NAME: content}, announce)
    source = {"origin": origin, "sha256": hashlib.sha256(content).hexdigest()}
    return replace(implementation, command=command, source=source)


def _built(name: str, language: str, more_files: dict[str, bytes], announce: Announce) -> list[str]:
    recipe = RECIPES[language]
    tool = require_tool(recipe.tool, f"the {name} adapter", recipe.hint)
    version = run_tool([tool, recipe.version_argument], None, recipe.hint)
    if not recipe.build:
        return [tool, str(SOURCES / language / recipe.script)]
    files = {path.name: path.read_bytes() for path in sorted((SOURCES / language).iterdir())}
    files |= more_files

    def build(folder: Path) -> None:
        announce(f"building the {name} adapter with {_first_line(version)}")
        for file_name, content in files.items():
            (folder / file_name).write_bytes(content)
        run_tool([tool, *recipe.build], folder, recipe.build_hint, _OWN_MODULE)

    setting = [tool, version, platform.system(), platform.machine(), *recipe.build, *files]
    setting += _go_settings(tool) if language == "go" else []
    setting += [os.environ.get(variable, "") for variable in recipe.variables]
    folder = cached(language, [*map(os.fsencode, setting), *files.values()], build)
    if language == "java":
        return [_java_beside(tool), *JVM_FLAGS, "-cp", str(folder), "Adapter"]
    return [str(folder / "adapter")]


def _go_settings(go: str) -> list[str]:
    """Such as GOARCH and GOFLAGS, whether from the environment or from `go env -w`."""
    lines = run_tool([go, "env"], SOURCES / "go", "", _OWN_MODULE).splitlines()
    # One names a temporary folder, and the other the place where the suite is installed.
    return [line for line in lines if not line.startswith(("GOGCCFLAGS=", "GOMOD="))]


def _first_line(version: str) -> str:
    # A JVM first repeats any options that it has found in the environment.
    return next((line for line in version.splitlines() if "Picked up " not in line), "its compiler")


def _java_beside(javac: str) -> str:
    """The first `java` on the PATH may be an older one, from another installation."""
    beside = shutil.which("java", path=Path(javac).resolve().parent)
    return beside or require_tool("java", "the java adapter", _JDK_HINT)
