"""Which suite is running, and where. Every report says so."""

import platform
from importlib.metadata import version


def suite_version() -> str:
    return version("tcpreduce")


def platform_words() -> str:
    """Such as "Linux 6.1.0 x86_64, Python 3.13.2"."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return f"{system}, Python {platform.python_version()}"
