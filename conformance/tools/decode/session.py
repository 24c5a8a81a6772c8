"""Decodes a capture file into a run: chooses the ports to judge, and reaches the verdict."""

import io
import math
from collections.abc import Callable
from itertools import pairwise

from conformance.model.capture import Capture
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.network.capture.compression import unpacked
from conformance.network.capture.layers import Layers
from conformance.network.capture.packets import CaptureFile, require_within_limit
from conformance.network.capture.segments import plain_segment
from conformance.reports.capture import first_few
from conformance.spec.rules import RULES
from conformance.tools.decode import doubts
from conformance.tools.decode.connections import Connections
from conformance.tools.decode.findings import Finding, case_of
from conformance.tools.decode.port import Port, Sign
from conformance.tools.decode.world import CaptureEnd

_BYTES_PER_STEP = 2**22
# Timestamps may be this far out of order when two processors handle packets at once.
_JITTER_SECONDS = 1e-3
_NO_SUM = "rank 0's own values are never on the wire"
_UNSEEN = "this capture does not show it"
# These rules pass only if there is no certain fault, since what looks like frames after a fault may
# be misaligned bytes.
_FRAMING_RULES = ("frame.count-little-endian", "frame.no-extra-bytes")


class Decoding:
    def __init__(self, run: Run, port: int | None) -> None:
        self._run, self._port = run, port
        self._layers = Layers()
        self._connections = Connections(port, self._layers)
        self._packets = 0
        self._is_in_order = True
        # The reasons why the capture cannot pass. The first is the likeliest cause of the others.
        self._doubts: list[NoVerdictError] = []

    def read(
        self, file: io.BufferedReader, on_progress: Callable[[int], None] = lambda _: None
    ) -> None:
        """Add the results to the run. Raise NoVerdictError if it can neither fail nor pass.

        `on_progress` is told how many bytes have been read, after any decompression.
        """
        capture = CaptureFile(unpacked(file))
        duration = self._follow(capture, on_progress)
        self._connections.finish()
        if capture.is_cut_short:
            self._run.remarks.append("the file ends inside a packet, as when tcpdump is killed")
        ports = list(self._connections.ports.values())
        splits = self._splits(ports)
        end = CaptureEnd(duration, capture.is_cut_short, self._is_in_order)
        for port in ports:
            for world in port.worlds:
                world.finish(end, self._lack_on(port) or splits.get(port.number))
        if coordinators := self._coordinators(ports):
            self._judge(coordinators)
        else:
            self._doubts.append(self._why_nothing(ports))
        self._conclude()

    def _follow(self, capture: CaptureFile, on_progress: Callable[[int], None]) -> float:
        """Pass each packet's TCP segment to the connections. Return the last packet's time."""
        add, next_step = self._connections.add, _BYTES_PER_STEP
        count, origin, time, is_timed = 0, None, 0.0, True
        for count, (stamp, link, data, size) in enumerate(capture, 1):  # noqa: B007 - used below
            if stamp is None:
                # Each untimed packet gets a slightly later time, to keep the order of endings.
                time, is_timed = math.nextafter(time, math.inf), False
            elif origin is None:
                origin = stamp - time
            else:
                if stamp - origin < time - _JITTER_SECONDS:
                    self._is_in_order = False
                time = stamp - origin
            if segment := (
                plain_segment(link, data)
                or self._layers.segment_in(link, data, max(0, size - len(data)))
            ):
                add(segment, time)
            if capture.position > next_step:
                next_step = capture.position + _BYTES_PER_STEP
                require_within_limit(capture.position)
                on_progress(capture.position)
        if not is_timed:
            self._run.remarks.append("some packets have no time, so the times shown are not exact")
        self._packets = count
        return time

    def _lack_on(self, port: Port) -> NoVerdictError | None:
        """Return a doubt if the capture lacks some of this port's traffic."""
        if self._layers.has_cut_headers:
            return doubts.cut_headers()
        if port.number in self._connections.already_open:
            return port.problem or doubts.mid_stream(port.number)
        return port.problem

    def _splits(self, ports: list[Port]) -> dict[int, NoVerdictError]:
        """Return a doubt for each port on which one world may have been mistaken for two.

        Two worlds are suspected if they share no rank, since each complete world has a rank 1.
        """
        worlds = [world for port in ports for world in port.worlds]
        worlds.sort(key=lambda world: world.workers[0].joined)
        neighbours = [pair for port in ports for pair in pairwise(port.worlds)]
        neighbours += [
            (first, second)
            for first, second in pairwise(worlds)
            if first.first_answer and first.first_answer == second.first_answer
        ]
        splits: dict[int, NoVerdictError] = {}
        for first, second in neighbours:
            ranks = sorted(worker.rank for worker in second.workers)
            if not (any(map(first.worker_of, ranks)) or first.has_duplicate):
                numbers = first.shown.port, second.shown.port
                doubt = doubts.split_world(ranks, numbers, is_in_order=self._is_in_order)
                for number in numbers:
                    splits.setdefault(number, doubt)
        return splits

    def _coordinators(self, ports: list[Port]) -> list[Port]:
        """Return the ports to judge. Add a doubt or a remark for each port with weaker signs."""
        if self._port:
            return [port for port in ports if port.worlds or port.findings]
        signs = {port: port.sign() for port in ports}
        best = max([Sign.RANK, *signs.values()])
        found = [port for port in ports if signs[port] == best and (port.worlds or port.findings)]
        if not found:
            return []
        if number := self._connections.open_with_frames:
            self._doubts.append(doubts.beside_others(doubts.mid_stream(number)))
        for port in ports:
            if signs[port] and port not in found:
                problem = port.problem and doubts.beside_others(port.problem)
                self._doubts.append(problem or doubts.maybe_coordinator(port.number))
            elif not signs[port] and (port.worlds or port.findings):
                self._run.remarks.append(
                    f"port {port.number} is left out, since no frame followed what may be a rank;"
                    f" --port {port.number} judges it"
                )
        return found

    def _why_nothing(self, ports: list[Port]) -> NoVerdictError:
        """Return the likeliest reason why the capture shows no coordinator."""
        connections, layers = self._connections, self._layers
        if layers.has_cut_headers:
            return doubts.cut_headers()
        if problem := next((port.problem for port in ports if port.problem), None):
            return problem
        if connections.already_open and self._port in (None, *connections.already_open):
            return doubts.mid_stream(self._port)
        if layers.unknown_link is not None:
            return doubts.unknown_link(layers.unknown_link)
        if connections.refused and not any(port.strays for port in ports):
            return doubts.all_refused(first_few(sorted(connections.refused)))
        if layers.encrypted_tunnel:
            return doubts.encrypted(layers.encrypted_tunnel)
        if similar := sorted(port.number for port in ports if port.worlds or port.findings):
            return doubts.other_protocol(first_few(similar))
        if ports:
            return doubts.no_rank(first_few(sorted(port.number for port in ports)))
        return doubts.nothing(self._port, has_packets=self._packets > 0)

    def _judge(self, ports: list[Port]) -> None:
        run = self._run
        worlds = [world for port in ports for world in port.worlds]
        findings = [(finding, port.number) for port in ports for finding in port.findings]
        findings += [(finding, world.shown.port) for world in worlds for finding in world.findings]
        self._note_unread(ports)
        self._doubts[:0] = self._doubts_of(ports)
        run.capture = Capture(self._packets, [world.shown for world in worlds])
        run.results += _first_of_each_rule(findings)
        failed = {result.case.rule.id for result in run.results}
        has_frames = any(worker.sends.frame_count for world in worlds for worker in world.workers)
        is_in_step = not any(finding.is_certain for finding, _ in findings)
        passed = ["join.rank-little-endian"] if worlds else []
        if has_frames and is_in_step:
            passed += _FRAMING_RULES
        if not findings and not self._doubts:
            passed.append("allreduce.star")
        run.results += [CaseResult(case_of(rule), "pass") for rule in passed if rule not in failed]
        run.leave_unjudged({rule: _NO_SUM for rule in RULES if rule.startswith("sum.")}, _UNSEEN)

    def _note_unread(self, ports: list[Port]) -> None:
        remarks, link = self._run.remarks, self._layers.unknown_link
        if self._connections.already_open and self._port is None:
            remarks.append("connections that began before the capture are left out")
        if link is not None:
            remarks.append(f"the packets of link type {link} cannot be read, and are left out")
        for port in ports:
            remarks += [remark for world in port.worlds for remark in world.remarks]
            if port.strays:
                count = f"{port.strays} of the connections to port {port.number}"
                remarks.append(f"{count} announced no rank, and are left out")

    def _doubts_of(self, ports: list[Port]) -> list[NoVerdictError]:
        found = [lack for port in ports if (lack := self._lack_on(port))]
        for port in ports:
            uncertain = [finding for finding in port.findings if not finding.is_certain]
            found += [doubts.warning(port.number, finding.title) for finding in uncertain]
            found += [world.doubt for world in port.worlds if world.doubt]
        return found

    def _conclude(self) -> None:
        """Raise the first doubt, unless the run has failed. The other doubts become remarks."""
        run = self._run
        causes = list(dict.fromkeys(doubt.cause for doubt in self._doubts))
        if run.verdict == "fail" or not causes:
            run.remarks += causes
            return
        run.remarks += causes[1:]
        hints = ["" if self._is_in_order else doubts.SORT, self._doubts[0].hint]
        raise NoVerdictError(causes[0], "; ".join(filter(None, hints)))


def _first_of_each_rule(findings: list[tuple[Finding, int]]) -> list[CaseResult]:
    """Return a result for each rule: its first certain fault, or else its first warning.

    Each finding is paired with its port's number.
    """
    chosen: dict[str, tuple[Finding, int]] = {}
    for finding, port in sorted(findings, key=lambda pair: (not pair[0].is_certain, pair[0].time)):
        chosen.setdefault(finding.rule.id, (finding, port))
    in_order = sorted(chosen.values(), key=lambda pair: pair[0].time)
    return [finding.as_result(port) for finding, port in in_order]
