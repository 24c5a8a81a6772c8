"""Reading `@pytest.mark.ranks`, and refusing the tests that it cannot run."""

from dataclasses import dataclass

import pytest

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
