"""The options that choose implementations, shared by `run`, `interop`, `soak` and `bench`."""

import argparse

from conformance.cli.ignored import warn_of_repeats
from conformance.config.file import from_class, from_command, load_config
from conformance.config.options import CHOOSING, declare
from conformance.implementations.builtin import BUILT_IN, prepare
from conformance.implementations.cache import Announce
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation

COMMAND_NAME = "command"
DEFAULT_HELP = "default: the one that is configured, or else the reference"


def add_choice_options(parser: argparse.ArgumentParser, names_help: str) -> None:
    parser.epilog = "Any other adapter goes last, after two dashes: -- ./my-adapter --its-flag"
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(BUILT_IN)} or yours; {names_help}")
    declare(add, CHOOSING)


def choose_one(options: argparse.Namespace) -> Implementation:
    python = getattr(options, "python", None)
    if len(options.names) + bool(options.adapter) + (python is not None) > 1:
        hint = "give one name, --python, or a whole command after --; `interop` takes several"
        raise NoVerdictError("`run` judges one implementation", hint)
    if python is not None:
        return from_class(python)
    if options.adapter:
        return from_command(options.adapter)
    config = load_config(options.config)
    return config.find(*options.names) if options.names else config.default()


def choose_many(
    options: argparse.Namespace, announce: Announce
) -> tuple[list[Implementation], dict[str, str]]:
    """The named implementations, or else all that can run here; and why the others cannot."""
    config = load_config(options.config)
    chosen = [config.find(name) for name in dict.fromkeys(options.names)]
    left_out = {}
    if not options.names:
        for name, implementation in BUILT_IN.items():
            try:
                prepare(implementation, options.rust_source, announce)
            except NoVerdictError as error:
                if name == "rust" and options.rust_source:
                    raise
                left_out[name] = "; ".join(filter(None, [error.cause, error.hint]))
            else:
                chosen.append(implementation)
        # The user's own are never left out: a gate must not pass because their build broke.
        chosen += config.implementations.values()
    return _with_command(chosen, options), left_out


def choose_named(options: argparse.Namespace) -> list[Implementation]:
    """Those that are named or given after `--`, or else the one that `run` would judge."""
    if not options.names and not options.adapter:
        return [choose_one(options)]
    config = load_config(options.config)
    chosen = [config.find(name) for name in dict.fromkeys(options.names)]
    return _with_command(chosen, options)


def _with_command(
    chosen: list[Implementation], options: argparse.Namespace
) -> list[Implementation]:
    warn_of_repeats(options.names)
    if not options.adapter:
        return chosen
    if any(implementation.name == COMMAND_NAME for implementation in chosen):
        raise NoVerdictError(f"the adapter after -- is called {COMMAND_NAME}, and so is another")
    return [*chosen, from_command(options.adapter, COMMAND_NAME)]
