"""The `decode` command: checks a packet capture against the protocol."""

import argparse
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from conformance.cli.reporting import add_report_options, check_outputs, reported
from conformance.config.options import whole_number
from conformance.model.errors import NoVerdictError
from conformance.network.capture.packets import require_within_limit
from conformance.reports.terminal import Terminal
from conformance.tools.decode.session import Decoding

_SECONDS_BETWEEN_LINES = 5
_STANDARD_INPUT = Path("-")
_BUFFER_BYTES = 2**16


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "capture",
        metavar="CAPTURE",
        type=Path,
        help="a pcap or pcapng file, or - for standard input",
    )
    add(
        "--port",
        metavar="N",
        type=whole_number(1, 65535),
        help="the coordinator's TCP port (default: find it in the capture)",
    )
    add("--strict", action="store_true", help="treat warnings as failures")
    add("-v", "--verbose", action="store_true", help="list every round")
    add_report_options(parser)
    dissector = str(files("conformance") / "tcpreduce.lua").replace("%", "%%")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"The Wireshark dissector is at\n  {dissector}"
    parser.set_defaults(execute=_execute, seed=0)


def _execute(options: argparse.Namespace) -> int:
    check_outputs(options)
    terminal, path = Terminal(sys.stdout), options.capture
    name = "standard input" if path == _STANDARD_INPUT else str(path)
    with reported(options, terminal, verbose=options.verbose, subject=name) as run:
        try:
            with _opened(path) as file:
                if file.isatty():
                    raise NoVerdictError("it is a terminal", "name a file, or pipe a capture in")
                size = os.fstat(file.fileno()).st_size
                require_within_limit(size)
                with _showing_progress(terminal, size) as show:
                    decoding = Decoding(run, options.port)
                    # For a compressed file, `read` counts unpacked bytes and would exceed `size`.
                    decoding.read(file, lambda read: show(file.tell() if size else read))
        except BrokenPipeError:
            raise
        except OSError as error:
            raise NoVerdictError(f"cannot read {name}: {error.strerror}") from None
        except NoVerdictError as error:
            raise NoVerdictError(f"cannot judge {name}: {error.cause}", error.hint) from None
    return run.exit_status


def _opened(path: Path) -> io.BufferedReader:
    raw = io.FileIO(0, closefd=False) if path == _STANDARD_INPUT else io.FileIO(path)
    return io.BufferedReader(raw, _BUFFER_BYTES)


@contextmanager
def _showing_progress(terminal: Terminal, size: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that shows the bytes read: as a bar on a terminal, or else as lines.

    `size` is 0 if the capture comes from a pipe.
    """
    last_line = time.monotonic()

    def print_line(position: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            of_total = f" of {size / 1e6:,.0f}" if size else ""
            terminal.say(f"read {position / 1e6:,.0f}{of_total} MB")

    if not terminal.can_animate:
        yield print_line
        return
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=terminal.console, transient=True) as bar:
        task = bar.add_task("", total=size or None)
        yield lambda position: bar.update(task, completed=position)
