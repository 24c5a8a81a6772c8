"""A stateful machine: any sequence of moves, against a model of the unread frames.

Hypothesis's own RuleBasedStateMachine picks its rules with the help of literals from whatever
modules are loaded, so one seed would not always give the same examples. This draws a list.
"""

from collections import deque
from dataclasses import replace
from itertools import chain
from operator import methodcaller

from hypothesis import strategies as st

from conformance.cases.coincidence import FACTORS, Coincidence, Play, join_after
from conformance.harness.generation import arrays
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.search import Search
from conformance.spec.arrays import Bits, spell

_MOST_PEERS = 3
_LENGTHS = st.integers(0, 6)
_ARRAYS = _LENGTHS.flatmap(arrays)
_PEERS = st.integers(0, _MOST_PEERS - 1)
_ROUNDS = _LENGTHS.flatmap(lambda length: st.tuples(*[arrays(length)] * (_MOST_PEERS + 1)))
_COINCIDENCES = st.builds(
    Coincidence, **{name: st.sampled_from(values) for name, values in FACTORS.items()}
)


def _move(name: str, *arguments: st.SearchStrategy[object]) -> st.SearchStrategy[methodcaller]:
    return st.tuples(*arguments).map(lambda drawn: methodcaller(name, *drawn))


_MOVE = st.one_of(
    _move("send", _PEERS, _ARRAYS),
    _move("peer_writes", _PEERS, _ARRAYS),
    _move("recv", _PEERS),
    _move("recv_from_nobody", st.integers(0, 3)),
    _move("allreduce", _ROUNDS),
    _move("coincide", _COINCIDENCES),
)
# Drawn lists are short, so there are several. They still shrink to a single move.
MOVES = st.tuples(*[st.lists(_MOVE, max_size=10)] * 3).map(lambda lists: [*chain(*lists)])


def converse(search: Search) -> None:
    order = search.draw.from_strategy(
        st.integers(1, _MOST_PEERS).flatmap(lambda n: st.permutations(range(1, n + 1)))
    )
    moves = search.draw.from_strategy(MOVES)
    conversation = Conversation(search, order)
    for move in moves:
        move(conversation)


class Conversation:
    """The model is, for each peer, the frames that it has written and that nobody has read."""

    def __init__(self, search: Search, order: list[int]) -> None:
        self.note = search.note
        self.note(f"join in the order {order}")
        search.world.keep_buffers_small()
        self.scripted = ScriptedWorld.join(search.world, len(order) + 1, order=order)
        self.size = len(order) + 1
        self.unread: list[deque[Bits]] = [deque() for _ in self.scripted.peers]

    def send(self, peer: int, values: Bits) -> None:
        peer %= len(self.unread)
        self.note(f"send {peer} {spell(values)}")
        self.scripted.check_send(values, peer)

    def peer_writes(self, peer: int, values: Bits) -> None:
        peer %= len(self.unread)
        self.note(f"peer {peer} writes {spell(values)}")
        self.scripted.peers[peer].send_frame(values)
        self.unread[peer].append(values)

    def recv(self, choice: int) -> None:
        if waiting := [peer for peer, frames in enumerate(self.unread) if frames]:
            self._receive(waiting[choice % len(waiting)])

    def recv_from_nobody(self, beyond: int) -> None:
        index = len(self.unread) + beyond
        self.note(f"recv {index}")
        self.scripted.rank.recv(index).expect_error()

    def allreduce(self, drawn: tuple[Bits, ...]) -> None:
        """The peers' frames for the round queue up behind whatever they wrote before."""
        inputs = drawn[: len(self.unread) + 1]
        self.note(f"peers write for allreduce {' '.join(map(spell, inputs))}")
        for peer, values in zip(self.scripted.peers, self.scripted.due(inputs), strict=True):
            peer.send_frame(values)
        self._receive_all()
        self.note("allreduce")
        self.scripted.start_allreduce(inputs).expect_sum()

    def coincide(self, it: Coincidence) -> None:
        if it.size == "huge" and not self.scripted.world.thorough:
            it = replace(it, size="large")
        self._receive_all()
        self.note(str(it))
        if it.follows_a_failure:
            self.scripted = join_after(self.scripted.world, it, self.size)
        Play(self.scripted, it).run()

    def _receive_all(self) -> None:
        for peer, frames in enumerate(self.unread):
            while frames:
                self._receive(peer)

    def _receive(self, peer: int) -> None:
        self.note(f"recv {peer}")
        self.scripted.rank.recv(peer).expect_values(self.unread[peer].popleft())
