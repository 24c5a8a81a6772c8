"""A published crate's files, through cargo and whatever stands in for its default registry."""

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


def crate_folder(cargo: str, crate: str, version: str, otherwise: str) -> Path:
    """Where cargo has this version's files. `otherwise` ends the hint of any error."""
    project_flags = [f"--config={path}" for path in _project_settings()]
    try:
        return _Cargo([cargo, *project_flags], crate, version, otherwise).find()
    except NoVerdictError as error:
        if not project_flags:
            raise
        # A project vendors its own dependencies, and this crate need not be one of them.
        try:
            return _Cargo([cargo], crate, version, otherwise).find()
        except NoVerdictError:
            raise error from None


def _home() -> Path:
    return Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo").absolute()


def _project_settings() -> list[Path]:
    """The files that cargo would read in the working folder, the one that prevails last."""
    places = [folder / ".cargo" for folder in (*reversed(Path.cwd().parents), Path.cwd())]
    files = [
        place / name for place in places if place != _home() for name in ("config.toml", "config")
    ]
    return [path for path in files if os.access(path, os.R_OK)]


class _Cargo:
    def __init__(self, command: list[str], crate: str, version: str, otherwise: str) -> None:
        self._command = command
        self._crate = crate
        self._version = version
        self._otherwise = otherwise

    def find(self) -> Path:
        self._download()
        unpacked = sorted(_home().glob(f"registry/src/*/{self._crate}-{self._version}"))
        return unpacked[0] if unpacked else self._vendored()

    def _download(self) -> None:
        # `info` unpacks this one crate, where `fetch` would take its whole dependency tree.
        # It uses a mirror or a vendored folder only if it is told the registry that they replace.
        arguments = ["info", f"{self._crate}@{self._version}", "--registry=crates-io"]
        try:
            self._run(arguments, "this needs cargo 1.82 or later, and its registry")
        except NoVerdictError as error:
            if f"could not find `{self._crate}@" not in error.output:
                raise
            raise NoVerdictError(
                f"cargo's registry has no {self._crate} {self._version}",
                "check that this version is published and not yanked; if cargo's configuration"
                f" names a mirror or a vendored folder, add the version there; {self._otherwise}",
            ) from None

    def _vendored(self) -> Path:
        """cargo reads a vendored crate where it is, and tells the place only to a dependent."""
        hint = f"a vendored folder must also hold the dependencies of {self._crate}"
        manifest = _MANIFEST.format(crate=self._crate, version=self._version)
        output = self._run(["metadata", "--quiet", "--format-version=1"], hint, manifest)
        for line in output.splitlines():
            for package in json.loads(line)["packages"] if line.startswith("{") else []:
                # A package with no source is a local patch, and not what was published.
                if package["name"] == self._crate and package["source"]:
                    return Path(package["manifest_path"]).parent
        cause = f"cargo did not unpack {self._crate} {self._version} under {_home()}"
        raise NoVerdictError(cause, self._otherwise)

    def _run(self, arguments: list[str], hint: str, manifest: str = "") -> str:
        # Not in the user's project, where cargo would write a Cargo.lock.
        with tempfile.TemporaryDirectory() as folder:
            if manifest:
                Path(folder, "Cargo.toml").write_text(manifest, encoding="utf-8")
            environment = {"CARGO_HOME": str(_home()), "CARGO_TERM_COLOR": "never"}
            command = [*self._command, *arguments]
            return run_tool(command, folder, f"{hint}; {self._otherwise}", environment)
