"""Unpacks a capture file that is compressed with gzip, and refuses other compressions."""

import gzip
import io
import zlib
from typing import Any, BinaryIO

from conformance.model.errors import NoVerdictError

_GZIP = b"\x1f\x8b"
# Maps a file's magic bytes to the program that unpacks it with -dc.
_UNPACKERS = {
    b"\x04\x22\x4d\x18": "lz4",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
}
_BUFFER_BYTES = 2**16


class _Gunzipped(io.RawIOBase):
    """Reads gzip data, and treats a truncated file as one that ends early.

    The packets before the cut can then be read, as in a plain file whose writer was killed.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto1(buffer)
        except EOFError:
            return 0
        except (gzip.BadGzipFile, zlib.error) as error:
            cause = f"its compression is damaged: {error}"
            raise NoVerdictError(cause, "copy it again, as a binary file") from None


def unpacked(file: io.BufferedReader) -> BinaryIO:
    start = file.peek()
    for magic, program in _UNPACKERS.items():
        if start.startswith(magic):
            hint = f"unpack it: {program} -dc CAPTURE | tcpreduce-conformance decode -"
            raise NoVerdictError(f"it is compressed with {program}", hint)
    return io.BufferedReader(_Gunzipped(file), _BUFFER_BYTES) if start.startswith(_GZIP) else file
