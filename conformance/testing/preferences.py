"""What the plugin tells `run_ranks` about the pytest session, where there is one."""

from dataclasses import dataclass


@dataclass
class Preferences:
    traceback_style: str = "auto"
    shows_locals: bool = False
    # None without the plugin.
    captures_output: bool | None = None
    # When pytest-timeout's thread method is about to end this process, by `time.monotonic`.
    last_moment: float | None = None


current = Preferences()
