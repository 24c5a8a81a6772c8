"""Who said what to whom, kept short for a failure's report."""

from collections import deque

_KEPT_ENTRIES = 14
_SHOWN_WORDS = 5


class Transcript:
    def __init__(self) -> None:
        self._entries: deque[tuple[str, str]] = deque(maxlen=_KEPT_ENTRIES)
        self._count = 0
        # Which of "rank" and "frame" the scripted side has written.
        self.scripted: set[str] = set()

    def add(self, who: str, text: str) -> None:
        self._entries.append((who, text))
        self._count += 1

    def add_bytes(self, who: str, data: bytes, meaning: str) -> None:
        self.add(who, f"{_words(data, 0)}  {meaning}")

    def add_wrong_bytes(self, who: str, data: bytes, offset: int, remark: str) -> None:
        """Show the bytes around `offset`, with a mark under that one."""
        start = max(0, offset // 4 - 2) * 4
        lead = "... " if start else ""
        within = offset - start
        self.add(who, lead + _words(data, start))
        self.add("", " " * (len(lead) + within * 2 + within // 4) + f"^^ {remark}")

    def lines(self) -> list[str]:
        width = max((len(who) for who, _ in self._entries), default=0)
        lines = [f"{who:<{width}}  {text}" for who, text in self._entries]
        dropped = self._count - len(lines)
        return [f"(earlier steps left out: {dropped})", *lines] if dropped else lines


def _words(data: bytes, start: int) -> str:
    end = start + 4 * _SHOWN_WORDS
    return data[start:end].hex(" ", -4) + (" ..." if len(data) > end else "")
