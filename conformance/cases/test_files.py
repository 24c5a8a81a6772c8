"""Plays the user's own scenario files. The run's settings list them, and each is one case."""

from dataclasses import replace

from conformance.harness.world import World
from conformance.model.violation import ViolationError
from conformance.scenario.parsing import parse
from conformance.scenario.player import play


def play_file(world: World, path: str, text: str) -> None:
    try:
        play(world, parse(text))
    except ViolationError as error:
        violation, number = error.violation, error.violation.line
        line = text.split("\n")[number - 1].strip()
        place = f"{path}:{number}: {line:.200}" if number else path
        raise ViolationError(replace(violation, place=place, draft=text)) from None
