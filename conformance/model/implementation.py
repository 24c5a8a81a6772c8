"""The description of an implementation under test."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Implementation:
    """How to build and start a port's adapter. It is plain data, so xdist workers can receive it.

    With a `module`, ranks are `multiprocessing` children that run `module.main(command)`. A
    built-in port that has neither a module nor a command has yet to be built.
    """

    name: str
    command: list[str] = field(default_factory=list)
    module: str | None = None
    folder: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    build: list[str] = field(default_factory=list)
    known_failures: str | None = None
    # This file or folder holds the implementation's own scenarios.
    scenarios: str | None = None
    timeout: float | None = None
    # True if a process may serve one case after another.
    reuse: bool = False
    # For a port that is a Python class, this is the MODULE:CLASS that the adapter loads.
    python: str | None = None
    # The original's adapter is built from this checkout or file, which takes the place of a
    # command.
    rust_source: str | None = None
    # Once the original is built, this holds the `origin` and the `sha256` of its source file.
    source: dict[str, str] = field(default_factory=dict)
    # Each process starts with this many extra descriptors open.
    open_descriptors: int = 0
    # These map a request's verb to the adapter's own delay: the seconds that it was measured to
    # sleep, and to compute, with no peer to wait for.
    sleeps: dict[str, float] = field(default_factory=dict)
    computes: dict[str, float] = field(default_factory=dict)
    # If the adapter is known not to exit, the suite waits only this many seconds for an exit.
    exit_patience: float | None = None
