"""A variant of the reference's adapter whose `bench` times `allreduce_sum(data, out=data)`."""

from collections.abc import Callable

from conformance.implementations.reference import Reference
from conformance.implementations.serving import Floats, Server
from tcpreduce import TcpTransport


class OutServer(Server):
    def timed_allreduce(self) -> Callable[[Floats], None]:
        transport = self.transport
        assert isinstance(transport, TcpTransport)
        return lambda data: transport.allreduce_sum(data, out=data)


if __name__ == "__main__":
    OutServer(Reference()).serve()
