"""Reads and checks `@pytest.mark.ranks`, and makes a marked test run its body in the ranks."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from conformance.testing import internals
from conformance.testing.run import TIMEOUT, check_function, check_timeout, check_world_size

# A marked test is parametrized with this hidden parameter, to make one test for each world size.
SIZE_PARAMETER = "tcpreduce_world_size"


def read_marker(mark: pytest.Mark) -> tuple[tuple[int, ...], float | None]:
    """Check the marker's arguments, and return its distinct world sizes and its timeout."""
    if unknown := sorted(mark.kwargs.keys() - {"timeout"}):
        raise TypeError(f"the only keyword is timeout, got {', '.join(unknown)}")
    if not mark.args:
        raise TypeError("the marker needs a world size, as in ranks(2) or ranks(2, 4)")
    for size in mark.args:
        check_world_size(size)
    timeout = mark.kwargs.get("timeout", TIMEOUT)
    check_timeout(timeout)
    return tuple(dict.fromkeys(map(int, mark.args))), timeout


def size_and_timeout(item: pytest.Item, mark: pytest.Mark) -> tuple[int, float | None]:
    """Return the test's world size and timeout.

    Raise a TypeError or a ValueError if the marker is wrong, or if the test cannot run in ranks.
    """
    sizes, timeout = read_marker(mark)
    # unittest calls a TestCase's methods itself, so their bodies cannot be replaced.
    if not isinstance(item, pytest.Function) or hasattr(item.cls, "skipTest"):
        raise TypeError(
            "the marker needs a plain test function or method; elsewhere, call run_ranks"
        )
    check_function(item.obj.hypothesis.inner_test if is_given(item) else item.obj)
    owners = [node for node, _ in item.iter_markers_with_node("ranks")]
    if owners.count(owners[0]) > 1:
        raise ValueError(
            "the test is marked twice; give all the sizes in one marker, as in ranks(2, 4)"
        )
    parameters = parameters_of(item)
    if "transport" in parameters:
        raise ValueError(
            "the marker provides `transport`, so the test cannot have a parameter of that name"
        )
    size = parameters.get(SIZE_PARAMETER)
    if size not in sizes:
        if len(sizes) > 1:
            raise ValueError(
                "a marker that is on a parameter, or is added after collection, takes only one size"
            )
        size = sizes[0]
    assert isinstance(size, int)
    return size, timeout


def parameters_of(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_given(item: pytest.Function) -> bool:
    """True if the test has Hypothesis's `@given`."""
    return hasattr(getattr(item.obj, "hypothesis", None), "inner_test")


class TransportPlaceholder:
    """The value of `transport` in pytest's process."""

    def __repr__(self) -> str:
        return "<a TcpTransport in each rank>"


@dataclass
class RanksTest:
    """The state of one marked test."""

    world_size: int
    timeout: float | None
    has_run: bool = False

    @contextmanager
    def installed(self, item: pytest.Function) -> Iterator[None]:
        """Replace the test's body, inside this block, with one that runs it in the ranks."""
        function = getattr(item.obj, "__func__", item.obj)
        with pytest.MonkeyPatch.context() as patch:
            if is_given(item):
                # Hypothesis stays in this process, and each example gets a new world.
                stand_in = self._stand_in(item, function.hypothesis.inner_test, [])
                patch.setattr(function.hypothesis, "inner_test", stand_in)
                internals.adjust_hypothesis_settings(function, patch)
            else:
                instance = [item.obj.__self__] if inspect.ismethod(item.obj) else []
                patch.setattr(item, "obj", self._stand_in(item, function, instance))
            yield

    def _stand_in(
        self, item: pytest.Function, function: Callable[..., object], instance: list[object]
    ) -> Callable[..., object]:
        from conformance.testing.launch import launch
        from conformance.testing.pickling import CrossingError, RankFunction

        named = _NamedTest(item.cls or item.module, item.originalname, is_given(item))
        body = named if named.find() is function else function

        @functools.wraps(function)
        def run_in_ranks(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            labels: dict[int | str, str] = {name: _label(item, name) for name in kwargs}
            names = inspect.signature(function).parameters
            labels.update(enumerate(["the test", *(_label(item, name) for name in names)]))
            call = RankFunction(
                _call_test, [body, *instance, *args], kwargs, labels, item.module.__name__
            )
            try:
                values = launch(call, self.world_size, self.timeout)
            except CrossingError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            self.has_run = True
            # Pass on any value, so that pytest or Hypothesis can object to it as usual.
            return next((value for value in values if value is not None), None)

        return run_in_ranks


def _label(item: pytest.Function, name: str) -> str:
    """Return the name that an error message gives to this argument of the test."""
    parameters = parameters_of(item)
    if name not in item.funcargs:
        return f"argument {name!r}"
    # An indirect parameter goes to a fixture, and the test gets the fixture's value instead.
    is_direct = name in parameters and parameters[name] is item.funcargs[name]
    return f"{'parameter' if is_direct else 'fixture'} {name!r}"


def _call_test(transport: object, body: Any, /, *args: object, **kwargs: object) -> object:
    """Call the test's body in a rank, with the real transport in place of its placeholder."""

    def filled(value: object) -> object:
        return transport if isinstance(value, TransportPlaceholder) else value

    return body(*map(filled, args), **{name: filled(value) for name, value in kwargs.items()})


@dataclass(frozen=True)
class _NamedTest:
    """A test function that a rank looks up in its class or module.

    Pickling the function itself could copy its globals too.
    """

    owner: object
    name: str
    is_given: bool

    def find(self) -> Any:
        found: Any = getattr(self.owner, self.name, None)
        return found.hypothesis.inner_test if found and self.is_given else found

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.find()(*args, **kwargs)
