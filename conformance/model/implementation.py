"""How to start an implementation's adapter."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Implementation:
    """Plain data, so that it can travel to an xdist worker.

    With a `module`, ranks are `multiprocessing` children that run `module.main(command)`.
    A built-in that has neither a module nor a command has yet to be built.
    """

    name: str
    command: list[str] = field(default_factory=list)
    module: str | None = None
    folder: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    build: list[str] = field(default_factory=list)
    known_failures: str | None = None
    # The file or folder of its own scenarios.
    scenarios: str | None = None
    timeout: float | None = None
    # Whether a process may serve one case after another.
    reuse: bool = False
    # The MODULE:CLASS that the adapter loads, if it is the one for Python classes.
    python: str | None = None
    # A checkout or a file to build the original's adapter from, in place of a command.
    rust_source: str | None = None
    # Once the original is built: the `origin` of its file, and that file's `sha256`.
    source: dict[str, str] = field(default_factory=dict)
    # How many descriptors its processes find open when they start.
    open_descriptors: int = 0
    # By request, how long it was seen to sleep and to compute with nothing to wait for.
    sleeps: dict[str, float] = field(default_factory=dict)
    computes: dict[str, float] = field(default_factory=dict)
    # For an adapter that was seen not to exit: how long it is still worth waiting for.
    exit_patience: float | None = None
