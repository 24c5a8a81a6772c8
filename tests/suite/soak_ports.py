"""Ports for the soak's tests, whose verdicts depend on stops and on time."""

import signal

from conformance.implementations.mutants.adapter import MutantLibrary
from conformance.implementations.mutants.plain import Plain, PortError
from conformance.implementations.serving import Server
from conformance.model.implementation import Implementation


class HasADeadline(Plain):
    def __init__(self, timeout):
        super().__init__(1.3)


class DeadlocksUntilItsDeadline(HasADeadline):
    def contribute(self, data):
        return self.read_share(self.peers[0], len(data))

    def time_left(self):
        return 3


class FailsAfterAStop(Plain):
    was_stopped = False

    def __init__(self, timeout):
        super().__init__(timeout)
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "was_stopped", True))

    def store(self, data, total):
        if self.was_stopped:
            raise PortError("Interrupted system call")
        super().store(data, total)


def implementation(port):
    return Implementation(port.__name__, [port.__name__], module=__name__)


def main(arguments):
    library = MutantLibrary("plain")
    library._port = globals()[arguments[0]]
    Server(library).serve()
