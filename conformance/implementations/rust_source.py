"""Finds or fetches the original's `tcp_transport.rs`, which this package does not include."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from conformance.implementations.cache import Announce, cached, require_tool
from conformance.implementations.crates import CRATE, OFFLINE_HINT, crate_folder
from conformance.model.errors import NoVerdictError

VERSION = "0.1.11"
SHA256 = "a08fca440ea84aba8c5c020dff9cafca303e176501c0080d8ffa8ba089eed329"
FILE_NAME = "tcp_transport.rs"
INSTALL_HINT = "install Rust with rustup (https://rustup.rs)"

_PLACES_IN_A_CHECKOUT = (f"crates/{CRATE}/src", f"{CRATE}/src", "src", ".")
# cargo reads 0.1 as the newest 0.1.x, but `rust@VERSION` must mean the same code in every run.
_EXACT_VERSION = re.compile(r"((0|[1-9]\d*)\.){2}(0|[1-9]\d*)(-[\w-]+(\.[\w-]+)*)?", re.ASCII)


def check_version(version: str) -> None:
    if not _EXACT_VERSION.fullmatch(version):
        cause = f"{version!r} is not an exact version of {CRATE}"
        raise NoVerdictError(cause, f"give all three numbers, as in rust@{VERSION}")


def find_source(path: str | Path) -> Path:
    """Return `path` if it is a file, or else the `tcp_transport.rs` in the checkout at `path`."""
    given = Path(path)
    for candidate in (given, *(given / place / FILE_NAME for place in _PLACES_IN_A_CHECKOUT)):
        with suppress(OSError):
            if candidate.is_file():
                return candidate
    hint = (
        "rust-source takes the file itself,"
        f" or a checkout that has {_PLACES_IN_A_CHECKOUT[0]}/{FILE_NAME}"
    )
    raise NoVerdictError(f"there is no {FILE_NAME} at {path}", hint)


def read_file(file: Path, hint: str = "") -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise NoVerdictError(f"cannot read {file}: {error.strerror}", hint) from None


def published_source(announce: Announce, version: str = VERSION) -> bytes:
    """Return the `tcp_transport.rs` of a published version, fetching it unless it is cached."""

    def fetch(folder: Path) -> None:
        cargo = require_tool("cargo", f"fetching {CRATE}", f"{INSTALL_HINT}; {OFFLINE_HINT}")
        announce(f"fetching {CRATE} {version} with cargo")
        file = crate_folder(cargo, version) / "src" / FILE_NAME
        if not file.is_file():
            cause = f"{CRATE} {version} has no src/{FILE_NAME} in {file.parent.parent}"
            raise NoVerdictError(cause, f"choose another version; {OFFLINE_HINT}")
        (folder / FILE_NAME).write_bytes(_verified(file, version))

    key = SHA256 if version == VERSION else version
    return _verified(cached(CRATE, [key.encode()], fetch) / FILE_NAME, version)


def _verified(path: Path, version: str) -> bytes:
    """Read the file, and check its SHA-256 if `version` is the pinned one.

    Other versions rely on the checksum that cargo gets from its registry.
    """
    hint = f"delete the file's folder to fetch it again; {OFFLINE_HINT}"
    source = read_file(path, hint)
    if version == VERSION and hashlib.sha256(source).hexdigest() != SHA256:
        cause = f"{path} is not the published file: its SHA-256 should be {SHA256}"
        raise NoVerdictError(cause, hint)
    return source
