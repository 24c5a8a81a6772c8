"""Reads the user's text files, in the encodings and with the line ends that editors write."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from conformance.model.errors import NoVerdictError

MOST_BYTES = 2**20
# tomllib's memory grows with the square of a dotted key's parts: 10,000 parts take 400 MB.
_MOST_KEY_PARTS = 200
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_OVERLONG_KEY = re.compile(rf"(?:\.[ \t]*{_KEY_PART}[ \t]*){{{_MOST_KEY_PARTS}}}")


def _read_start(path: Path, size: int = MOST_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise NoVerdictError(f"cannot read {path}: {error.strerror}") from None


def _encoding_of(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_utf16 else "utf-8-sig"


def mentions(path: Path, word: str) -> bool:
    """True if the start of the file has this word, even if the rest is not valid text."""
    data = _read_start(path)
    return word in data.decode(_encoding_of(data), errors="replace")


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """Return the file's text, with every line end as a line feed.

    The file must be UTF-8, or UTF-16 with a byte-order mark, which PowerShell writes.
    """
    data = _read_start(path, most_bytes + 1)
    if len(data) > most_bytes:
        limit = f"{most_bytes // 2**20} MiB"
        raise NoVerdictError(f"cannot read {path}: it is larger than the limit of {limit}")
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NoVerdictError(
            f"{path}:{line}: this is not UTF-8", "save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    if _OVERLONG_KEY.search(text):
        raise NoVerdictError(f"{path}: a dotted name has more than {_MOST_KEY_PARTS} parts")
    try:
        document = tomllib.loads(text)
        # tomllib accepts values that Python cannot print, such as a huge hexadecimal integer.
        # Printing the document here refuses them before an error message tries to quote one.
        repr(document)
    except tomllib.TOMLDecodeError as error:
        raise NoVerdictError(f"{path}: {error}", "the file must be valid TOML") from None
    except RecursionError:
        raise NoVerdictError(f"{path}: arrays or tables are nested too deeply") from None
    except ValueError:
        raise NoVerdictError(f"{path}: an integer has too many digits") from None
    return document
