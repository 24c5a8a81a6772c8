"""Reading a text file as people and their editors save it."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from conformance.model.errors import NoVerdictError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark as PowerShell writes it; any line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NoVerdictError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NoVerdictError(
            f"{path}:{line}: this is not UTF-8", "save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise NoVerdictError(f"{path}: {error}", "the file must be valid TOML") from None
