"""Lists the built-in implementations, and builds any implementation so that it can be started."""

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
from conformance.implementations.crates import CRATE
from conformance.model.implementation import Implementation

SOURCES = Path(__file__).parent
REFERENCE = Implementation("reference", module="conformance.implementations.reference")

# Java's default string concatenation is linked at run time, and makes start-up a third slower.
JAVAC_FLAGS = ["--release", "17", "-XDstringConcat=inline"]
JVM_FLAGS = [
    # These two flags speed up the start, which matters since a run needs more than 1,000 JVMs.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    # A killed JVM would leave its hsperfdata file in the temporary folder.
    "-XX:-UsePerfData",
    # A small heap stops growing early, so the suite does not mistake its growth for a leak.
    *("-Xmn16m", "-Xms64m", "-Xmx1g"),
]
_JDK_HINT = "install a JDK, version 17 or later (https://adoptium.net); a JRE has no compiler"
# A go.work file in a parent folder would make Go treat the port as part of that workspace.
_NO_GO_WORKSPACE = {"GOWORK": "off"}


@dataclass(frozen=True)
class Recipe:
    """How to build and start the built-in port of one language.

    A compiler gets `build` as its arguments. If `build` is empty, `tool` is an interpreter and
    runs `script`. The user sees `hint` if the tool is unusable, and `build_hint` if a build fails.
    """

    tool: str
    hint: str
    build: list[str] = field(default_factory=list)
    script: str = ""
    version_argument: str = "--version"
    build_hint: str = ""
    # These environment variables affect the build, so they are part of the cache key.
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
        # Java 8 does not accept --version.
        version_argument="-version",
        build_hint="this port needs JDK 17 or later",
    ),
}

_RUST_VERSION_PREFIX = "rust@"

BUILT_IN = {"reference": REFERENCE, **{name: Implementation(name) for name in RECIPES}}


def built_in(name: str) -> Implementation | None:
    """Return the built-in implementation with this name, or None.

    For `rust@VERSION`, only the version's format is checked. `prepare` finds out if it exists.
    """
    if name.startswith(_RUST_VERSION_PREFIX):
        rust_source.check_version(name.removeprefix(_RUST_VERSION_PREFIX))
        return Implementation(name)
    return BUILT_IN.get(name)


def prepare(
    implementation: Implementation, rust_path: str | None, announce: Announce
) -> Implementation:
    """Build the implementation if necessary, and return it ready to start.

    `rust_path` is the value of --rust-source. Preparing the result again changes nothing.
    """
    name = implementation.name
    if implementation.build:
        announce(f"building {name}")
        hint = "this is the `build` command of the configuration"
        run_tool(implementation.build, implementation.folder, hint, implementation.environment)
        implementation = replace(with_built_program(implementation), build=[])
    if implementation.command or implementation.module:
        return implementation
    if implementation.rust_source or name == "rust":
        return _prepare_original(implementation, implementation.rust_source or rust_path, announce)
    if name.startswith(_RUST_VERSION_PREFIX):
        return _prepare_original(
            implementation, None, announce, name.removeprefix(_RUST_VERSION_PREFIX)
        )
    return replace(implementation, command=_build_adapter(name, name, {}, announce))


def _prepare_original(
    implementation: Implementation,
    path: str | None,
    announce: Announce,
    version: str = rust_source.VERSION,
) -> Implementation:
    """Build the Rust adapter with the transport at `path`, or else with the published `version`."""
    if path:
        file = rust_source.find_source(path).absolute()
        origin, content = str(file), rust_source.read_file(file)
    else:
        origin = f"{CRATE} {version}"
        content = rust_source.published_source(announce, version)
    command = _build_adapter(
        implementation.name, "rust", {rust_source.FILE_NAME: content}, announce
    )
    source = {"origin": origin, "sha256": hashlib.sha256(content).hexdigest()}
    return replace(implementation, command=command, source=source)


def _build_adapter(
    name: str, language: str, more_files: dict[str, bytes], announce: Announce
) -> list[str]:
    """Build a language's adapter, unless it is cached, and return the command that starts it."""
    recipe = RECIPES[language]
    tool = require_tool(recipe.tool, f"the {name} adapter", recipe.hint)
    version = run_tool([tool, recipe.version_argument], None, recipe.hint)
    if not recipe.build:
        return [tool, str(SOURCES / language / recipe.script)]
    files = {path.name: path.read_bytes() for path in sorted((SOURCES / language).iterdir())}
    files |= more_files

    def build(folder: Path) -> None:
        announce(f"building the {name} adapter with {_version_line(version)}")
        for file_name, content in files.items():
            (folder / file_name).write_bytes(content)
        run_tool([tool, *recipe.build], folder, recipe.build_hint, _NO_GO_WORKSPACE)

    key = [tool, version, platform.system(), platform.machine(), *recipe.build, *files]
    if language == "go":
        key += _go_settings(tool)
    key += [os.environ.get(variable, "") for variable in recipe.variables]
    folder = cached(language, [*map(os.fsencode, key), *files.values()], build)
    if language == "java":
        return [_java_beside(tool), *JVM_FLAGS, "-cp", str(folder), "Adapter"]
    return [str(folder / "adapter")]


def _go_settings(go: str) -> list[str]:
    """Return Go's settings, such as GOARCH and GOFLAGS, including those set by `go env -w`."""
    lines = run_tool([go, "env"], SOURCES / "go", "", _NO_GO_WORKSPACE).splitlines()
    # GOGCCFLAGS names a temporary folder and GOMOD the suite's folder. Neither affects the build.
    return [line for line in lines if not line.startswith(("GOGCCFLAGS=", "GOMOD="))]


def _version_line(version: str) -> str:
    # A JVM first prints "Picked up ..." for any options that it found in the environment.
    return next((line for line in version.splitlines() if "Picked up " not in line), "its compiler")


def _java_beside(javac: str) -> str:
    """Return the `java` of the same JDK as `javac`. The first `java` on the PATH may be older."""
    beside = shutil.which("java", path=Path(javac).resolve().parent)
    return beside or require_tool("java", "the java adapter", _JDK_HINT)
