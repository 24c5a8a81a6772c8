// A float32 all-reduce over TCP, on Float32Arrays. The option `timeout`, in milliseconds, limits
// the join and each later call. By default there is no limit.

import { endianness } from "node:os";

import { TransportError, withDeadline } from "./connection.mjs";
import { Acceptor, dial } from "./join.mjs";

export { TransportError };

const MAX_WORLD_SIZE = 2 ** 16;
// Without a limit, four bytes from a peer could make this process allocate 16 GiB.
const MAX_ELEMENTS = 2 ** 26;
const BIG_ENDIAN = endianness() === "BE";

/**
 * Holds one rank's connections to its peers, and serves one call at a time. After any failure but
 * a bad argument, it closes itself. That tells the peers of the failure, and keeps stale frames
 * out of later rounds.
 */
export class Transport {
  #peers;
  #timeout;
  #closed = false;

  /** Resolves once every worker has announced itself. */
  static async coordinator(address, worldSize, { timeout } = {}) {
    checkWorldSize(worldSize);
    const acceptor = new Acceptor(worldSize);
    await acceptor.listen(address);
    return new Transport(0, worldSize, await acceptor.admit(timeout), timeout);
  }

  /** Connects to a coordinator that is already listening. */
  static async worker(address, rank, worldSize, { timeout } = {}) {
    if (rank <= 0) {
      throw new TransportError(
        "worker rank must be > 0; use coordinator() for rank 0",
      );
    }
    checkWorldSize(worldSize);
    if (rank >= worldSize) {
      throw new TransportError(
        `invalid worker rank ${rank} in a world of ${worldSize}`,
      );
    }
    const connection = await dial(address, rank, timeout);
    return new Transport(rank, worldSize, [connection], timeout);
  }

  /** Resolves to a coordinator and a worker that are connected to each other. */
  static async loopbackPair({ timeout } = {}) {
    const acceptor = new Acceptor(2);
    await acceptor.listen("127.0.0.1:0");
    let worker;
    try {
      const address = `127.0.0.1:${acceptor.port}`;
      worker = await Transport.worker(address, 1, 2, { timeout });
      return [
        new Transport(0, 2, await acceptor.admit(timeout), timeout),
        worker,
      ];
    } catch (error) {
      acceptor.close();
      await worker?.close();
      throw error;
    }
  }

  constructor(rank, worldSize, connections, timeout) {
    this.rank = rank;
    this.worldSize = worldSize;
    this.#timeout = timeout;
    this.#peers = connections.map((connection, index) => ({
      connection,
      rank: rank === 0 ? index + 1 : 0,
    }));
  }

  async send(index, values) {
    const peer = this.#peerAt(index);
    checkLength(values.length);
    await this.#call(() => write([peer], values));
  }

  async recv(index) {
    const peer = this.#peerAt(index);
    const [values] = await this.#call(() => read([peer], checkLength));
    return values;
  }

  /** Replaces `buffer` with its sum over all ranks. A failure leaves it unchanged. */
  async allreduceSum(buffer) {
    checkLength(buffer.length);
    const sameLength = (count) => {
      if (count === buffer.length) return;
      throw new TransportError(
        `allreduce length mismatch: expected ${buffer.length}, got ${count}`,
      );
    };
    const result = await this.#call(async () => {
      if (this.rank !== 0) {
        await write(this.#peers, buffer);
        return (await read(this.#peers, sameLength))[0];
      }
      const sum = buffer.slice();
      for (const values of await read(this.#peers, sameLength))
        add(sum, values);
      await write(this.#peers, sum);
      return sum;
    });
    buffer.set(result);
  }

  async close(reason) {
    this.#closed = true;
    await Promise.all(this.#peers.map((peer) => peer.connection.close(reason)));
  }

  #peerAt(index) {
    if (index in this.#peers) return this.#peers[index];
    throw new TransportError(
      `peer index ${index} out of range (have ${this.#peers.length} peers)`,
    );
  }

  async #call(work) {
    if (this.#closed) throw new TransportError("the transport is closed");
    const expire = () => this.close(new Error("timed out"));
    try {
      return await withDeadline(this.#timeout, expire, work);
    } catch (error) {
      await this.close();
      throw error;
    }
  }
}

/** Wraps a transport for training code, which needs only the all-reduce. */
export class Aggregator {
  #transport;

  constructor(transport) {
    this.#transport = transport;
  }

  aggregate(gradients) {
    return this.#transport.allreduceSum(gradients);
  }
}

function checkWorldSize(worldSize) {
  if (worldSize <= 0) throw new TransportError("world_size must be > 0");
  if (worldSize > MAX_WORLD_SIZE) {
    throw new TransportError(
      `world_size ${worldSize} is over the limit of ${MAX_WORLD_SIZE}`,
    );
  }
}

function checkLength(count) {
  if (count > MAX_ELEMENTS) {
    throw new TransportError(
      `a frame of ${count} elements is over the limit of ${MAX_ELEMENTS}`,
    );
  }
}

// Adding as doubles and then rounding gives exactly the float32 sum.
function add(sum, values) {
  for (let i = 0; i < sum.length; i++) sum[i] += values[i];
}

// Serves all the peers at once, so that a dead peer is noticed while another is silent.
function withEach(peers, step) {
  return Promise.all(
    peers.map(({ connection, rank }) =>
      step(connection).catch((cause) => {
        throw new TransportError(`rank ${rank}: ${cause.message}`, { cause });
      }),
    ),
  );
}

// Values are copied as bytes, because converting to a number would alter a signalling NaN.
function write(peers, values) {
  const frame = Buffer.allocUnsafe(4 + values.byteLength);
  frame.writeUInt32LE(values.length);
  frame.set(
    Buffer.from(values.buffer, values.byteOffset, values.byteLength),
    4,
  );
  if (BIG_ENDIAN) frame.subarray(4).swap32();
  return withEach(peers, (connection) => connection.write(frame));
}

function read(peers, checkCount) {
  return withEach(peers, async (connection) => {
    const count = await connection.readUint32();
    checkCount(count);
    const values = new Float32Array(count);
    const bytes = await connection.read(Buffer.from(values.buffer));
    if (BIG_ENDIAN) bytes.swap32();
    return values;
  });
}
