"""Puts a model's gradients in an order that is the same on every rank."""

import itertools
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence, Set, ValuesView
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tcpreduce.wire import Floats

Gradients: TypeAlias = Iterable[ArrayLike] | Mapping[Any, ArrayLike]

_SET_ITERATOR = type(iter(set[object]()))


def in_order(
    gradients: Gradients, view: Callable[[object], Floats]
) -> tuple[Sequence[object], list[Floats]]:
    """Return the gradients' labels (keys or positions), and `view(gradient)` for each."""
    labels, members = _labelled(gradients)
    arrays: list[Floats] = []
    try:
        for member in members:
            arrays.append(view(member))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"gradient {labels[len(arrays)]!r}: {error}") from error
    return labels, arrays


def _labelled(gradients: Gradients) -> tuple[Sequence[object], Sequence[object]]:
    if type(gradients) is list:
        return range(len(gradients)), gradients
    if isinstance(gradients, Mapping):
        # Ranks may have filled their dicts in different orders.
        keys = _sorted_keys(gradients)
        # A tensor may be the only key. Its repr differs between ranks, so label it by position.
        labels = range(1) if len(keys) == 1 and _is_tensor(keys[0]) else keys
        return labels, [gradients[key] for key in keys]
    if hasattr(gradients, "shape"):
        raise TypeError("expected a list or dict of arrays; for one array, use allreduce_sum")
    if isinstance(gradients, Set | _SET_ITERATOR) and not isinstance(gradients, KeysView):
        raise TypeError(
            "expected a list or dict of arrays, got a set, which each rank would order differently"
        )
    # Use up an iterator before any gradient is refused, so that a retry cannot sum just the rest.
    members = list(gradients)
    # The names behind `dict.values()` let `check_layout` see a difference in order.
    names = list(getattr(gradients, "mapping", ())) if isinstance(gradients, ValuesView) else []
    is_named = names and all(isinstance(name, str) for name in names)
    return names if is_named else range(len(members)), members


def _sorted_keys(gradients: Mapping[Any, object]) -> list[Any]:
    if set(map(type, gradients)) == {str}:
        return sorted(gradients)
    advice = "the gradients' keys must sort the same way on every rank, as names do"
    # Tensors sort by their values, which may tie or differ between ranks.
    if len(gradients) > 1 and any(map(_is_tensor, gradients)):
        raise TypeError(f"{advice}; got a tensor as a key")
    try:
        keys = sorted(gradients)
    except TypeError as error:
        raise TypeError(f"{advice}; {error}") from None
    for first, second in itertools.pairwise(keys):
        if not first < second:
            raise TypeError(f"{advice}; {first!r} and {second!r} have no order")
    return keys


def _is_tensor(key: object) -> bool:
    return hasattr(key, "__dlpack__") and not isinstance(key, np.generic)
