"""A process that imports modules and describes them as they are before anybody patches them."""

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
    surroundings, job = loads(orders[0])
    warnings.simplefilter("ignore")
    payload = dumps(_survey(job, surroundings, orders[1]))
    Channel(channel, channel).send(Outcome(RankEnding.RETURNED, time.monotonic(), payload=payload))
    # The modules' threads and exit handlers are of no interest here.
    _exit(0)


def _survey(job: SurveyJob, surroundings: Surroundings, place: RankAssignment) -> Survey:
    survey = Survey()
    homes: dict[int, tuple[object, Path]] = {}

    def home_of(value: object, path: Path) -> Path | None:
        is_plain = type(value) in (str, int, float, bool, type(None))
        return None if is_plain else homes.setdefault(id(value), (value, path))[1]

    def describe(name: str) -> None:
        module = sys.modules.get(name)
        if Module(name, module).scope.is_users and shapes.is_examined(name):
            survey.modules[name] = Scope(name, True).describe(module, home_of)

    surroundings.enter(place)
    # The caller imported most modules before its fixtures changed the environment.
    surroundings.set_environment(place, as_at_start=True)
    # Each is described at once, since a module that patches it may not be imported in a rank.
    after_import({name: partial(describe, name) for name in surroundings.sources})
    _import_all(job.libraries)
    for name in job.libraries:
        if name in sys.modules:
            survey.modules[name] = Scope(name, False).describe(sys.modules[name], lambda *_: None)
    for name, (tag, packed) in job.fakes.items():
        if name in sys.modules and Scope(name, False).look(sys.modules[name])[0] == tag:
            survey.natural.add(name)
        elif packed is not None:
            with suppress(Exception):
                sys.modules[name] = Unpacker(packed).load()
    _import_all(job.users)
    surroundings.set_environment(place, as_at_start=False)
    _import_all(job.users)
    return survey


def _import_all(names: list[str]) -> None:
    for name in names:
        # A rank that needs the module will fail in the same way, and say so.
        with suppress(BaseException):
            import_module(name)
