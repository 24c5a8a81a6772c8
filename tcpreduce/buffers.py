"""The memory that an all-reduce works in."""

import ctypes

import numpy as np

from tcpreduce.wire import ELEMENT, ELEMENT_SIZE, WORD_SIZE, Floats, encode_word, payload_of

# This many elements are handled at a time. They stay in the cache from the read to the write.
CHUNK = 2**17
CHUNK_SIZE = CHUNK * ELEMENT_SIZE

_PAGE = 4096


def allocate(count: int) -> Floats:
    """Return an uninitialised array that starts in the middle of a page.

    Socket buffers and numpy's large arrays both start within a few bytes of a page boundary. Some
    AMD processors copy several times slower between addresses at nearly the same offset in a page.
    """
    memory = np.empty(count + _PAGE // ELEMENT_SIZE, ELEMENT)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    start = (_PAGE // 2 - address) % _PAGE // ELEMENT_SIZE
    return memory[start : start + count]


class Scratch:
    """A spare array, kept between calls because faulting in new pages costs more than a sum."""

    _memory: Floats

    def __init__(self) -> None:
        self.release()

    def like(self, array: Floats) -> Floats:
        """Return uninitialised memory in the shape of `array`. The next call reuses the memory."""
        memory = self._memory
        if memory.size < array.size:
            memory = self._memory = allocate(array.size)
        return memory[: array.size].reshape(array.shape)

    def release(self) -> None:
        self._memory = np.empty(0, ELEMENT)


class FrameBuffer:
    """A header followed by up to `CHUNK` values, so that one system call moves a whole frame."""

    def __init__(self) -> None:
        self._memory = allocate(16 + CHUNK)[15:]  # The offset puts the values on a cache line.
        self.chunk = self._memory[1:]
        self.first_word = payload_of(self._memory[:1]).cast("I")
        self.c_address = ctypes.byref(ctypes.c_char.from_buffer(self._memory.data))
        self.resize((0,), 0)

    def resize(self, shape: tuple[int, ...], count: int) -> None:
        self.shape = shape
        self.header = encode_word(count)
        self.raw = payload_of(self._memory[: 1 + count])
        self.raw[:WORD_SIZE] = self.header
        self.size = len(self.raw)
        self.c_size = ctypes.c_size_t(self.size)
        self.header_word = self.first_word[0]  # An integer is quicker to compare than bytes.
        self.values = self._memory[1 : 1 + count].reshape(shape)
