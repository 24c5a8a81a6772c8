"""The suite's version and platform, which every report shows."""

import platform
from importlib.metadata import version


def suite_version() -> str:
    return version("tcpreduce")


def platform_words() -> str:
    """Describe the platform, as in "Linux 6.1.0 x86_64, Python 3.13.2"."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return f"{system}, Python {platform.python_version()}"
