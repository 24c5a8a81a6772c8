"""The reasons why a capture may give no verdict, each with a hint.

In these messages, "it" is the capture, whose name the command prints before them.
"""

from conformance.model.errors import NoVerdictError
from conformance.network.capture.layers import Layers
from conformance.network.capture.segments import Flow, source_of
from conformance.reports.capture import ranks_in_words

SORT = "its packets are not in the order of time, so sort them: reordercap CAPTURE sorted.pcapng"

_GIVE_PORT = "give --port with the coordinator's port"
_CHECK_PORT = f"check the port in the capture's filter, or {_GIVE_PORT}"
_WHOLE_PACKETS = "capture whole packets: give tcpdump -s 0, or clear Wireshark's snaplen"
_BOTH_DIRECTIONS = "filter with `tcp port N`, without src or dst"
_ALL_FILES = "join all the files of a rotation: mergecap -w all.pcapng FILE..."
_ONE_CLOCK = (
    "capture on the coordinator's machine alone, or shift one machine's file with"
    " `editcap -t SECONDS` before mergecap"
)
_LARGEST_IP_PACKET = 2**16 - 1


def cut_headers() -> NoVerdictError:
    cause = "the snap length is too short: packets end inside their headers"
    return NoVerdictError(cause, _WHOLE_PACKETS)


def cut_segment(kept: int, size: int) -> NoVerdictError:
    cause = f"the snap length is too short: it has {kept:,} of the {size:,} bytes of a segment"
    if size <= _LARGEST_IP_PACKET:
        return NoVerdictError(cause, _WHOLE_PACKETS)
    limits = " ".join(f"{name}_max_size 65536" for name in ("gso", "gro", "gso_ipv4", "gro_ipv4"))
    hint = f"{_WHOLE_PACKETS}; if they are still cut, turn BIG TCP off: ip link set DEVICE {limits}"
    return NoVerdictError(f"{cause} of BIG TCP", hint)


def mid_stream(port: int | None = None) -> NoVerdictError:
    where = f"a connection on port {port}" if port else "its connections"
    cause = f"it starts in mid-stream, after {where} began, so where frames start is unknown"
    return NoVerdictError(cause, f"start the capture before the programs, and {_ALL_FILES}")


def lost_packets(flow: Flow, offset: int, layers: Layers) -> NoVerdictError:
    cause = f"it lacks packets from {source_of(flow)}, after {offset:,} bytes of that stream"
    if layers.lacks_fragments:
        hint = "a filter on ports drops IP fragments, so filter with `host ADDRESS`"
        return NoVerdictError(f"{cause}, and has incomplete IP fragments", hint)
    larger = "if packets were dropped, give tcpdump -B 262144, or dumpcap -B 256 -C 256000000"
    return NoVerdictError(cause, f"{larger}; {_BOTH_DIRECTIONS}; {_ALL_FILES}")


def one_direction(flow: Flow) -> NoVerdictError:
    return NoVerdictError(f"it has no packets from {source_of(flow)}", _BOTH_DIRECTIONS)


def unknown_link(link: int) -> NoVerdictError:
    cause = f"its link type, {link}, is not one that can be read"
    return NoVerdictError(cause, "capture on Ethernet, on loopback, or with -i any")


def encrypted(tunnel: str) -> NoVerdictError:
    cause = f"it shows no workers, and has an encrypted tunnel ({tunnel}) that may hide them"
    return NoVerdictError(cause, "capture inside the tunnel: tcpdump -i any tcp port N")


def nothing(port: int | None, *, has_packets: bool) -> NoVerdictError:
    what = "no TCP connection" + (f" to port {port}" if port else "")
    hint = (
        "check the interface and the port; within one machine, the interface is lo or lo0;"
        " `tcp port N` misses the traffic in a tunnel unless you capture with -i any"
    )
    return NoVerdictError(f"it holds {what if has_packets else 'no packets'}", hint)


def all_refused(ports: str) -> NoVerdictError:
    cause = f"every connection to port {ports} was refused"
    return NoVerdictError(cause, "the coordinator was not listening there, or not yet")


def no_rank(ports: str) -> NoVerdictError:
    return NoVerdictError(f"no connection to port {ports} starts with a worker's rank", _CHECK_PORT)


def beside_others(doubt: NoVerdictError) -> NoVerdictError:
    """Return the doubt with a hint to use --port, for traffic that may belong to no world."""
    return NoVerdictError(doubt.cause, f"{doubt.hint}; or leave it out: {_GIVE_PORT}")


def maybe_coordinator(port: int) -> NoVerdictError:
    cause = f"port {port} has what may be a worker's rank, and no frame after it"
    return NoVerdictError(
        cause, f"--port {port} judges that port, and any other --port leaves it out"
    )


def other_protocol(ports: str) -> NoVerdictError:
    cause = f"what looks like a rank on port {ports} is probably another protocol"
    return NoVerdictError(cause, _CHECK_PORT)


def split_world(ranks: list[int], ports: tuple[int, int], *, is_in_order: bool) -> NoVerdictError:
    cause = f"{ranks_in_words(ranks)} on port {ports[1]} may belong to the previous world"
    if ports[0] != ports[1]:
        hint = "capture on the coordinator's own interface, behind any NAT"
        return NoVerdictError(f"{cause}, whose port {ports[0]} NAT may have changed", hint)
    if not is_in_order:
        return NoVerdictError(f"{cause}, which comes earlier in the file")
    why = "but joined too late: either the capture has two clocks, or rank 0 did not wait"
    return NoVerdictError(f"{cause}, {why}", _ONE_CLOCK)


def early_answer(port: int, number: int, rank: int) -> NoVerdictError:
    cause = (
        f"round {number} on port {port} was answered before rank {rank} sent its frame: the"
        " capture has two clocks, or the frames are messages, or rank 0 did not wait"
    )
    return NoVerdictError(cause, f"{_ONE_CLOCK}; `probe` tests whether a coordinator waits")


def warning(port: int, text: str) -> NoVerdictError:
    hint = "a correct program can cause that too, so `probe` each one; --strict makes it a failure"
    return NoVerdictError(f"the world on port {port} has a warning: {text}", hint)


def unfinished(where: str, awaited: str) -> NoVerdictError:
    cause = f"the capture ends during {where}, which waits for {awaited}"
    hint = f"unless the job hung there, capture until the programs have ended, and {_ALL_FILES}"
    return NoVerdictError(cause, hint)


def failed_layout(port: int, number: int) -> NoVerdictError:
    cause = f"check_layout failed in round {number} on port {port}"
    return NoVerdictError(cause, "the ranks' own errors say how their gradients differ")


def no_round(port: int) -> NoVerdictError:
    cause = f"a world on port {port} joined, and finished no round"
    return NoVerdictError(cause, "unless the job failed there, capture until its first round ends")


def reset(port: int, rank: int) -> NoVerdictError:
    cause = f"rank {rank} on port {port} reset its connection, which can discard a result"
    return NoVerdictError(cause, "see whether it crashed, or closed with bytes unread")
