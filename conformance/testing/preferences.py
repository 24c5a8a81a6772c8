"""The options of the pytest session that affect ranks. Without the plugin, the defaults apply."""

from dataclasses import dataclass


@dataclass
class Preferences:
    traceback_style: str = "auto"
    shows_locals: bool = False
    # None if the plugin is not loaded.
    captures_output: bool | None = None
    # A `time.monotonic` just before pytest-timeout's thread method will end this process.
    last_moment: float | None = None


current = Preferences()
