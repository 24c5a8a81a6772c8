"""The adapter of the reference transport. No other adapter imports `tcpreduce`."""

import sys
from typing import Any

import tcpreduce
from conformance.implementations.serving import Floats, ServedTransport, Server
from tcpreduce import TcpTransport


class Reference:
    name = "tcpreduce"
    error: type[Exception] = tcpreduce.TransportError

    def coordinator(self, address: str, size: int, timeout: float | None) -> ServedTransport:
        return TcpTransport.coordinator(address, size, **_deadlines(timeout))

    def worker(self, address: str, rank: int, size: int, timeout: float | None) -> ServedTransport:
        return TcpTransport.worker(address, rank, size, **_deadlines(timeout))

    def pair(self) -> tuple[ServedTransport, ServedTransport]:
        return tcpreduce.loopback_pair()

    def aggregate(self, transport: ServedTransport, data: Floats) -> None:
        assert isinstance(transport, TcpTransport)
        tcpreduce.TcpAllReduceAggregator(transport).allreduce_sum(data)


def _deadlines(timeout: float | None) -> dict[str, Any]:
    # Passing None would turn the default deadlines off.
    return {} if timeout is None else {"join_timeout": timeout, "timeout": timeout}


def main(arguments: list[str]) -> None:
    Server(Reference()).serve()


if __name__ == "__main__":
    main(sys.argv[1:])
