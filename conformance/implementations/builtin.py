"""The implementations that come with the suite, and making any implementation ready to run."""

import os
import platform
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from conformance.implementations import rust_source
from conformance.implementations.cache import Announce, cached, require_tool, run_tool
from conformance.model.implementation import Implementation

SOURCES = Path(__file__).parent
REFERENCE = Implementation("reference", module="conformance.implementations.reference")


@dataclass(frozen=True)
class Recipe:
    """`build` are the tool's arguments, and make `adapter`. Without them, it runs `script`."""

    tool: str
    hint: str
    build: list[str] = field(default_factory=list)
    script: str = ""
    version_argument: str = "--version"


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
        run_tool([tool, *recipe.build], folder, environment={"GOWORK": "off"})

    setting = [version, platform.system(), platform.machine(), *recipe.build, *files]
    folder = cached(name, [*map(os.fsencode, setting), *files.values()], build)
    return [str(folder / "adapter")]
