"""The adapter of the reference transport: the one module of the suite that imports it."""

import sys

import tcpreduce
from conformance.implementations.serving import Floats, ServedTransport, Server
from tcpreduce import TcpTransport


class Reference:
    name = "tcpreduce"
    error: type[Exception] = tcpreduce.TransportError

    def coordinator(self, address: str, size: int, timeout: float | None) -> ServedTransport:
        if timeout is None:
            return TcpTransport.coordinator(address, size)
        return TcpTransport.coordinator(address, size, join_timeout=timeout, timeout=timeout)

    def worker(self, address: str, rank: int, size: int, timeout: float | None) -> ServedTransport:
        if timeout is None:
            return TcpTransport.worker(address, rank, size)
        return TcpTransport.worker(address, rank, size, join_timeout=timeout, timeout=timeout)

    def pair(self) -> tuple[ServedTransport, ServedTransport]:
        return tcpreduce.loopback_pair()

    def aggregate(self, transport: ServedTransport, data: Floats) -> None:
        assert isinstance(transport, TcpTransport)
        tcpreduce.TcpAllReduceAggregator(transport).allreduce_sum(data)


def main(arguments: list[str]) -> None:
    Server(Reference()).serve()


if __name__ == "__main__":
    main(sys.argv[1:])
