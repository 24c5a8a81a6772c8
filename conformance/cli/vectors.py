"""The `vectors` command: writes known-good frames and sums as JSON."""

import argparse
import json
from pathlib import Path

from conformance.cli.output_kinds import VECTORS
from conformance.cli.outputs import require_writable, write_output
from conformance.spec.vectors import golden_vectors


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        type=Path,
        help="the JSON file to write (default: standard output)",
    )
    parser.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace) -> int:
    text = json.dumps(golden_vectors(), indent=2) + "\n"
    if options.file:
        require_writable([options.file])
        write_output(options.file, VECTORS, text)
    else:
        print(text, end="")
    return 0
