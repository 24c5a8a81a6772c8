// Wraps a socket with reads of an exact size, and provides the deadline of a call.

import { setImmediate } from "node:timers/promises";

export class TransportError extends Error {}

// Node reads ahead without being asked, so the socket is paused once this much input is queued.
const MAX_QUEUED_BYTES = 1 << 20;
// A close discards at most this much unread input. That is more than a socket's buffer holds, and
// the limit keeps a peer that never stops writing from blocking the close.
const MAX_DRAINED_BYTES = 1 << 26;
// setTimeout fires at once if its delay is longer than this.
const MAX_TIMER_MILLISECONDS = 2 ** 31 - 1;

// With allowHalfOpen, a peer that has shut down its sending side still receives frames.
export const SOCKET_OPTIONS = { allowHalfOpen: true, noDelay: true };

/** Runs `work`. After `timeout` milliseconds, calls `interrupt`, which must make `work` end. */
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

  /** Fills `bytes`. Input that arrived before the stream ended or failed can still be read. */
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

  /** Resolves once all the bytes have been handed to the operating system. */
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

  /** Closes the socket. Pending reads and writes fail with `reason`. */
  async close(reason = new Error("the connection is closed")) {
    this.#failure ??= reason;
    this.#wakeReader?.();
    await this.#drain();
    this.#socket.destroy();
  }

  // A close with unread input resets the connection, which drops frames not yet delivered.
  async #drain() {
    const socket = this.#socket.removeAllListeners("data").resume();
    const limit = socket.bytesRead + MAX_DRAINED_BYTES;
    let before;
    do {
      before = socket.bytesRead;
      // Node is only sure to have polled the socket between two consecutive immediates.
      await setImmediate();
      await setImmediate();
    } while (before < socket.bytesRead && socket.bytesRead < limit);
  }
}
