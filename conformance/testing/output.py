"""What a rank writes to its standard output and error."""

import os
import tempfile

_MOST_BYTES_SHOWN = 2**16


class OutputFile:
    """A file, which unlike a pipe never fills up and needs no reader."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._echoed = 0

    def tail(self) -> str:
        size = self._size()
        start = max(0, size - _MOST_BYTES_SHOWN)
        text = _decode(os.pread(self.file.fileno(), size - start, start))
        return f"[{start} earlier bytes are left out]\n{text}" if start else text

    def new_lines(self, prefix: str, *, is_final: bool) -> str:
        """An unfinished line waits for its end, unless there will be none."""
        new = os.pread(self.file.fileno(), max(0, self._size() - self._echoed), self._echoed)
        if not is_final:
            new = new[: new.rfind(b"\n") + 1]
        self._echoed += len(new)
        return "".join(f"{prefix}{line}\n" for line in _decode(new).splitlines())

    def _size(self) -> int:
        return os.fstat(self.file.fileno()).st_size


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")
