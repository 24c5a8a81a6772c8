"""Legal ports that read and write in threads. The faults of queues and timers build on them."""

import queue
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import legal
from conformance.implementations.serving import Floats

Inbox = queue.SimpleQueue[Floats | PortError]


@legal
class ReadsAhead(Plain):
    """A thread for each peer reads every frame as soon as it comes."""

    def joined(self) -> None:
        self.inboxes = {connection: Inbox() for connection in self.peers}
        for connection in self.peers:
            threading.Thread(target=self.pump, args=[connection], daemon=True).start()

    def pump(self, connection: Socket) -> None:
        try:
            while True:
                self.keep(self.inboxes[connection], super().read_frame(connection))
        except (PortError, OSError) as error:
            self.inboxes[connection].put(PortError(str(error)))

    def keep(self, inbox: Inbox, values: Floats) -> None:
        inbox.put(values)

    def read_frame(self, connection: Socket) -> Floats:
        taken = self.inboxes[connection].get()
        if isinstance(taken, PortError):
            self.inboxes[connection].put(taken)
            raise taken
        return taken

    def collect(self, length: int) -> dict[Socket, Floats]:
        return {connection: self.read_share(connection, length) for connection in self.peers}

    def hang_up(self, connection: Socket) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()


@legal
class QueuesWrites(Plain):
    """A write returns at once, unless too many are waiting. A close waits for them all."""

    most_waiting = 1024

    def joined(self) -> None:
        self.writers = {connection: ThreadPoolExecutor(1) for connection in self.peers}
        self.waiting: dict[Socket, list[Future[None]]] = {it: [] for it in self.peers}

    def write_frame(self, connection: Socket, values: Floats) -> None:
        if connection.fileno() < 0:
            raise PortError("an earlier call has failed")
        waiting = self.waiting[connection]
        while waiting and waiting[0].done():
            waiting.pop(0).result()
        if len(waiting) < self.most_waiting or self.make_room(waiting):
            waiting.append(self.writers[connection].submit(connection.sendall, self.stage(values)))

    def stage(self, values: Floats) -> bytes | bytearray:
        return self.encode_count(len(values)) + self.encode_values(values)

    def make_room(self, waiting: list[Future[None]]) -> bool:
        waiting.pop(0).result()
        return True

    def flush(self, patience: float | None = None) -> None:
        for connection in self.peers:
            for write in self.waiting[connection][-1:]:
                with suppress(OSError):
                    write.result(patience)

    def close(self) -> None:
        self.flush()
        self.after_failure()

    def after_failure(self) -> None:
        for connection in self.peers:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        super().close()
