// The adapter through which the tcpreduce conformance suite calls the transport. It reads one
// request per line from standard input, and writes one reply per line to standard output.

import { endianness } from "node:os";
import { createInterface } from "node:readline";

import { Aggregator, Transport, TransportError } from "./transport.mjs";

class Unsupported extends Error {}

const options = {};
let transport = null;
let buffer = new Float32Array();

const requests = {
  hello: () => "1 JavaScript port",
  timeout(milliseconds) {
    options.timeout = integer(milliseconds);
  },
  async coordinator(address, size) {
    transport = await Transport.coordinator(address, integer(size), options);
  },
  async worker(address, ...numbers) {
    const [rank, size] = numbers.map(integer);
    transport = await Transport.worker(address, rank, size, options);
  },
  info: () => `${transport.rank} ${transport.worldSize}`,
  async send(peer, word) {
    const values = parse(word);
    await transport.send(integer(peer), values);
    // Overwriting the array exposes a send that still uses it after returning.
    values.fill(-1);
  },
  recv: async (peer) => spell(await transport.recv(integer(peer))),
  async allreduce(word) {
    buffer = parse(word);
    await transport.allreduceSum(buffer);
    return spell(buffer);
  },
  async aggregate(word) {
    buffer = parse(word);
    await new Aggregator(transport).aggregate(buffer);
    return spell(buffer);
  },
  buffer: () => spell(buffer),
  async close() {
    await transport?.close();
    transport = null;
  },
  async pair(...words) {
    const arrays = words.map(parse);
    const ends = await Transport.loopbackPair(options);
    try {
      await Promise.all(ends.map((end, i) => end.allreduceSum(arrays[i])));
    } finally {
      for (const end of ends) await end.close();
    }
    return arrays.map(spell).join(" ");
  },
  async bench(...numbers) {
    const [count, rounds] = numbers.map(integer);
    const values = new Float32Array(count);
    await transport.allreduceSum(values);
    const start = process.hrtime.bigint();
    for (let round = 0; round < rounds; round++) {
      await transport.allreduceSum(values);
    }
    const nanoseconds = process.hrtime.bigint() - start;
    for (let i = 0; i < count; i++) values[i] = (i % 251) + transport.rank;
    await transport.allreduceSum(values);
    return `${nanoseconds} ${values.reduce((sum, value) => sum + value, 0)}`;
  },
};

function integer(word) {
  const value = Number(word);
  if (!Number.isSafeInteger(value)) throw new Unsupported();
  return value;
}

// Values are copied as bytes, because converting to a number would alter a signalling NaN.
function parse(word) {
  const values = new Float32Array(word === "-" ? 0 : word.length / 8);
  const bytes = Buffer.from(values.buffer);
  bytes.write(word, "hex");
  if (endianness() === "LE") bytes.swap32();
  return values;
}

function spell(values) {
  const bytes = Buffer.copyBytesFrom(values);
  if (endianness() === "LE") bytes.swap32();
  return bytes.toString("hex") || "-";
}

async function serve(name, ...words) {
  if (!Object.hasOwn(requests, name)) return "@unsupported";
  try {
    const results = await requests[name](...words);
    return results ? `@ok ${results}` : "@ok";
  } catch (error) {
    if (error instanceof Unsupported) return "@unsupported";
    if (!(error instanceof TransportError) || wrapsBug(error)) throw error;
    return `@error ${error.message}`;
  }
}

// A bug must end the process. As an error reply, it would pass the cases that expect one.
function wrapsBug({ cause }) {
  if (cause instanceof ReferenceError || cause instanceof TypeError)
    return true;
  return cause instanceof Error && wrapsBug(cause);
}

for await (const line of createInterface({ input: process.stdin })) {
  process.stdout.write(`${await serve(...line.split(" "))}\n`);
}
// An open socket would keep the process alive.
await requests.close();
