"""Declares the options that the command and the pytest plugin share."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

DEFAULT_TIMEOUT = 5.0
LONGEST_TIMEOUT = 86_400


def positive_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= LONGEST_TIMEOUT:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to a day")


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def _option(metavar: str, help: str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, **more}


CHOOSING = {
    "config": _option(
        "FILE",
        "the configuration file (default: the nearest tcpreduce.toml or pyproject.toml)",
        type=Path,
    ),
    "rust-source": _option(
        "PATH",
        "build `rust` from this yscv checkout or tcp_transport.rs, not from the published crate",
        type=lambda path: str(Path(path).absolute()),
    ),
    "timeout": _option(
        "SECONDS",
        "how long to wait for a reply before it counts as a hang"
        f" (default: as configured, or else {DEFAULT_TIMEOUT:g})",
        type=positive_seconds,
    ),
}
JUDGING = {
    "strict": {"action": "store_true", "help": "also fail if a `should` rule is broken"},
    "known-failures": _option("FILE", "a list of cases that are expected to fail, one glob a line"),
    "case": _option(
        "GLOB",
        "run only the cases or rules whose id matches; may be repeated",
        action="append",
        default=[],
    ),
    "seed": _option("N", "the seed of the generated cases (default: 0)", type=int, default=0),
    "thorough": {
        "action": "store_true",
        "help": "test with longer pauses (65 s), more calls and more examples; takes minutes",
    },
    "reuse": {
        "action": "store_true",
        "help": "save time by reusing adapter processes across cases",
    },
}
PYTHON = {
    "python": _option(
        "MODULE:CLASS", "test a Python class with the methods of TcpTransport; needs no adapter"
    )
}


def declare(add: Callable[..., object], options: dict[str, Any], prefix: str = "") -> None:
    for name, keywords in options.items():
        add(f"--{prefix}{name}", **keywords)


def add_log_option(add: Callable[..., object]) -> None:
    add(
        "-s",
        dest="shows_log",
        action="store_true",
        help="show the port's log output as it is written",
    )


def without_prefix(parsed: Namespace, names: Iterable[str], prefix: str) -> Namespace:
    """Return the plugin's prefixed options under the names that the command gives them."""
    keys = {name.replace("-", "_"): f"{prefix}{name}".replace("-", "_") for name in names}
    return Namespace(**{key: getattr(parsed, prefixed) for key, prefixed in keys.items()})
