"""The `tcpreduce-conformance` command."""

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

from conformance.cli.ignored import StoreLast
from conformance.cli.streams import ReaderGoneError, complain, guarded_streams
from conformance.model.errors import NoVerdictError

_NO_VERDICT = 2
# Each command's summary, and the function that adds its options. Only the chosen one is loaded.
_COMMANDS = {
    "run": ("judge one implementation", "judging:configure_run"),
    "interop": ("run implementations against each other", "judging:configure_interop"),
    "soak": ("run implementations together under random faults", "soak:configure"),
    "probe": ("judge an ordinary program, which has no adapter", "probe:configure"),
    "decode": ("judge a packet capture", "decode:configure"),
    "init": ("start a port: an adapter, a transport and a configuration", "init:configure"),
    "rules": ("list the rules", "rules:configure"),
    "vectors": ("write golden frames and sums as JSON", "vectors:configure"),
    "mutants": ("score the suite against planted faults", "mutants:configure"),
    "bench": ("time implementations side by side", "bench:configure"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with guarded_streams():
            _treat_endings_as_interrupts()
            options = _parse(list(sys.argv[1:] if arguments is None else arguments))
            status: int = options.execute(options)
    except ReaderGoneError:
        pass
    except NoVerdictError as error:
        complain(f"error: {error}")
    except KeyboardInterrupt:
        complain("error: interrupted")
    except OSError as error:
        from conformance.system.limits import limit_behind

        complain(f"error: {limit_behind(error) or error}")
    except Exception:
        # Left to Python it would exit with 1, which here says that the port does not conform.
        complain(traceback.format_exc().rstrip())
    else:
        return status
    return _NO_VERDICT


def _treat_endings_as_interrupts() -> None:
    """The reports are then still written when CI cancels the job, or the terminal closes."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup, a hang-up is meant to be ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _on_hangup)


def _on_hangup(*_: object) -> None:
    # The shell and the kernel each send one, and the second would cut the reports short.
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt


def _parse(words: list[str]) -> argparse.Namespace:
    own, adapter = words, None
    if "--" in words:
        own, adapter = words[: words.index("--")], words[words.index("--") + 1 :]
    parser = _parser(next((word for word in own if not word.startswith("-")), None))
    options, unparsed = parser.parse_known_args(own)
    # argparse takes only the first run of names, and people put flags between them.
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
        parser.error("only run, interop, soak, bench and probe take `--`, and a command follows it")
    options.adapter = adapter
    return options


class _ShowVersion(argparse.Action):
    """argparse's own action needs the version beforehand, and finding it is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from conformance.system.versions import suite_version

        print(parser.prog, suite_version())
        parser.exit()


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tcpreduce-conformance",
        description="Judge an implementation of the tcpreduce all-reduce protocol.",
        epilog="Exit status: 0 it conforms, 1 it does not, 2 no verdict.",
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
    # Imports make little garbage, and at exit none matters. Looking for it slows a short command.
    gc.disable()
    atexit.register(gc.freeze)
    try:
        importlib.import_module("conformance.system.lean_numpy")
        return pkgutil.resolve_name(f"{__name__}.{configure}")
    finally:
        gc.enable()
