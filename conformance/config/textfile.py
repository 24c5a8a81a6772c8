"""Reading a text file as people and their editors save it."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from conformance.model.errors import NoVerdictError

MOST_BYTES = 2**20
# tomllib recurses into brackets, and needs memory by the square of a dotted key's parts.
_DEEPEST = 32
_LONGEST_WORD = 200
# Strings and comments come first, since anything goes within them. An unclosed one matches too.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?'''
    r"""|'''(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*"""
    r"|(?P<word>[\w-]+)|(?P<dot>\.)|(?P<open>[\[{])|(?P<close>[\]}])|(?P<end>[\n,=])",
    re.DOTALL,
)


def read_start(path: Path, size: int = MOST_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise NoVerdictError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """UTF-8, or UTF-16 with its byte-order mark as PowerShell writes it; any line ends."""
    data = read_start(path, most_bytes + 1)
    if len(data) > most_bytes:
        limit = f"{most_bytes // 2**20} MiB"
        raise NoVerdictError(f"cannot read {path}: it is larger than the limit of {limit}")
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
    _require_within_limits(text, path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise NoVerdictError(f"{path}: {error}", "the file must be valid TOML") from None


def _require_within_limits(text: str, path: Path) -> None:
    depth = dots = 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        depth += (kind == "open") - (kind == "close")
        dots = 0 if kind == "end" else dots + (kind == "dot")
        if depth > _DEEPEST:
            excess = f"arrays and tables are nested deeper than the limit of {_DEEPEST}"
        elif dots >= _DEEPEST:
            excess = f"a dotted key has more parts than the limit of {_DEEPEST}"
        elif kind == "word" and len(token[0]) > _LONGEST_WORD:
            excess = f"a key or number is longer than the limit of {_LONGEST_WORD} characters"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise NoVerdictError(f"{path}:{line}: {excess}")
