"""The main program of a survey process: import modules, and describe their unpatched state."""

import sys
import warnings
from contextlib import suppress
from functools import partial
from importlib import import_module
from os import _exit
from pickle import dumps, loads

from conformance.system.unpatched import time
from conformance.testing import shapes, stacks
from conformance.testing.baseline import Module, Survey, SurveyJob
from conformance.testing.imports import after_import
from conformance.testing.messages import Channel, Outcome, RankAssignment, RankEnding
from conformance.testing.pickling import Unpacker
from conformance.testing.shapes import Path, Scope
from conformance.testing.surroundings import Surroundings


def main(orders: tuple[bytes, RankAssignment], channel: int, stack_file: int) -> None:
    stacks.dump_on_signals(stack_file)
    packed, assignment = orders
    surroundings, job = loads(packed)
    warnings.simplefilter("ignore")
    payload = dumps(_survey(job, surroundings, assignment))
    Channel(channel, channel).send(Outcome(RankEnding.RETURNED, time.monotonic(), payload=payload))
    # Exit at once, without waiting for the modules' threads or running their exit handlers.
    _exit(0)


def _survey(job: SurveyJob, surroundings: Surroundings, assignment: RankAssignment) -> Survey:
    survey = Survey()
    homes: dict[int, tuple[object, Path]] = {}

    def home_of(value: object, path: Path) -> Path | None:
        is_plain = type(value) in (str, int, float, bool, type(None))
        return None if is_plain else homes.setdefault(id(value), (value, path))[1]

    def describe(name: str) -> None:
        module = Module(name, sys.modules.get(name))
        if module.scope.is_users and shapes.is_examined(name):
            survey.modules[name] = module.scope.describe(module.value, home_of)

    surroundings.enter(assignment)
    # The caller imported most modules before its fixtures changed the environment.
    surroundings.set_environment(assignment, as_at_start=True)
    # Describe each of the user's modules as soon as it is imported. A later import may patch it,
    # and a rank may not repeat that import.
    after_import({name: partial(describe, name) for name in surroundings.sources})
    _import_all(job.libraries)
    for name in job.libraries:
        if name in sys.modules:
            survey.modules[name] = Scope(name, False).describe(sys.modules[name], lambda *_: None)
    for name, (tag, packed) in job.fakes.items():
        if name in sys.modules and Scope(name, False).look(sys.modules[name])[0] == tag:
            survey.made_by_libraries.add(name)
        elif packed is not None:
            with suppress(Exception):
                sys.modules[name] = Unpacker(packed).load()
    _import_all(job.users)
    # Try again with the test's environment, for the modules that could not be imported without it.
    surroundings.set_environment(assignment, as_at_start=False)
    _import_all(job.users)
    return survey


def _import_all(names: list[str]) -> None:
    for name in names:
        # If a rank needs the module, its import will fail there too and be reported.
        with suppress(BaseException):
            import_module(name)
