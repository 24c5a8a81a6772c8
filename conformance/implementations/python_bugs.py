"""Telling a bug in a Python port from an error that it reports."""

import dis
import re

# No argument and no peer can cause these.
_ALWAYS = (NameError, AttributeError, ImportError, RecursionError, SyntaxError)
# A port may choose these for its errors. They are bugs if Python itself raised them.
_UNLESS_CHOSEN = (TypeError, ZeroDivisionError, StopIteration)
# What Python says of a `raise` that has no exception, or a class that needs arguments.
_BAD_RAISE = re.compile(r"must derive from BaseException|\(\) missing \d+ required")
# How pybind11 and nanobind refuse an integer that does not fit.
_REFUSED_BY_BINDING = re.compile(r"incompatible (function|constructor) arguments")


def find_bug(error: BaseException) -> BaseException | None:
    """The exception that can only be a bug: this one, one in its group, or one that it wraps."""
    if _is_bug(error):
        return error
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(find_bug, error.exceptions)), None)
    # A correct port may catch the other kinds on purpose, as when it probes for an attribute.
    return next((cause for cause in _chain(error) if _is_built_in(cause, NameError)), None)


def _is_bug(error: BaseException) -> bool:
    if _is_built_in(error, *_UNLESS_CHOSEN):
        return not _is_chosen(error)
    # A failed lookup may report a bad peer index, but not in place of another kind of error.
    if _is_built_in(error, LookupError) and error.__context__:
        return not (isinstance(error.__context__, LookupError) or _is_chosen(error))
    return _is_built_in(error, *_ALWAYS)


def _is_built_in(error: BaseException, *kinds: type[Exception]) -> bool:
    """A port's own class is its way to report errors, whatever that class derives from."""
    return isinstance(error, kinds) and type(error).__module__ == "builtins"


def _is_chosen(error: BaseException) -> bool:
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    if origin is None or _REFUSED_BY_BINDING.search(str(error)):
        return True
    code = origin.tb_frame.f_code
    # Cython's frames have no bytecode that would show a `raise`.
    if code.co_filename.endswith(".pyx"):
        return True
    is_raise = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and not _BAD_RAISE.search(str(error))


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
