"""Replacing a marked test's body with one that runs it in the ranks."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from conformance.testing import internals
from conformance.testing.marker import is_given, parameters_of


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
        from conformance.testing.crossing import CrossingError, RankFunction
        from conformance.testing.launch import launch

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
