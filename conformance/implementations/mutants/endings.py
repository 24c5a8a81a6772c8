"""Faults that show only in a process's log, or as it exits."""

import os
import threading

from conformance.implementations.mutants.plain import Plain
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("process.no-checker-report", "signed integer overflow at transport.c:36")
class OverflowsUnderUbsan(Plain):
    """Imitates a C library built with UBSan, which prints a one-line report and carries on."""

    def recv(self, index: int) -> Floats:
        what = "signed integer overflow: 2147483647 + 4 cannot be represented in type 'int'"
        os.write(2, f"transport.c:36:11: runtime error: {what}\n".encode())
        return super().recv(index)


@fault("process.clean-exit", "the adapter does not exit at the end of its input")
class LeavesThreadBehind(Plain):
    def close(self) -> None:
        if threading.active_count() == 1:
            threading.Thread(target=threading.Event().wait).start()
        super().close()
