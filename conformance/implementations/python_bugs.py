"""Decides whether an exception from a Python port is a bug or an error that the port reports.

A bug must crash the adapter. As an error reply, it would pass every case that expects an error.
"""

import dis
import re

# Neither a bad argument nor a misbehaving peer can cause these exceptions.
_ALWAYS_BUGS = (NameError, AttributeError, ImportError, RecursionError, SyntaxError)
# A port may raise these exceptions on purpose. They are bugs if the interpreter raised them.
_BUGS_UNLESS_DELIBERATE = (TypeError, ZeroDivisionError, StopIteration)
# Matches the TypeError from raising a non-exception, or a class without its required arguments.
_BAD_RAISE = re.compile(r"must derive from BaseException|\(\) missing \d+ required")
# Matches the TypeError with which pybind11 and nanobind reject an integer that is too large.
_REFUSED_BY_BINDING = re.compile(r"incompatible (function|constructor) arguments")


def find_bug(error: BaseException) -> BaseException | None:
    """Return the exception that shows a bug, or None if `error` is an error that the port reports.

    The result is `error` itself, a member of its exception group, or a NameError that it wraps.
    """
    if _is_bug(error):
        return error
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(find_bug, error.exceptions)), None)
    # Only a wrapped NameError counts. A correct port may catch and wrap, say, an AttributeError.
    return next((cause for cause in _chain(error) if _is_built_in(cause, NameError)), None)


def _is_bug(error: BaseException) -> bool:
    if _is_built_in(error, *_BUGS_UNLESS_DELIBERATE):
        return not _is_deliberate(error)
    # An IndexError or KeyError may be how a port reports a bad peer index. But if the interpreter
    # raises it while another kind of error is being handled, the handler has a bug.
    if _is_built_in(error, LookupError) and error.__context__:
        return not (isinstance(error.__context__, LookupError) or _is_deliberate(error))
    return _is_built_in(error, *_ALWAYS_BUGS)


def _is_built_in(error: BaseException, *kinds: type[Exception]) -> bool:
    """True if `error` is of one of these kinds and its class is built in.

    A subclass that the port defines is the port's way to report errors, whatever it derives from.
    """
    return isinstance(error, kinds) and type(error).__module__ == "builtins"


def _is_deliberate(error: BaseException) -> bool:
    """True if a `raise` statement or a binding's argument check made `error`, or may have."""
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
    """Return `error` and the exceptions that led to it. The links may form a cycle."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
