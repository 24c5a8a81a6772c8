// A socket with reads of an exact size, and the deadline that interrupts them.

import { setImmediate } from "node:timers/promises";

export class TransportError extends Error {}

// Node reads whether or not anyone asks, so a fast peer is paused here.
const MAX_QUEUED_BYTES = 1 << 20;
// More than a socket holds, yet a peer that keeps writing cannot hold up a close.
const MAX_DRAINED_BYTES = 1 << 26;
// A longer timer would fire at once.
const MAX_TIMER_MILLISECONDS = 2 ** 31 - 1;

// Both ends may close their writing side and still be answered.
export const SOCKET_OPTIONS = { allowHalfOpen: true, noDelay: true };

/** Runs `work`. If it outlasts `timeout`, `interrupt` must make it fail. */
export async function withDeadline(timeout, interrupt, work) {
  const delay = Math.min(timeout, MAX_TIMER_MILLISECONDS);
  const timer = timeout ? setTimeout(interrupt, delay) : undefined;
  try {
    return await work();
  } finally {
    clearTimeout(timer);
  }
}

export class Connection {
  #socket;
  #chunks = [];
  #queuedBytes = 0;
  #ended = false;
  #failure = null;
  #wakeReader = null;

  constructor(socket) {
    this.#socket = socket;
    socket.on("data", (chunk) => {
      this.#chunks.push(chunk);
      this.#queuedBytes += chunk.length;
      if (this.#queuedBytes > MAX_QUEUED_BYTES) socket.pause();
      this.#wakeReader?.();
    });
    socket.on("end", () => {
      this.#ended = true;
      this.#wakeReader?.();
    });
    socket.on("error", (error) => this.close(error));
  }

  /** Fills `bytes`. What arrived before an end or an error is still read. */
  async read(bytes) {
    let filled = 0;
    while (filled < bytes.length) {
      if (this.#chunks.length > 0) {
        const chunk = this.#chunks.shift();
        const copied = chunk.copy(bytes, filled);
        if (copied < chunk.length) this.#chunks.unshift(chunk.subarray(copied));
        this.#queuedBytes -= copied;
        filled += copied;
      } else if (this.#failure || this.#ended) {
        throw this.#failure ?? new Error("the stream ended");
      } else {
        this.#socket.resume();
        await new Promise((resolve) => (this.#wakeReader = resolve));
      }
    }
    return bytes;
  }

  async readUint32() {
    return (await this.read(Buffer.alloc(4))).readUInt32LE();
  }

  /** Resolves once the system has all the bytes. */
  write(bytes) {
    return new Promise((resolve, reject) => {
      this.#socket.write(bytes, (error) => {
        // A write that `close` cuts short reports no error of its own.
        const failure = this.#failure ?? error;
        if (failure) reject(failure);
        else resolve();
      });
    });
  }

  /** Reads and writes that are waiting fail with `reason`. */
  async close(reason = new Error("the connection is closed")) {
    this.#failure ??= reason;
    this.#wakeReader?.();
    await this.#drain();
    this.#socket.destroy();
  }

  // Closing over unread bytes resets the connection, which drops frames still on their way out.
  async #drain() {
    const socket = this.#socket.removeAllListeners("data").resume();
    const limit = socket.bytesRead + MAX_DRAINED_BYTES;
    let before;
    do {
      before = socket.bytesRead;
      // Only between two of these is Node sure to have polled the socket.
      await setImmediate();
      await setImmediate();
    } while (before < socket.bytesRead && socket.bytesRead < limit);
  }
}
