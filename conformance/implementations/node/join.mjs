// Makes a rank's connections, as the coordinator or as a worker.

import { lookup } from "node:dns/promises";
import { once } from "node:events";
import { connect, createServer } from "node:net";

import {
  Connection,
  SOCKET_OPTIONS,
  TransportError,
  withDeadline,
} from "./connection.mjs";

// The coordinator drops a connection that announces this rank or higher. The first four bytes of
// HTTP, of TLS and of a big-endian rank all decode to such a number.
const FIRST_STRAY_RANK = 2 ** 16;

async function endpointsOf(address) {
  const parts = /^(?:\[(.+)\]|([^:]+)):(\d+)$/.exec(address);
  if (!parts) throw new Error("the address is not HOST:PORT");
  const found = await lookup(parts[1] ?? parts[2], { all: true });
  const hosts = new Set(found.map((entry) => entry.address));
  return [...hosts].map((host) => ({ host, port: Number(parts[3]) }));
}

/** Connects to the first of the host's addresses that answers, and announces the rank. */
export async function dial(address, rank, timeout) {
  const announcement = Buffer.alloc(4);
  announcement.writeUInt32LE(rank);
  const expiry = new AbortController();
  const expire = () => expiry.abort(new Error("timed out"));
  try {
    return await withDeadline(timeout, expire, async () => {
      let failure;
      for (const endpoint of await endpointsOf(address)) {
        const socket = connect({ ...endpoint, ...SOCKET_OPTIONS });
        const connection = new Connection(socket);
        try {
          await once(socket, "connect", { signal: expiry.signal });
          await connection.write(announcement);
          return connection;
        } catch (error) {
          connection.close();
          failure = expiry.signal.reason ?? error;
        }
      }
      throw failure;
    });
  } catch (cause) {
    throw new TransportError(
      `worker rank ${rank} failed to connect to ${address}: ${cause.message}`,
      { cause },
    );
  }
}

/** Accepts the workers. It reads all connections at once, so a silent one cannot block the join. */
export class Acceptor {
  #servers = [];
  #connections = new Set();
  #workers;
  #vacancies;
  #outcome;
  #settle;

  constructor(worldSize) {
    this.#vacancies = worldSize - 1;
    this.#workers = new Array(this.#vacancies).fill(null);
    // On failure, this promise resolves to a message. A rejection before `admit` awaits it would
    // be unhandled, and would end the process.
    this.#outcome = new Promise((resolve) => (this.#settle = resolve));
    if (this.#vacancies === 0) this.#settle();
  }

  get port() {
    return this.#servers[0].address().port;
  }

  /** Binds every address of the host, since a worker may pick any of them. */
  async listen(address) {
    try {
      let failure;
      for (const endpoint of await endpointsOf(address)) {
        try {
          await this.#bind(endpoint);
        } catch (error) {
          if (error.code === "EADDRINUSE") throw error;
          // Ignore this if another address works: localhost may resolve to ::1 while IPv6 is off.
          failure = error;
        }
      }
      if (this.#servers.length === 0) throw failure;
    } catch (cause) {
      this.close();
      throw new TransportError(
        `coordinator failed to bind ${address}: ${cause.message}`,
        { cause },
      );
    }
  }

  /** Hands over the workers' connections in rank order, and closes the rest. */
  async admit(timeout) {
    const expire = () => {
      const missing = this.#workers.flatMap((it, i) => (it ? [] : i + 1));
      this.#settle(`timed out waiting for rank ${missing.join(", ")} to join`);
    };
    const failure = await withDeadline(timeout, expire, () => this.#outcome);
    if (!failure) {
      for (const worker of this.#workers) this.#connections.delete(worker);
    }
    this.close();
    if (failure) throw new TransportError(failure);
    return this.#workers;
  }

  close() {
    for (const server of this.#servers) server.close();
    for (const connection of this.#connections) connection.close();
  }

  async #bind(endpoint) {
    const server = createServer(SOCKET_OPTIONS, (socket) =>
      this.#greet(socket),
    );
    await once(server.listen(endpoint), "listening");
    server.on("error", (error) => this.#settle(error.message));
    this.#servers.push(server);
  }

  async #greet(socket) {
    const connection = new Connection(socket);
    this.#connections.add(connection);
    const rank = await connection.readUint32().catch(() => null);
    if (rank === null || rank >= FIRST_STRAY_RANK) {
      connection.close();
      this.#connections.delete(connection);
    } else if (rank === 0 || rank > this.#workers.length) {
      this.#settle(`invalid worker rank ${rank}`);
    } else if (this.#workers[rank - 1]) {
      this.#settle(`two workers announced rank ${rank}`);
    } else {
      this.#workers[rank - 1] = connection;
      if (--this.#vacancies === 0) this.#settle();
    }
  }
}
