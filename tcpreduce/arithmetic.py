"""IEEE 754 arithmetic, whatever the calling thread's floating-point settings."""

import contextlib
import contextvars
import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterator

import numpy as np

from tcpreduce.wire import Floats

(_SUBNORMAL,) = struct.unpack("<d", struct.pack("<Q", 1))
_ROOM_FOR_FENV_T = 256


def ieee_arithmetic() -> contextlib.AbstractContextManager[object]:
    """Return a context in which overflow is silent and subnormals are kept."""
    # Merely loading a library built with -ffast-math can make a thread flush subnormals.
    if _SUBNORMAL + _SUBNORMAL == 0:
        return _default_environment()
    return np.errstate(all="ignore")


class Adder:
    """Provides an `add(a, b, out)` that follows `ieee_arithmetic`, usually at a lower cost."""

    def __init__(self) -> None:
        self._quiet_add: Callable[[Floats, Floats, Floats], Floats] = _add
        # From numpy 2, the error settings belong to a context, and not to a thread.
        if not np.__version__.startswith("1."):
            context = contextvars.Context()
            context.run(np.seterr, all="ignore")
            add: Callable[..., Floats] = np.add
            self._quiet_add = functools.partial(context.run, add)

    def for_this_thread(self) -> Callable[[Floats, Floats, Floats], Floats]:
        """Return the fast `add`, or the slow one if the calling thread flushes subnormals."""
        return self._quiet_add if _SUBNORMAL + _SUBNORMAL else _add


def _add(first: Floats, second: Floats, out: Floats) -> Floats:
    with ieee_arithmetic():
        return np.add(first, second, out)


@contextlib.contextmanager
def _default_environment() -> Iterator[None]:
    """Switch to the C library's default floating-point environment, and back afterwards."""
    libc = ctypes.CDLL(None)
    # FE_DFL_ENV is a macro: the address of a symbol on macOS, and -1 in glibc and musl.
    if sys.platform == "darwin":
        default = ctypes.addressof(ctypes.c_char.in_dll(libc, "_FE_DFL_ENV"))
    else:
        default = -1
    saved = ctypes.create_string_buffer(_ROOM_FOR_FENV_T)
    libc.fegetenv(saved)
    try:
        libc.fesetenv(ctypes.c_void_p(default))
        with np.errstate(all="ignore"):
            yield
    finally:
        libc.fesetenv(saved)
