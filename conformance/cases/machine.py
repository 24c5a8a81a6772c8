"""A stateful machine: any sequence of send, recv and all-reduce, against a model of the queues."""

from collections import deque

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from conformance.harness.generation import Search, arrays, spell
from conformance.harness.scripted_world import ScriptedWorld
from conformance.spec.arrays import Bits

_ARRAYS = st.integers(0, 6).flatmap(arrays)
_PEERS = st.integers(0, 2)


class Conversation(RuleBasedStateMachine):
    """The model is, for each peer, the frames that it has written and that nobody has read."""

    scripted: ScriptedWorld

    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search
        self.unread: list[deque[Bits]] = []
        search.begin_example()

    @initialize(order=st.integers(2, 4).flatmap(lambda size: st.permutations(range(1, size))))
    def join(self, order: list[int]) -> None:
        self.search.note(f"join in the order {order}")
        with self.search.step():
            self.scripted = ScriptedWorld.join(self.search.world, len(order) + 1, order=order)
        self.unread = [deque() for _ in self.scripted.peers]

    @rule(peer=_PEERS, values=_ARRAYS)
    def send(self, peer: int, values: Bits) -> None:
        peer %= len(self.unread)
        self.search.note(f"send {peer} {spell(values)}")
        with self.search.step():
            self.scripted.check_send(values, peer)

    @rule(peer=_PEERS, values=_ARRAYS)
    def peer_writes(self, peer: int, values: Bits) -> None:
        peer %= len(self.unread)
        self.search.note(f"peer {peer} writes {spell(values)}")
        self.scripted.peers[peer].send_frame(values)
        self.unread[peer].append(values)

    @precondition(lambda self: any(self.unread))
    @rule(choice=_PEERS)
    def recv(self, choice: int) -> None:
        waiting = [peer for peer, frames in enumerate(self.unread) if frames]
        self._receive(waiting[choice % len(waiting)])

    @rule(beyond=st.integers(0, 3))
    def recv_from_nobody(self, beyond: int) -> None:
        index = len(self.unread) + beyond
        self.search.note(f"recv {index}")
        with self.search.step():
            self.scripted.rank.recv(index).expect_error()

    @rule(length=st.integers(0, 6), data=st.data())
    def allreduce(self, length: int, data: st.DataObject) -> None:
        """The peers' frames for the round queue up behind whatever they wrote before."""
        inputs = [data.draw(arrays(length)) for _ in range(len(self.unread) + 1)]
        self.search.note(f"peers write for allreduce {' '.join(map(spell, inputs))}")
        for peer, values in enumerate(self.scripted.due(inputs)):
            self.scripted.peers[peer].send_frame(values)
            while self.unread[peer]:
                self._receive(peer)
        self.search.note("allreduce")
        with self.search.step():
            self.scripted.start_allreduce(inputs).expect_sum()

    def _receive(self, peer: int) -> None:
        self.search.note(f"recv {peer}")
        with self.search.step():
            self.scripted.rank.recv(peer).expect_values(self.unread[peer].popleft())
