"""Escapes untrusted text, such as an adapter's output, so that showing it has no side effect."""

import re
import unicodedata

# These are the Unicode categories of controls, format characters (which can reorder text),
# surrogates, unassigned code points, and line and paragraph separators.
_UNPRINTABLE_CATEGORIES = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}
# This matches the commands that CI systems obey in a job's log. Each match ends with the character
# to escape.
_COMMAND = re.compile(
    # GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[, anywhere in a line.
    r"##(?=\w*\[)"
    # GitHub's ::name::, after any indentation.
    r"|^[^\S\n]*:(?=:.*::)"
    # The folds of GitLab and Travis.
    r"|(?:section_start|section_end|travis_fold|travis_time):"
    # Jenkins and GitLab publish the file that this names.
    r"|\[\[ATTACHMENT\|",
    re.MULTILINE,
)


def printable(text: str) -> str:
    """Escape everything in the text that a terminal, a parser or a CI system would act on."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(
            ascii(char)[1:-1]
            if char != "\n" and unicodedata.category(char) in _UNPRINTABLE_CATEGORIES
            else char
            for char in text
        )
    return without_commands(text, "\\x{:02x}")


def say(text: str) -> None:
    print(printable(text), flush=True)


def without_commands(text: str, escape: str) -> str:
    """Disarm each CI command by replacing one character with `escape.format(its code point)`."""
    return _COMMAND.sub(lambda found: found[0][:-1] + escape.format(ord(found[0][-1])), text)
