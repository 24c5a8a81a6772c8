"""Sets the environment variables that make a checker's reports reach the suite."""

from collections.abc import Mapping

# A sanitizer would abort at a huge allocation, which a correct port survives in a plain build.
_MAY_RETURN_NULL = "allocator_may_return_null=1"
_DEFAULTS = {
    "ASAN_OPTIONS": _MAY_RETURN_NULL,
    "LSAN_OPTIONS": "",
    "MSAN_OPTIONS": _MAY_RETURN_NULL,
    "TSAN_OPTIONS": _MAY_RETURN_NULL,
    # The stack leads from a library's header to the user's code.
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "GORACE": "",
    # Without these options, valgrind gives a leak no place, and omits the folders that tell a
    # library's files from the user's.
    "VALGRIND_OPTS": (
        "--memcheck:leak-check=full --memcheck:show-leak-kinds=definite --fullpath-after="
    ),
}


def with_checker_options(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with each checker's default options added.

    The last value of an option wins, so the user's own options come after the defaults.
    """
    changed = dict(environment)
    for name, defaults in _DEFAULTS.items():
        own = environment.get(name, "")
        # The suite would miss a report that went to a file, and pass the port.
        to_the_log = "log_path=stderr" if "log_path" in own else ""
        if options := " ".join(filter(None, [defaults, own, to_the_log])):
            changed[name] = options
    return changed
