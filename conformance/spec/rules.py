"""Every rule, once. Ids are public and are never renamed."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["must", "should"]

MAX_WORLD_SIZE = 300
MAX_ELEMENTS = 2**22


@dataclass(frozen=True)
class Rule:
    id: str
    level: Level
    text: str

    @property
    def group(self) -> str:
        return self.id.partition(".")[0]


_MUST = {
    "frame.count-little-endian": "A frame starts with its element count, a little-endian u32.",
    "frame.values-little-endian": "The values follow in order, each a little-endian float32.",
    "frame.empty": "An empty array is a frame of its own: a count of 0 and nothing more.",
    "frame.bits-preserved": (
        "send and recv keep every bit of -0, subnormals, infinities and quiet NaNs."
    ),
    "frame.any-length": "Frames of any length, and any content, travel whole and in order.",
    "frame.no-extra-bytes": (
        "Only the rank and frames are ever written, even after an error or at close."
    ),
    "join.rank-little-endian": "A worker connects once and writes its rank, a little-endian u32.",
    "join.no-answer": (
        "The coordinator does not acknowledge a rank, and a worker does not wait for it to."
    ),
    "join.waits-for-all": "The coordinator's join returns once every worker has announced itself.",
    "join.world-size-positive": "A world size of 0 is an error.",
    "join.worker-rank-positive": "A worker rank of 0 is an error, before any connect.",
    "join.rank-in-range": (
        "An announced rank of 0, `world_size` or `world_size + 1` ends the join with an error."
    ),
    "join.bad-announcement": (
        "A connection that sends a rank far out of range, or fewer than four bytes, is never "
        "counted as a worker."
    ),
    "join.nobody-listening": "A worker never reports success while nobody listens.",
    "join.starts-afresh": "A new transport keeps no state from an earlier one in the same process.",
    "peer.index-follows-rank": (
        "At the coordinator, peer index i is rank i+1, whatever the order of connecting."
    ),
    "peer.index-in-range": (
        "A peer index out of range is an error; nothing is written and the transport stays usable."
    ),
    "peer.independent": "A call on one peer neither waits for another peer nor touches its frames.",
    "info.rank": "Every rank knows its rank.",
    "info.world-size": (
        "The coordinator reports the world size; a worker reports the true size, unknown, or 2."
    ),
    "allreduce.star": (
        "Each worker sends one frame and reads one, and every rank ends with the same sum."
    ),
    "allreduce.empty": "An all-reduce of no elements still exchanges frames.",
    "allreduce.world-of-one": "In a world of 1 an all-reduce changes nothing.",
    "allreduce.any-length": "An all-reduce sums every element, whatever the length.",
    "allreduce.any-sequence": (
        "All-reduces of changing lengths, sends and receives may follow in any order."
    ),
    "allreduce.real-processes": "When every rank is a real process, each gets the exact sum.",
    "sum.rank-order": "The sum is in rank order, ((r0 + r1) + r2) + ..., however frames arrive.",
    "sum.float32": "Each addition is IEEE 754 float32, rounded to nearest, ties to even.",
    "sum.signed-zero": "Zeros keep the sign that IEEE 754 gives them: -0 + -0 is -0.",
    "sum.subnormals": "Subnormal inputs and results are kept.",
    "sum.non-finite": (
        "Overflow gives infinity; infinities and NaNs propagate; a NaN result may be any NaN."
    ),
    "mismatch.is-an-error": (
        "In an all-reduce, a frame of another length is an error on the side that receives it."
    ),
    "mismatch.no-result": (
        "If a worker's values are missing from a round, no worker receives a result."
    ),
    "failure.buffer-unchanged": "A failed all-reduce leaves the caller's buffer unchanged.",
    "failure.end-of-stream": "A stream that ends before or inside a frame is an error.",
    "failure.dead-peer": "Writing to a dead peer never kills the process.",
    "failure.huge-count": (
        "A call that reads a huge count without its values never succeeds; the process may abort."
    ),
    "stream.split": "A rank or a frame may arrive in any pieces, with pauses between them.",
    "stream.coalesced": "A rank and several frames may arrive in one piece.",
    "stream.queued-before-close": "Frames written before a close are still delivered.",
    "stream.slow-reader": "Frames reach a slow reader whole and unchanged.",
    "stream.write-before-read": (
        "A worker may write its whole frame before it reads a byte of the result."
    ),
    "range.world-size": f"Worlds of up to {MAX_WORLD_SIZE} ranks work.",
    "range.frame-size": "Frames of up to 2^22 elements work.",
    "stream.combined": (
        "Any call works when splits, coalesced writes, a slow reader and an earlier error coincide."
    ),
    "time.idle": "An idle transport writes nothing, loses nothing, and works afterwards.",
    "time.long-wait": (
        "A call that waits long ends in the right result, or in a clean error at its deadline."
    ),
    "time.old-connection": "A call that does not itself wait works on a connection of any age.",
    "history.long-life": "Any number of calls, bytes and joins may follow one another.",
    "history.backlog": "Any number of unread frames, on one peer or many, are delivered in order.",
    "process.no-checker-report": (
        "No sanitizer, race detector or valgrind that watches the port reports a fault."
    ),
}

_SHOULD = {
    "frame.signalling-nan": "send and recv keep every bit of signalling NaNs.",
    "join.duplicate-rank": (
        "Two workers that announce the same rank are never both counted towards the world size."
    ),
    "join.strays-ignored": (
        "A health probe, another protocol or a silent connection neither ends nor blocks the join."
    ),
    "join.failure-releases-workers": "A failed join closes the connections that it had accepted.",
    "peer.outlives-others": "A send or recv on one peer works when another peer's connection ends.",
    "info.worker-world-size": "A worker reports the true world size, or that it is unknown.",
    "allreduce.aggregator": "The aggregator wrapper all-reduces as the transport does.",
    "allreduce.loopback-pair": "The loopback pair is a working world of 2.",
    "mismatch.no-stale-round": "After a mismatch, the next all-reduce fails or is right.",
    "failure.others-told": "When a round fails at the coordinator, the other workers learn of it.",
    "failure.noticed-promptly": (
        "The coordinator notices a dead worker even while it waits for another."
    ),
    "failure.write-reported": "Sends to a dead peer end in an error.",
    "stream.half-close": "A peer that has shut down its sending side still receives frames.",
    "stream.close-ends-it": "Closing the transport closes every connection.",
    "stream.close-over-unread": (
        "Frames sent before a close are delivered, even if frames that have arrived were not read."
    ),
    "address.ipv6": "A bracketed IPv6 address works.",
    "address.localhost": (
        "A worker tries each address of `localhost`, and a coordinator binds at least one."
    ),
    "address.rebind": "A port can be bound again straight after a close.",
    "address.bind-as-asked": "The coordinator listens only on the address that it was given.",
    "deadline.join": "A join that cannot finish ends in an error at the deadline.",
    "deadline.call": "The deadline applies to the whole call, even if bytes keep arriving.",
    "deadline.default": "Unless a deadline is set, a join or a call waits for at least 10 seconds.",
    "limit.huge-count": (
        "A huge count without its values is an error, and no memory is allocated for it."
    ),
    "limit.rank": "A rank that does not fit in a u32 is an error.",
    "limit.world-size": "A world size above 2^32, such as 2^40, is an error.",
    "message.original-wording": (
        "Each error message contains the original's message for that error."
    ),
    "message.names-the-rank": "The coordinator's error names the rank that is at fault.",
    "process.stop-and-continue": "A rank that is stopped and continued while it waits carries on.",
    "process.many-descriptors": "A process that already has 1,100 descriptors open works.",
    "process.clean-exit": "The adapter exits with status 0 at the end of its input.",
    "growth.over-calls": "Descriptors, threads and memory do not grow with the number of calls.",
    "growth.over-joins": "A closed or failed transport leaves no descriptors, threads or memory.",
}

_LEVELS: dict[Level, dict[str, str]] = {"must": _MUST, "should": _SHOULD}
_ALL = [Rule(id_, level, text) for level, texts in _LEVELS.items() for id_, text in texts.items()]

GROUPS = list(dict.fromkeys(rule.group for rule in _ALL))
RULES = {rule.id: rule for rule in sorted(_ALL, key=lambda rule: GROUPS.index(rule.group))}
