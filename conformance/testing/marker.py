"""Reading `@pytest.mark.ranks`, and refusing the tests that it cannot run."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from conformance.testing import internals
from conformance.testing.run import TIMEOUT, check_function, check_timeout, check_world_size

# The hidden parameter that makes one test of each world size.
SIZE_PARAMETER = "tcpreduce_world_size"


@dataclass(frozen=True)
class Marker:
    sizes: tuple[int, ...]
    timeout: float | None


def read_marker(mark: pytest.Mark) -> Marker:
    if unknown := sorted(mark.kwargs.keys() - {"timeout"}):
        raise TypeError(f"its only keyword is timeout, got {', '.join(unknown)}")
    if not mark.args:
        raise TypeError("it needs a world size, as in ranks(2) or ranks(2, 4)")
    for size in mark.args:
        check_world_size(size)
    timeout = mark.kwargs.get("timeout", TIMEOUT)
    check_timeout(timeout)
    return Marker(tuple(dict.fromkeys(map(int, mark.args))), timeout)


def size_and_timeout(item: pytest.Item, mark: pytest.Mark) -> tuple[int, float | None]:
    """Raise a TypeError or a ValueError unless this test can run in ranks."""
    marker = read_marker(mark)
    # pytest leaves the calling of a TestCase's methods to unittest.
    if not isinstance(item, pytest.Function) or hasattr(item.cls, "skipTest"):
        raise TypeError("it needs a plain test function or method; elsewhere, call run_ranks")
    check_function(item.obj.hypothesis.inner_test if is_given(item) else item.obj)
    owners = [node for node, _ in item.iter_markers_with_node("ranks")]
    if owners.count(owners[0]) > 1:
        raise ValueError("the test has two of them; give all the sizes in one, as in ranks(2, 4)")
    parameters = parameters_of(item)
    if "transport" in parameters:
        raise ValueError(
            "it provides `transport`, so the test cannot have a parameter of that name"
        )
    size = parameters.get(SIZE_PARAMETER)
    if size not in marker.sizes:
        if len(marker.sizes) > 1:
            raise ValueError("on a parameter, or added after collection, it takes only one size")
        size = marker.sizes[0]
    assert isinstance(size, int)
    return size, marker.timeout


def parameters_of(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_given(item: pytest.Function) -> bool:
    """Whether it is a Hypothesis test."""
    return hasattr(getattr(item.obj, "hypothesis", None), "inner_test")


class TransportPlaceholder:
    """The value of `transport` in pytest's process."""

    def __repr__(self) -> str:
        return "<a TcpTransport in each rank>"


@dataclass
class RanksTest:
    world_size: int
    timeout: float | None
    has_run: bool = False

    @contextmanager
    def installed(self, item: pytest.Function) -> Iterator[None]:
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

        body = _by_name(item, function) or function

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
            # pytest and Hypothesis both object to a test that returns something.
            return next((value for value in values if value is not None), None)

        return run_in_ranks


def _label(item: pytest.Function, name: str) -> str:
    parameters = parameters_of(item)
    if name not in item.funcargs:
        return f"argument {name!r}"
    # An indirect parameter is a fixture's, and differs from the value that the test gets.
    is_direct = name in parameters and parameters[name] is item.funcargs[name]
    return f"{'parameter' if is_direct else 'fixture'} {name!r}"


def _call_test(transport: object, body: Any, /, *args: object, **kwargs: object) -> object:
    def filled(value: object) -> object:
        return transport if isinstance(value, TransportPlaceholder) else value

    return body(*map(filled, args), **{name: filled(value) for name, value in kwargs.items()})


@dataclass(frozen=True)
class _NamedTest:
    """A test as its class or module holds it. A copy of the function would copy its globals too."""

    owner: object
    name: str
    is_given: bool

    def find(self) -> Any:
        found: Any = getattr(self.owner, self.name, None)
        return found.hypothesis.inner_test if found and self.is_given else found

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.find()(*args, **kwargs)


def _by_name(item: pytest.Function, function: object) -> _NamedTest | None:
    named = _NamedTest(item.cls or item.module, item.originalname, is_given(item))
    return named if named.find() is function else None
