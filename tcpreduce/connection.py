"""Reads and writes frames on one socket."""

import contextlib
import errno
import select
import socket
from collections.abc import Sequence
from select import POLLIN, POLLOUT

import numpy as np

from tcpreduce import sockets, waiting_read
from tcpreduce.buffers import CHUNK, FrameBuffer
from tcpreduce.deadline import TICK_MS, Deadline
from tcpreduce.errors import PeerClosedError
from tcpreduce.sockets import MAX_TRANSFER, SEND_FLAGS
from tcpreduce.spin import Spinner
from tcpreduce.turn import Turn
from tcpreduce.wire import (
    ELEMENT,
    WORD_SIZE,
    Floats,
    check_count,
    decode_word,
    encode_word,
    length_mismatch,
    payload_of,
)

FRAME_START = -WORD_SIZE
# This is more than a peer's send buffer holds at the usual settings.
_MAX_BYTES_IN_FLIGHT = 2**23


class Connection:
    """The stream to one peer, and how far the current frame has come in each direction.

    `sent` and `received` are byte offsets into the frame's payload, so the header starts at -4
    (`FRAME_START`). `push` and `pull` advance the offsets and never block. The methods that take a
    deadline wait until all their bytes have moved.
    """

    def __init__(self, sock: socket.socket, rank: int) -> None:
        self.sock = sock
        self.rank = rank
        self.sent = self.received = FRAME_START
        self.poll_readable = sockets.poller_for(sock, POLLIN).poll
        self._poll_writable = sockets.poller_for(sock, POLLOUT).poll
        self.send_turn, self.recv_turn = Turn(str(self)), Turn(str(self))
        waiting_read.allow(sock)

    def __str__(self) -> str:
        return f"rank {self.rank}"

    def push(self, data: bytes | memoryview) -> int:
        """Write as much as the socket takes without waiting, and return the number of bytes."""
        if len(data) > MAX_TRANSFER:
            data = data[:MAX_TRANSFER]
        try:
            size = self.sock.send(data, SEND_FLAGS)
        except OSError as error:
            if _would_block(error):
                return 0
            raise self._lost(error) from error
        self.sent += size
        return size

    def pull(self, space: memoryview) -> int:
        """Read into `space` and return the number of bytes. The socket must be readable."""
        if len(space) > MAX_TRANSFER:
            space = space[:MAX_TRANSFER]
        try:
            size = self.sock.recv_into(space)
        except OSError as error:
            if _would_block(error):
                return 0
            raise self._lost(error) from error
        if not size:
            raise self._ended(self.received)
        self.received += size
        return size

    def write(self, data: bytes | memoryview, deadline: Deadline) -> None:
        done = self.push(data)
        while done < len(data):
            deadline.check(self)
            if self._poll_writable(TICK_MS):
                done += self.push(data[done:])

    def read(self, space: memoryview, deadline: Deadline) -> None:
        done = 0
        while done < len(space):
            deadline.check(self)
            if self.poll_readable(TICK_MS):
                done += self.pull(space[done:])

    def read_count(self, deadline: Deadline) -> int:
        header = memoryview(bytearray(WORD_SIZE))
        self.received = FRAME_START
        self.read(header, deadline)
        return decode_word(header)

    def read_whole(self, frame: FrameBuffer, spinner: Spinner | None, deadline: Deadline) -> None:
        """Fill `frame` like `read_matching`, but faster if it arrives soon and in one piece."""
        if spinner and spinner.spin(self.poll_readable):
            size = self.pull(frame.raw)
        else:
            try:
                size = waiting_read.read_into(self.sock, frame)
            except OSError as error:
                raise self._lost(error) from error
            self.received += size
        if size < frame.size or frame.first_word[0] != frame.header_word:
            self.read_matching(frame.raw, frame.header, deadline)

    def read_matching(self, space: memoryview, header: bytes, deadline: Deadline) -> None:
        """Finish filling `space` with the current frame's bytes, from its header on.

        Raise LengthMismatchError unless the frame starts with `header`.
        """
        while self.received < 0:
            deadline.check(self)
            if self.poll_readable(TICK_MS):
                self.pull(space[self.received - FRAME_START :])
        # Check the header before waiting for more, since a shorter frame never fills the space.
        if space[:WORD_SIZE] != header:
            raise length_mismatch(header, space[:WORD_SIZE], self)
        self.read(space[self.received - FRAME_START :], deadline)

    def send_frame(self, values: Floats, deadline: Deadline) -> None:
        header, payload = encode_word(values.size), payload_of(values)
        if values.size <= CHUNK:
            self.write(memoryview(header + payload), deadline)
        else:
            self.write(header, deadline)
            self.write(payload, deadline)

    def recv_frame(self, max_elements: int, deadline: Deadline) -> Floats:
        count = self.read_count(deadline)
        check_count(count, max_elements, f"the frame from {self}")
        # The count may be false, so the array grows only as values arrive.
        values: Floats = np.empty(min(count, CHUNK), ELEMENT)
        self.read(payload_of(values), deadline)
        while values.size < count:
            values.resize(min(count, 2 * values.size), refcheck=False)
            self.read(payload_of(values)[self.received :], deadline)
        return values.astype(np.float32, copy=False)

    def peek_header(self) -> bytes:
        """Return what has arrived of the next header, and leave it unread."""
        try:
            return self.sock.recv(WORD_SIZE, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""
        except OSError as error:
            raise self._lost(error) from error

    def has_ended(self, payload_size: int) -> bool:
        """True if the peer has ended its stream. Raise if the end cuts the current frame short."""
        try:
            sockets.raise_pending_error(self.sock)
            if not sockets.has_ended(self.sock):
                return False
            last_offset = self.received + sockets.unread_bytes(self.sock)
        except OSError as error:
            raise self._lost(error) from error
        if last_offset < payload_size:
            raise self._ended(last_offset)
        return True

    def end_stream(self) -> None:
        # After SHUT_RDWR, Linux never reopens the window, so a peer's blocked write would hang.
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        # Closing with unread bytes resets the connection, which drops our undelivered frames, so
        # read those bytes first. Reading also opens the window, so a peer that keeps writing gets
        # its reset at once.
        with self.sock, contextlib.suppress(OSError, ValueError):
            unread = sockets.unread_bytes(self.sock)
            if unread and sockets.has_undelivered_bytes(self.sock):
                unread += _MAX_BYTES_IN_FLIGHT
            while unread > 0 and (
                dropped := self.sock.recv(min(unread, 2**16), socket.MSG_DONTWAIT)
            ):
                unread -= len(dropped)

    def _ended(self, offset: int) -> PeerClosedError:
        where = "" if offset == FRAME_START else f" {offset - FRAME_START} bytes into a frame"
        return PeerClosedError(f"{self} closed the connection{where}")

    def _lost(self, error: OSError) -> PeerClosedError:
        return PeerClosedError(f"lost the connection to {self}: {error}")


def _would_block(error: OSError) -> bool:
    """True if `error` is an EAGAIN from the socket itself.

    A signal handler may raise EAGAIN after bytes have moved, and a retry would then repeat or lose
    those bytes. A handler's error has an extra frame in its traceback.
    """
    is_from_handler = error.__traceback__ and error.__traceback__.tb_next
    return error.errno == errno.EAGAIN and not is_from_handler


def write_to_all(
    peers: Sequence[Connection], data: memoryview, offset: int, deadline: Deadline
) -> None:
    """Write `data` to every peer, skipping the part that a peer has already been sent.

    `data` starts at `offset` in the frame's payload. The peers may read in any order.
    """
    end = offset + len(data)
    behind = {}
    for peer in peers:
        if peer.sent < end:
            peer.push(data if peer.sent == offset else data[peer.sent - offset :])
        if peer.sent < end:
            behind[peer.sock.fileno()] = peer
    if not behind:
        return
    poller = select.poll()
    for descriptor in behind:
        poller.register(descriptor, POLLOUT)
    while behind:
        deadline.check(next(iter(behind.values())))
        for descriptor, _ in poller.poll(TICK_MS):
            peer = behind[descriptor]
            peer.push(data[peer.sent - offset :])
            if peer.sent == end:
                poller.unregister(descriptor)
                del behind[descriptor]
