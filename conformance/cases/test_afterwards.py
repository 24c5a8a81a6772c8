"""Tests what a port does after its last call, and after a call has failed."""

from conformance.cases.coincidence import Cast
from conformance.cases.playing import play_all
from conformance.cases.registry import rule, variants
from conformance.harness.search import Search
from conformance.model.case import BOTH, COORDINATOR
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.parsing import parse


@rule("stream.slow-reader", BOTH, "burst-then")
@variants(last={"nothing": "wait", "close": "{port} close"})
def test_a_burst_of_sends_needs_no_further_call(search: Search, last: str) -> None:
    cast = Cast.of(search.world.role, 2)
    text = f"""
        world 2, port is rank {{port}}, small buffers
        {{peer}} reads slowly
        {{port}} send {{filling}} to {{peer}}
        repeat 150
          {{port}} send 3 to {{peer}}
        end
        {last}
    """
    scenarios = [
        parse(text.format(port=cast.port, peer=cast.peers[0], filling=filling))
        for filling in (3, BEYOND_SMALL_BUFFERS)
    ]
    play_all(search, scenarios, shoulds=())


@rule("peer.independent", COORDINATOR, "after-a-failed-recv")
def test_calls_on_other_peers_fail_or_are_right(search: Search) -> None:
    text = """
        world 4, port is rank 0
        1 writes frame {length}
        3 writes frame {length} up to byte 6
        2 writes frame {length} up to byte {cut}
        2 {ending}
        0 recv from 2
        0 recv from 1
        0 send {length} to 1
        0 recv from 3
        3 writes frame 2
        0 recv from 3
        0 recv from 2
        0 send 2 to 3
    """
    rows = [(3, 2, "closes"), (3, 9, "resets"), (20_001, 40_001, "half-closes")]
    texts = [text.format(length=length, cut=cut, ending=ending) for length, cut, ending in rows]
    play_all(search, map(parse, texts), shoulds=())
