"""Fetches the original's crate with cargo, from crates.io or a mirror or vendor folder."""

import json
import os
import tempfile
from pathlib import Path

from conformance.implementations.cache import run_tool
from conformance.model.errors import NoVerdictError

CRATE = "yscv-model"
OFFLINE_HINT = (
    "or give a yscv checkout or its tcp_transport.rs, with `rust --rust-source PATH`"
    " or the rust-source key"
)

_MANIFEST = """\
[package]
name = "finder"
version = "0.0.0"
edition = "2021"

[lib]
path = "lib.rs"

[dependencies]
{crate} = {{ version = "={version}", default-features = false }}

[workspace]
"""


def crate_folder(cargo: str, version: str) -> Path:
    """Fetch this version of the crate, and return the folder that holds its files."""
    project_flags = [f"--config={path}" for path in _project_settings()]
    try:
        return _fetch([cargo, *project_flags], version)
    except NoVerdictError as error:
        if not project_flags:
            raise
        # The project's vendor folder may lack this crate, so retry without the project's settings.
        try:
            return _fetch([cargo], version)
        except NoVerdictError:
            raise error from None


def _home() -> Path:
    return Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo").absolute()


def _project_settings() -> list[Path]:
    """Return cargo's config files in and above the working folder, in rising priority."""
    places = [folder / ".cargo" for folder in (*reversed(Path.cwd().parents), Path.cwd())]
    files = [
        place / name for place in places if place != _home() for name in ("config.toml", "config")
    ]
    return [path for path in files if os.access(path, os.R_OK)]


def _fetch(cargo: list[str], version: str) -> Path:
    """Fetch the crate with this cargo command line, and return its folder."""
    # `cargo info` unpacks only this crate, whereas `cargo fetch` gets all its dependencies too.
    # Without --registry, it does not use a mirror or vendor folder that replaces crates.io.
    command = [*cargo, "info", f"{CRATE}@{version}", "--registry=crates-io"]
    try:
        _run(command, "this needs cargo 1.82 or later, and its registry")
    except NoVerdictError as error:
        if f"could not find `{CRATE}@" not in error.output:
            raise
        raise NoVerdictError(
            f"cargo's registry has no {CRATE} {version}",
            "check that this version is published and not yanked; if cargo's configuration"
            f" names a mirror or a vendored folder, add the version there; {OFFLINE_HINT}",
        ) from None
    unpacked = sorted(_home().glob(f"registry/src/*/{CRATE}-{version}"))
    return unpacked[0] if unpacked else _vendored(cargo, version)


def _vendored(cargo: list[str], version: str) -> Path:
    """Return the crate's folder inside a vendor folder.

    cargo does not unpack a vendored crate, and shows its path only in the metadata of a package
    that depends on it. So this makes a throwaway package that does.
    """
    hint = f"a vendored folder must also hold the dependencies of {CRATE}"
    manifest = _MANIFEST.format(crate=CRATE, version=version)
    output = _run([*cargo, "metadata", "--quiet", "--format-version=1"], hint, manifest)
    documents = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    for metadata in documents:
        for package in metadata["packages"]:
            # A package with no source is a local patch, and not what was published.
            if package["name"] == CRATE and package["source"]:
                return Path(package["manifest_path"]).parent
    raise NoVerdictError(f"cargo did not unpack {CRATE} {version} under {_home()}", OFFLINE_HINT)


def _run(command: list[str], hint: str, manifest: str = "") -> str:
    # In the user's project, cargo would write a Cargo.lock.
    with tempfile.TemporaryDirectory() as folder:
        if manifest:
            Path(folder, "Cargo.toml").write_text(manifest, encoding="utf-8")
        environment = {"CARGO_HOME": str(_home()), "CARGO_TERM_COLOR": "never"}
        return run_tool(command, folder, f"{hint}; {OFFLINE_HINT}", environment)
