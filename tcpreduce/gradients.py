"""A model's gradients, in an order that is the same on every rank."""

import itertools
from collections.abc import Callable, Iterable, KeysView, Mapping, Set
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tcpreduce.wire import Floats

Gradients: TypeAlias = Iterable[ArrayLike] | Mapping[Any, ArrayLike]

_SET_ITERATOR = type(iter(set[object]()))


def in_order(gradients: Gradients, view: Callable[[object], Floats]) -> list[tuple[object, Floats]]:
    """Each gradient's key or position, with its `view`."""
    labelled: Iterable[tuple[object, object]]
    if isinstance(gradients, Mapping):
        # Ranks may have filled their dicts in different orders.
        labelled = [(key, gradients[key]) for key in _sorted_keys(gradients)]
    elif hasattr(gradients, "shape"):
        raise TypeError("expected a list or dict of arrays; for one array, use allreduce_sum")
    elif isinstance(gradients, Set | _SET_ITERATOR) and not isinstance(gradients, KeysView):
        raise TypeError(
            "expected a list or dict of arrays, got a set, which each rank would order differently"
        )
    else:
        labelled = enumerate(gradients)
    arrays = []
    for label, gradient in labelled:
        try:
            arrays.append((label, view(gradient)))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"gradient {label!r}: {error}") from error
    return arrays


def _sorted_keys(gradients: Mapping[Any, object]) -> list[Any]:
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
