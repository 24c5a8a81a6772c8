"""Legal ports that read or write in background threads. Several faults are subclasses of them."""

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
    """Has a thread for each peer, which queues every frame as soon as it arrives."""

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
    """Queues each frame for a writer thread. A call waits only if the queue is full or at close."""

    most_waiting = 1024

    def joined(self) -> None:
        self.writers = {connection: ThreadPoolExecutor(1) for connection in self.peers}
        self.waiting: dict[Socket, list[Future[None]]] = {peer: [] for peer in self.peers}

    def write_frame(self, connection: Socket, values: Floats) -> None:
        if connection.fileno() < 0:
            raise PortError("an earlier call has failed")
        waiting = self.waiting[connection]
        while waiting and waiting[0].done():
            waiting.pop(0).result()
        if len(waiting) < self.most_waiting or self.make_room(waiting):
            self.enqueue(connection, self.encode_frame(values))

    def enqueue(self, connection: Socket, frame: bytes | bytearray) -> None:
        self.waiting[connection].append(self.writers[connection].submit(connection.sendall, frame))

    def make_room(self, waiting: list[Future[None]]) -> bool:
        """Wait for the oldest queued write. A mutant returns False to drop the new frame."""
        waiting.pop(0).result()
        return True

    def flush(self, patience: float | None = None) -> None:
        """Wait for each peer's last queued write, for at most `patience` seconds each."""
        for connection in self.peers:
            if waiting := self.waiting[connection]:
                with suppress(OSError):
                    waiting[-1].result(patience)

    def close(self) -> None:
        self.flush()
        self.after_failure()

    def after_failure(self) -> None:
        for connection in self.peers:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        super().close()
