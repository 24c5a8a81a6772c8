"""The environment variables under which a checker's reports reach the suite."""

from collections.abc import Mapping

# A sanitizer would abort at a huge allocation, which a correct port survives in a plain build.
_REFUSING = "allocator_may_return_null=1"
_SANITIZER_DEFAULTS = {
    "ASAN_OPTIONS": _REFUSING,
    "LSAN_OPTIONS": "",
    "MSAN_OPTIONS": _REFUSING,
    "TSAN_OPTIONS": _REFUSING,
    # The stack leads from a library's header to the user's code.
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "GORACE": "",
}
# Otherwise valgrind gives a leak no place, and shows no folder to tell a library's file by.
_VALGRIND_DEFAULTS = (
    "--memcheck:leak-check=full --memcheck:show-leak-kinds=definite --fullpath-after="
)


def with_checker_options(environment: Mapping[str, str]) -> dict[str, str]:
    """The last value of an option wins, so the user's own follow the defaults."""
    changed = dict(environment)
    for name, defaults in {**_SANITIZER_DEFAULTS, "VALGRIND_OPTS": _VALGRIND_DEFAULTS}.items():
        own = environment.get(name, "")
        # A report that went to a file would be a pass.
        to_the_log = "log_path=stderr" if "log_path" in own else ""
        if options := " ".join(filter(None, [defaults, own, to_the_log])):
            changed[name] = options
    return changed
