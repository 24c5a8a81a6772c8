"""The entry point of `tcpreduce-conformance`: parses the arguments and runs a subcommand.

Each subcommand's module has a function that declares its options and sets `execute`, which
returns the exit status. Every error that reaches `main` becomes status 2, "no verdict".
"""

import argparse
import atexit
import gc
import importlib
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from conformance.cli.repeats import StoreLast
from conformance.cli.streams import ReaderGoneError, complain, guarded_streams
from conformance.model.errors import NoVerdictError

_NO_VERDICT = 2
# Each subcommand's summary and `module:function`, in the order of `--help`. Only the chosen
# subcommand's module is imported, because imports are most of a short command's time.
_COMMANDS = {
    "run": ("test one implementation", "judging:configure_run"),
    "init": ("create the starting files of a new port", "init:configure"),
    "soak": ("test for longer, with random scenarios and network faults", "soak:configure"),
    "interop": ("test implementations against each other", "judging:configure_interop"),
    "probe": ("test an ordinary program, which has no adapter", "probe:configure"),
    "decode": ("check a packet capture against the protocol", "decode:configure"),
    "rules": ("list the protocol's rules, or the test cases", "rules:configure"),
    "vectors": ("write test vectors for a port's own unit tests", "vectors:configure"),
    "bench": ("compare the all-reduce speed of implementations", "bench:configure"),
    "mutants": ("check that the suite catches deliberate bugs", "mutants:configure"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with guarded_streams():
            _treat_termination_as_interrupt()
            options = _parse(list(sys.argv[1:] if arguments is None else arguments))
            status: int = options.execute(options)
    except ReaderGoneError:
        pass
    except NoVerdictError as error:
        complain(f"error: {error}")
    except KeyboardInterrupt:
        complain("error: interrupted")
    except OSError as error:
        from conformance.system.limits import limit_that_caused

        complain(f"error: {limit_that_caused(error) or error}")
    except Exception:
        # An uncaught exception would exit with 1, which means that the port does not conform.
        complain(traceback.format_exc().rstrip())
    else:
        return status
    return _NO_VERDICT


def _treat_termination_as_interrupt() -> None:
    """Make SIGTERM and SIGHUP act like Ctrl-C, so that a cancelled run still writes its reports."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup, a hang-up is meant to be ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _on_hangup)


def _on_hangup(*_: object) -> None:
    # The shell and the kernel each send a SIGHUP, and the second would cut the reports short.
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt


def _parse(words: list[str]) -> argparse.Namespace:
    adapter = None
    if "--" in words:
        dashes = words.index("--")
        words, adapter = words[:dashes], words[dashes + 1 :]
    parser = _parser(next((word for word in words if not word.startswith("-")), None))
    options, unparsed = parser.parse_known_args(words)
    # In `interop go --strict c`, argparse leaves the names after the flag unparsed.
    if hasattr(options, "names") and not any(word.startswith("-") for word in unparsed):
        options.names += unparsed
    elif unparsed and getattr(options, "takes_program", False) and adapter is None:
        parser.error("the program and its arguments go after `--`")
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if getattr(options, "takes_program", False):
        if not adapter:
            parser.error("probe needs a program: tcpreduce-conformance probe -- PROGRAM ARGS")
    elif adapter is not None and not (adapter and hasattr(options, "names")):
        parser.error(
            "`--` is valid only with run, soak, interop, probe or bench,"
            " and only if a command follows it"
        )
    options.adapter = adapter
    return options


class _ShowVersion(argparse.Action):
    """Like argparse's `version` action, but does the slow look-up only if the flag is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from conformance.system.versions import suite_version

        print(parser.prog, suite_version())
        parser.exit()


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tcpreduce-conformance",
        description="Test an implementation (a port) of the tcpreduce all-reduce protocol.",
        epilog="Exit status: 0 if the port conforms, 1 if it does not, 2 if there is no verdict.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (summary, configure) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            command.register("action", None, StoreLast)
            _load(configure)(command)
    return parser


def _load(configure: str) -> Any:
    # Garbage collection during imports and at exit frees little, and slows a short command.
    gc.disable()
    atexit.register(gc.freeze)
    try:
        importlib.import_module("conformance.system.lean_numpy")
        return pkgutil.resolve_name(f"{__name__}.{configure}")
    finally:
        gc.enable()
