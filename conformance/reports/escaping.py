"""Making an adapter's words safe to show."""

import re
import unicodedata

# Controls, format characters (which reorder text), surrogates, line separators, non-characters.
_UNSHOWN = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}
# What a CI system obeys in a job's log. Each match ends with the character to escape.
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
    """The text with all that a terminal, a parser or a CI system would act on as an escape."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(
            ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in _UNSHOWN else char
            for char in text
        )
    return without_commands(text, "\\x{:02x}")


def say(text: str) -> None:
    print(printable(text), flush=True)


def without_commands(text: str, escape: str) -> str:
    """`escape` formats the code of one character of each command."""
    return _COMMAND.sub(lambda found: found[0][:-1] + escape.format(ord(found[0][-1])), text)
