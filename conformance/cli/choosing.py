"""Chooses the implementations for `run`, `interop`, `soak` and `bench` from their arguments."""

import argparse

from conformance.cli.repeats import warn_of_repeats
from conformance.config.file import from_class, from_command, load_config
from conformance.config.options import CHOOSING, declare
from conformance.implementations.builtin import BUILT_IN, prepare
from conformance.implementations.cache import Announce
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation

DEFAULT_IS_ONE = "the one in your configuration, or else reference"
DEFAULT_IS_ALL = "all that can run on this machine"
# In a list of implementations, the adapter after `--` has this name.
_COMMAND_NAME = "command"


def add_choice_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.epilog = "To use any other adapter, put its command last: -- ./my-adapter --its-flag"
    names = f"{', '.join(BUILT_IN)}, or a name from your configuration (default: {default})"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    declare(parser.add_argument, CHOOSING)


def choose_one(options: argparse.Namespace) -> Implementation:
    python = getattr(options, "python", None)
    choices = [*options.names, options.adapter, python]
    if sum(choice is not None for choice in choices) > 1:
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
    """Return the named implementations, or else all that can run here.

    The second value gives, by name, the reason why each other built-in cannot run.
    """
    if options.names:
        return choose_named(options), {}
    config, left_out = load_config(options.config), {}
    for name, implementation in BUILT_IN.items():
        try:
            prepare(implementation, options.rust_source, announce)
        except NoVerdictError as error:
            if name == "rust" and options.rust_source:
                raise
            left_out[name] = "; ".join(filter(None, [error.cause, error.hint]))
    usable = [BUILT_IN[name] for name in BUILT_IN if name not in left_out]
    # Configured ports are never left out, or a broken build would let the run pass.
    return _with_command([*usable, *config.implementations.values()], options.adapter), left_out


def choose_named(options: argparse.Namespace) -> list[Implementation]:
    """Return the named implementations and the adapter after `--`, or else the default of `run`."""
    if not options.names and not options.adapter:
        return [choose_one(options)]
    config = load_config(options.config)
    chosen = [config.find(name) for name in dict.fromkeys(options.names)]
    warn_of_repeats(options.names)
    return _with_command(chosen, options.adapter)


def _with_command(chosen: list[Implementation], command: list[str] | None) -> list[Implementation]:
    if not command:
        return chosen
    if any(implementation.name == _COMMAND_NAME for implementation in chosen):
        cause = f"the adapter after -- and a configured port are both called {_COMMAND_NAME}"
        raise NoVerdictError(cause)
    return [*chosen, from_command(command, _COMMAND_NAME)]
