"""Finding the original's `tcp_transport.rs`, which is never part of this package."""

import hashlib
import os
import tempfile
from pathlib import Path

from conformance.implementations.cache import Announce, cached, require_tool, run_tool
from conformance.model.errors import NoVerdictError

CRATE = "yscv-model"
VERSION = "0.1.11"
SHA256 = "a08fca440ea84aba8c5c020dff9cafca303e176501c0080d8ffa8ba089eed329"
FILE_NAME = "tcp_transport.rs"
INSTALL_HINT = "install Rust with rustup (https://rustup.rs)"

_OFFLINE_HINT = f"--rust-source PATH takes a yscv checkout or its {FILE_NAME} instead"
_PLACES_IN_A_CHECKOUT = (f"crates/{CRATE}/src", f"{CRATE}/src", "src", ".")


def read_source(path: str) -> bytes:
    """The file itself, or the one in a checkout. It may differ from the pinned one."""
    given = Path(path)
    candidates = [given, *(given / place / FILE_NAME for place in _PLACES_IN_A_CHECKOUT)]
    for candidate in candidates:
        if candidate.is_file():
            try:
                return candidate.read_bytes()
            except OSError as error:
                raise NoVerdictError(f"cannot read {candidate}: {error.strerror}") from None
    hint = f"give the file, or a checkout that has {_PLACES_IN_A_CHECKOUT[0]}/{FILE_NAME}"
    raise NoVerdictError(f"--rust-source: there is no {FILE_NAME} at {path}", hint)


def published_source(announce: Announce) -> bytes:
    def fetch(folder: Path) -> None:
        cargo = require_tool("cargo", f"fetching {CRATE}", f"{INSTALL_HINT}; {_OFFLINE_HINT}")
        announce(f"fetching {CRATE} {VERSION} with cargo")
        # `info` unpacks this one crate, where `fetch` would take its whole dependency tree.
        with tempfile.TemporaryDirectory() as no_workspace:
            hint = f"this needs cargo 1.82 or later, and its registry; {_OFFLINE_HINT}"
            run_tool([cargo, "info", f"{CRATE}@{VERSION}"], no_workspace, hint)
        (folder / FILE_NAME).write_bytes(_unpacked_by_cargo())

    return _verified(cached(CRATE, [SHA256.encode()], fetch) / FILE_NAME)


def _unpacked_by_cargo() -> bytes:
    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    for path in sorted(home.glob(f"registry/src/*/{CRATE}-{VERSION}/src/{FILE_NAME}")):
        return _verified(path)
    raise NoVerdictError(f"cargo did not unpack {CRATE} {VERSION} under {home}", _OFFLINE_HINT)


def _verified(path: Path) -> bytes:
    source = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(source).hexdigest() != SHA256:
        cause = f"{path} is not the published file: its SHA-256 should be {SHA256}"
        raise NoVerdictError(cause, f"delete its folder to fetch it again; {_OFFLINE_HINT}")
    return source
