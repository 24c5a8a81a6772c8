"""Fetches a published crate with cargo, from crates.io or a configured mirror or vendor folder."""

import json
import os
import tempfile
from pathlib import Path

from conformance.implementations.cache import run_tool
from conformance.model.errors import NoVerdictError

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


def crate_folder(cargo: str, crate: str, version: str, fallback_hint: str) -> Path:
    """Fetch this version of the crate, and return the folder that holds its files.

    `fallback_hint` offers the user an alternative to fetching. It ends the hint of every error.
    """
    project_flags = [f"--config={path}" for path in _project_settings()]
    try:
        return _Cargo([cargo, *project_flags], crate, version, fallback_hint).find()
    except NoVerdictError as error:
        if not project_flags:
            raise
        # The project's vendor folder may lack this crate, so retry without the project's settings.
        try:
            return _Cargo([cargo], crate, version, fallback_hint).find()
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


class _Cargo:
    """Looks for one version of a crate, with one cargo command line."""

    def __init__(self, command: list[str], crate: str, version: str, fallback_hint: str) -> None:
        self._command = command
        self._crate = crate
        self._version = version
        self._fallback_hint = fallback_hint

    def find(self) -> Path:
        self._download()
        unpacked = sorted(_home().glob(f"registry/src/*/{self._crate}-{self._version}"))
        return unpacked[0] if unpacked else self._vendored()

    def _download(self) -> None:
        # `cargo info` unpacks only this crate, whereas `cargo fetch` gets all its dependencies too.
        # Without --registry, it does not use a mirror or vendor folder that replaces crates.io.
        arguments = ["info", f"{self._crate}@{self._version}", "--registry=crates-io"]
        try:
            self._run(arguments, "this needs cargo 1.82 or later, and its registry")
        except NoVerdictError as error:
            if f"could not find `{self._crate}@" not in error.output:
                raise
            raise NoVerdictError(
                f"cargo's registry has no {self._crate} {self._version}",
                "check that this version is published and not yanked; if cargo's configuration"
                " names a mirror or a vendored folder, add the version there;"
                f" {self._fallback_hint}",
            ) from None

    def _vendored(self) -> Path:
        """Return the crate's folder inside a vendor folder.

        cargo does not unpack a vendored crate, and shows its path only in the metadata of a
        package that depends on it. So this makes a throwaway package that does.
        """
        hint = f"a vendored folder must also hold the dependencies of {self._crate}"
        manifest = _MANIFEST.format(crate=self._crate, version=self._version)
        output = self._run(["metadata", "--quiet", "--format-version=1"], hint, manifest)
        documents = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
        for metadata in documents:
            for package in metadata["packages"]:
                # A package with no source is a local patch, and not what was published.
                if package["name"] == self._crate and package["source"]:
                    return Path(package["manifest_path"]).parent
        cause = f"cargo did not unpack {self._crate} {self._version} under {_home()}"
        raise NoVerdictError(cause, self._fallback_hint)

    def _run(self, arguments: list[str], hint: str, manifest: str = "") -> str:
        # In the user's project, cargo would write a Cargo.lock.
        with tempfile.TemporaryDirectory() as folder:
            if manifest:
                Path(folder, "Cargo.toml").write_text(manifest, encoding="utf-8")
            environment = {"CARGO_HOME": str(_home()), "CARGO_TERM_COLOR": "never"}
            command = [*self._command, *arguments]
            return run_tool(command, folder, f"{hint}; {self._fallback_hint}", environment)
