"""Provides the scripted peer that talks to an ordinary program, which has no adapter."""

import socket
from contextlib import suppress

from conformance.model.events import Ended
from conformance.network.peer import ScriptedPeer


class ProgramPeer(ScriptedPeer):
    """A scripted peer that can still write after the program's stream has ended.

    A worker may shut down its sending side after its last frame, and then read the result.
    """

    # If true, the end of the program's stream does not close this peer. See `answer_close`.
    stays_open = True
    _has_seen_end = False

    @property
    def is_over(self) -> bool:
        """True once no more bytes can come from the program."""
        return self.ended or self._has_seen_end

    def receive(self) -> int:
        with suppress(OSError):
            if self.stays_open and not (self.is_over or self._socket.recv(1, socket.MSG_PEEK)):
                self.recorder.add(Ended(self.name, "by the other side"))
                self._has_seen_end, self._reading = True, False
                self._update_watch()
        return 0 if self.is_over else super().receive()

    def answer_close(self) -> None:
        """End our stream if the program has ended its own. A graceful close waits for that."""
        if self._has_seen_end and not (self.ended or self.is_writing):
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def was_reset(self) -> bool:
        """Return True if the program closed its socket without reading all that we wrote."""
        return self.ended or bool(self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
