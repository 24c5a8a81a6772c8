"""The options that the command and the pytest plugin share, declared once."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

DEFAULT_TIMEOUT = 5.0
LONGEST_TIMEOUT = 86_400


def positive_seconds(text: str) -> float:
    try:
        if 0 < float(text) <= LONGEST_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of seconds from above 0 to a day")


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
    "config": _option("FILE", "default: the nearest tcpreduce.toml", type=Path),
    "rust-source": _option(
        "PATH",
        "a yscv checkout or its tcp_transport.rs, instead of the published crate",
        type=lambda path: str(Path(path).absolute()),
    ),
    "timeout": _option(
        "SECONDS",
        f"how long a reply may take before it is a hang (default: {DEFAULT_TIMEOUT:g})",
        type=positive_seconds,
    ),
}
JUDGING = {
    "strict": {"action": "store_true", "help": "should rules gate too"},
    "known-failures": _option("FILE", "cases that are expected to fail, a glob a line"),
    "case": _option("GLOB", "only these cases or rules", action="append", default=[]),
    "seed": _option("N", "for generated cases (default: 0)", type=int, default=0),
    "thorough": {"action": "store_true", "help": "hold for 65 s, and go deeper: takes minutes"},
    "reuse": {"action": "store_true", "help": "keep adapter processes from case to case: quicker"},
}
PYTHON = {"python": _option("MODULE:CLASS", "judge a class that is shaped like TcpTransport")}


def declare(add: Callable[..., object], options: dict[str, Any], prefix: str = "") -> None:
    for name, keywords in options.items():
        add(f"--{prefix}{name}", **keywords)


def add_log_option(add: Callable[..., object]) -> None:
    add("-s", dest="shows_log", action="store_true", help="show the port's log as it comes")


def without_prefix(parsed: Namespace, names: Iterable[str], prefix: str) -> Namespace:
    keys = {name.replace("-", "_"): f"{prefix}{name}".replace("-", "_") for name in names}
    return Namespace(**{key: getattr(parsed, prefixed) for key, prefixed in keys.items()})
