"""The global random generators. Ranks get one's state only if the test's set-up has seeded it.

Otherwise each rank has its own: the same random weights everywhere would hide a missing broadcast.
"""

import _random
import ast
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy.random

from conformance.testing import startup
from conformance.testing.startup import imported

# A state that is further on than this many bytes is taken to have come from a seed.
_MOST_DRAWN = 2**20
# Without a seed, PyTorch takes one far above this.
_LARGEST_TORCH_SEED = 2**32
_SEEDING_CALLS = {
    **dict.fromkeys(["random.seed", "random.setstate"], "random"),
    **dict.fromkeys(["np.random.set_state", "numpy.random.set_state"], "numpy.random"),
}

# The generators that were seeded, by who did it: the session, a fixture or the current test.
_seeded: dict[object, set[str]] = {}
_unclaimed: set[str] = set()
_before_the_body: dict[str, Callable[[], object]] = {}


class _Watcher(_random.Random):
    def seed(self, value: object = None, /) -> None:
        (_unclaimed.discard if value is None else _unclaimed.add)("random")
        super().seed(value)

    def setstate(self, state: Any, /) -> None:
        _unclaimed.add("random")
        super().setstate(state)


class _WatchedRandom(random.Random, _Watcher):  # type: ignore[misc]
    """`random.seed` calls its base class, so this sees it under any name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return random.Random, (), self.getstate()


def _watch() -> None:
    """A state does not show whether it came from a seed or from draws."""
    vars(random)["_inst"].__class__ = _WatchedRandom
    if _was_seeded_before(random.getstate()):
        _unclaimed.add("random")
    _unclaimed.update(_seeded_by(sys.modules["__main__"]))
    set_state = numpy.random.set_state

    def watched_set_state(state: Any) -> None:
        _unclaimed.add("numpy.random")
        set_state(state)

    numpy.random.set_state = watched_set_state


def _seeded_by(script: object) -> set[str]:
    """By the source of a script or a conftest.py, whose top level may run before `_watch`."""
    return {
        _SEEDING_CALLS[name]
        for statement in startup.statements_in(getattr(script, "__file__", None))
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)
        if (name := ast.unparse(call.func)) in _SEEDING_CALLS
        if not ast.unparse(call).endswith(("seed()", "seed(None)"))
    }


def _was_seeded_before(state: Any) -> bool:
    """For the time before `_watch`: whether no draws lead here from where pytest began."""
    first_state = getattr(sys.modules.get("pytest_tcpreduce"), "FIRST_RANDOM_STATE", state)
    if first_state == state:
        return False
    then, now = random.Random(), random.Random()
    then.setstate(first_state)
    now.setstate(state)
    return was_seeded(then, now)


def was_seeded(then: Any, now: Any) -> bool:
    """Whether no draws lead from one copy of a generator to the other. It uses both up."""
    if hasattr(now, "randbytes"):
        return now.randbytes(16) not in then.randbytes(_MOST_DRAWN)
    if hasattr(now, "seed"):
        return now.bytes(16) not in then.bytes(_MOST_DRAWN)
    # No draw changes the increment of numpy's default generator.
    states = [getattr(found, "bit_generator", found).state["state"] for found in (then, now)]
    return bool(states[0].get("inc") != states[1].get("inc"))


def begin(session: object, random_state: object, is_numpy_seeded: bool) -> None:
    """Take the session's seeds from the generators as conftest.py left them."""
    claim(session)
    found = {"random": _was_seeded_before(random_state), "numpy.random": is_numpy_seeded}
    _seeded[session] = {name for name in found if found[name]}
    for name in [name for name in sys.modules if name.endswith("conftest")]:
        _seeded[session] |= _seeded_by(sys.modules[name])


def claim(owner: object) -> None:
    """Lay the seeds since the last claim to this owner."""
    if _is_numpy_seeded(module := numpy.random):
        # The same state in a new generator, so that the next seed shows too.
        state = module.get_state(legacy=False)
        module.set_bit_generator(type(module.get_bit_generator())())
        module.set_state(state)
        _unclaimed.add("numpy.random")
    _seeded.setdefault(owner, set()).update(_unclaimed)
    _unclaimed.clear()


def release(owner: object) -> None:
    _seeded.pop(owner, None)


def note_start_of_body() -> None:
    _before_the_body.clear()
    _before_the_body.update(setters())


def setters() -> dict[str, Callable[[], object]]:
    """For each seeded generator, a function that gives a rank its state."""
    claim("test")
    seeded, found = set[str]().union(*_seeded.values()), {}
    hypothesis = imported("hypothesis")
    is_example = hypothesis and hypothesis.currently_in_test_context()
    for name in sorted(seeded):
        module = sys.modules[name]
        # Hypothesis gives each example the seed 0.
        if is_example and _has_seed_zero(module):
            found.update({name: _before_the_body[name]} if name in _before_the_body else {})
        else:
            state = random.getstate() if module is random else module.get_state(legacy=False)
            found[name] = partial(_set_state, name, state)
    torch = imported("torch")
    if torch and torch.initial_seed() < _LARGEST_TORCH_SEED:
        found["torch"] = partial(_set_state, "torch", torch.get_rng_state())
    return found


def reseed() -> None:
    """In a new rank. Python reseeds its own generator after a fork."""
    numpy.random.seed()
    if torch := imported("torch"):
        torch.default_generator.seed()


def _is_numpy_seeded(module: Any) -> bool:
    """`numpy.random.seed` removes the generator's seed sequence."""
    return module.get_bit_generator().seed_seq is None


def _has_seed_zero(module: Any) -> bool:
    if module is random:
        return random.getstate() == random.Random(0).getstate()
    return bool((module.get_state()[1] == module.RandomState(0).get_state()[1]).all())


def _set_state(name: str, state: Any) -> None:
    module = sys.modules[name]
    setter = {"random": "setstate", "numpy.random": "set_state", "torch": "set_rng_state"}[name]
    getattr(module, setter)(state)


_watch()
