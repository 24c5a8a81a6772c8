"""The `bench` command: times the all-reduce of several implementations side by side."""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path

from conformance.cli.choosing import DEFAULT_IS_ALL, add_choice_options, choose_many
from conformance.cli.output_kinds import TIMINGS
from conformance.cli.outputs import require_replaceable, require_writable, write_output
from conformance.config.options import positive_seconds
from conformance.implementations.builtin import prepare
from conformance.model.measurement import Measurement
from conformance.reports import timings
from conformance.reports.escaping import say
from conformance.reports.summary import source_lines
from conformance.runner.planning import require_use_of, timeout_for
from conformance.runner.preflight import preflight
from conformance.spec.rules import MAX_WORLD_SIZE
from conformance.system.versions import platform_words, suite_version
from conformance.tools.bench import joined, measure

_SIZE = re.compile(r"(\d+) ?(?:([KMG])(?:iB|B)?|B)?", re.IGNORECASE | re.ASCII)
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_LARGEST_SIZE = 2**30
# This is half of Linux's delayed-ACK time. A tiny round that takes longer suggests that Nagle's
# algorithm is holding its bytes back.
_NAGLE_MICROSECONDS = 20_000


def configure(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, DEFAULT_IS_ALL)
    add_measuring_options(parser)
    parser.set_defaults(execute=_execute)


def add_measuring_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ranks",
        metavar="N,...",
        type=_world_sizes,
        default="2,4",
        help="the world sizes to time (default: %(default)s)",
    )
    add(
        "--sizes",
        metavar="BYTES,...",
        type=_element_counts,
        default="16,4K,256K,4M",
        help="the buffer sizes to time (default: %(default)s)",
    )
    add(
        "--turns",
        metavar="N",
        type=_positive,
        default=5,
        help="time each size N times, and show the median (default: %(default)s)",
    )
    add(
        "--turn-seconds",
        metavar="S",
        type=positive_seconds,
        default=0.2,
        help="how long each turn lasts (default: %(default)s)",
    )
    add("--json", metavar="FILE", type=Path, help="write the measurements as JSON")


def _positive(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _world_sizes(text: str) -> list[int]:
    sizes = [_positive(word) for word in text.split(",")]
    if max(sizes) > MAX_WORLD_SIZE:
        raise argparse.ArgumentTypeError(f"a world has at most {MAX_WORLD_SIZE} ranks")
    return sizes


def _element_counts(text: str) -> list[int]:
    """Convert sizes in bytes, such as `16,4K`, to numbers of float32 elements."""
    counts = []
    for word in text.split(","):
        match = _SIZE.fullmatch(word.strip())
        size = int(match[1]) * _UNITS[(match[2] or "").upper()] if match else -1
        if size % 4 or not 0 <= size <= _LARGEST_SIZE:
            raise argparse.ArgumentTypeError(
                f"{word!r} is not a multiple of 4 bytes up to 1G, such as 16, 4K or 64M"
            )
        counts.append(size // 4)
    return counts


def check_timings_file(path: Path) -> None:
    require_writable([path])
    require_replaceable(path, TIMINGS)


def write_timings(path: Path, measurements: list[Measurement]) -> None:
    write_output(path, TIMINGS, timings.as_json(measurements, suite_version(), platform_words()))


def _execute(options: argparse.Namespace) -> int:
    if options.json:
        check_timings_file(options.json)
    chosen, left_out = choose_many(options, say)
    require_use_of(options.rust_source, chosen)
    timeout = options.timeout or timeout_for(chosen)
    built = [prepare(implementation, options.rust_source, say) for implementation in chosen]
    for implementation in built:
        preflight(implementation, timeout)
    for name, reason in left_out.items():
        say(f"# left out {name}: {reason}")
    sources = {port.name: port.source for port in built if port.source}
    for line in source_lines(sources):
        say(f"# {line}")
    say(timings.HEADER)
    measurements: list[Measurement] = []
    try:
        for ranks in options.ranks:
            with ExitStack() as worlds:
                patience = timeout + 4 * options.turn_seconds
                contenders = [worlds.enter_context(joined(port, ranks, patience)) for port in built]
                for count in options.sizes:
                    new = measure(contenders, ranks, count, options.turns, options.turn_seconds)
                    measurements += new
                    say("\n".join(map(timings.row, new)))
    finally:
        if options.json:
            write_timings(options.json, measurements)
    stalled = [
        timing.implementation
        for timing in measurements
        if timing.size <= 4096 and timing.ranks <= 8 and timing.time > _NAGLE_MICROSECONDS
    ]
    for name in dict.fromkeys(stalled):
        say(f"# hint: tiny rounds of {name} take tens of milliseconds; is TCP_NODELAY set?")
    return 0 if all(timing.is_right for timing in measurements) else 1
