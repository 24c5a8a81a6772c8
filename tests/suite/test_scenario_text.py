"""Tests printing, parsing, editing, the generators and the model's refusals, with no processes."""

import zlib
from pathlib import Path
from random import Random
from typing import get_args

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from conformance.scenario import steps, verdicts
from conformance.scenario.editing import compact, repaired
from conformance.scenario.long_lives import CALLS, LONG_LIVES, LongLife
from conformance.scenario.model import Model, check
from conformance.scenario.parsing import MOST_STEPS, ScenarioError, parse
from conformance.scenario.printing import line_of, text_of
from conformance.scenario.real_generator import real_scenario
from conformance.scenario.scripted_generator import scripted_scenario
from conformance.scenario.steps import Values, count_steps, leaves
from conformance.scenario.streams import Array
from conformance.spec.arrays import INFINITY, QUIET

FIXTURE = Path(__file__).parent / "fixtures/every-step-1.scenario"
# These are the checksums of arrays whose values a file of version 1 relies on.
CHECKSUMS = [3630514817, 1811597602, 2231031148, 805081516, 13839263, 3493327553]
WORLD = "world 3, port is rank 0\n"
REAL = "world 2, port is every rank\n"

NUMBERS = st.integers(0, 2**22)
RANKS = st.integers(0, 299)
RANGES = st.builds(
    lambda first, last: range(first, last + 1) if first <= last else range(first, last - 1, -1),
    *[st.integers(0, 9)] * 2,
)
SECONDS = st.integers(0, 120_000).map(lambda ms: ms / 1000)
# The parser refuses signalling NaNs, so a word whose exponent is all ones gets the quiet bit.
WORDS = st.integers(0, 2**32 - 1).map(
    lambda word: word | QUIET if word & INFINITY == INFINITY else word
)
VALUES = st.builds(
    Values, NUMBERS, st.sampled_from(["", *steps.PATTERNS]), st.none() | NUMBERS
) | st.lists(WORDS | st.sampled_from([0, 2**31, 0x3F800000, 0xC0200000]), max_size=4).map(
    lambda words: Values(len(words), literal=tuple(words))
)
LEAVES = st.one_of(
    st.builds(
        steps.NewWorld,
        st.integers(1, 300),
        st.none() | RANKS,
        st.booleans(),
        st.sampled_from([0, 10, 86_400]),
    ),
    st.builds(steps.Wait, SECONDS),
    st.builds(steps.Call, RANGES, st.just("send"), VALUES, RANGES),
    st.builds(steps.Call, RANGES, st.just("recv"), st.none(), st.none(), NUMBERS),
    st.builds(steps.Call, RANGES, st.sampled_from(["allreduce", "aggregate"]), VALUES),
    st.builds(steps.Sleep, RANGES, SECONDS),
    st.builds(steps.Stop, RANGES),
    st.builds(steps.Join, RANGES, st.none() | RANKS, st.none() | NUMBERS),
    st.builds(steps.Write, RANGES, st.lists(VALUES, max_size=3).map(tuple), st.none() | NUMBERS),
    st.builds(steps.Read, RANGES, st.sampled_from(get_args(steps.Reading))),
    st.builds(steps.End, RANGES, st.sampled_from(get_args(steps.Ending))),
    st.builds(steps.Fault, RANKS, RANKS, NUMBERS, st.just("stop"), SECONDS, RANKS, st.booleans()),
)
BLOCKS = st.lists(LEAVES, min_size=1, max_size=4).map(tuple)
SCENARIOS = st.lists(LEAVES | st.builds(steps.Repeat, st.integers(1, 9), BLOCKS), min_size=1)


def refusal(text):
    with pytest.raises(ScenarioError) as raised:
        check(parse(text))
    return raised.value


@pytest.fixture(scope="module")
def generated():
    roles = ("coordinator", "coordinator", "worker")
    scripted = [scripted_scenario(Random(number), roles[number % 3], 100) for number in range(300)]
    return scripted + [real_scenario(Random(number), number) for number in range(100)]


@seed(1)
@settings(max_examples=100, database=None, deadline=None)
@given(SCENARIOS)
def test_any_scenario_is_parsed_back_from_its_text(scenario):
    assert parse(text_of(tuple(scenario))) == tuple(scenario)


def test_a_mangled_file_is_read_or_refused_with_its_line():
    random, lines = Random(2), FIXTURE.read_text().split("\n")
    noise = [
        *" ".join(lines).split(),
        "\0",
        "٣",
        "9" * 5000,
        "[",
        "..",
        "-1",
        "1e999",
        "+",
        "\ud800",
    ]
    outcomes = set()
    for _ in range(1500):
        start = random.randrange(len(lines))
        mangled = [line.split() for line in [WORLD, *lines[start : start + 8]]]
        for words in random.choices(mangled, k=random.randrange(3)):
            at = random.randrange(len(words) + 1)
            words[at : at + random.randrange(2)] = random.choices(noise, k=random.randrange(2))
        try:
            check(parse("\n".join(map(" ".join, mangled))))
            outcomes.add("read")
        except ScenarioError as error:
            outcomes.add("refused" if 1 <= error.line <= len(mangled) else error.cause)
    assert outcomes == {"read", "refused"}


def test_a_file_of_version_1_opens_whole_and_means_the_same_values():
    text = FIXTURE.read_text()
    scenario = parse(text)
    check(scenario)
    assert text_of(scenario) == text.partition("version 1\n")[2]
    arrays = [Values(70, pattern) for pattern in ("", *steps.PATTERNS)]
    arrays += [Values(70, seed=5), Values(200_000)]
    assert [zlib.crc32(Array(values, 3).bits) for values in arrays] == CHECKSUMS


def test_spacing_case_and_comments_do_not_matter():
    typed = "\ufeff  World 3,port is rank 0 # why\n\n\t1\xa0writes  frame [1, 2]+frame 3\nWAIT 1s"
    assert parse(typed) == parse(f"{WORLD}1 writes frame [1 2] + frame 3\nwait 1 s")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "no steps"),
        ("0 allreduce 3", 1, "no world has begun"),
        ("version 2\n" + WORLD, 1, "this release reads version 1"),
        (WORLD + "0 alreduce 3", 2, "did you mean allreduce?"),
        (WORLD + "0 send 3", 2, "0 send 67 to 1"),
        (WORLD + "1 writes frame [1,5]", 2, "`1,5` is not a float32"),
        (WORLD + "1 writes frame [1e39]", 2, "not a float32"),
        (WORLD + "1 writes frame [0x7f800001]", 2, "signalling NaN"),
        (WORLD + "repeat 2\nwait", 2, "no `end`"),
        (WORLD + "end", 2, "no `repeat`"),
        (WORLD + "3 closes", 2, "has no rank 3"),
        (WORLD + "0 closes", 2, "is the port"),
        (WORLD + "1 close", 2, "is scripted"),
        (WORLD + "0 recv from 3", 2, "write `index 2`"),
        (WORLD + "0 recv from index 1", 2, "in range"),
        (WORLD + "1 writes the rest", 2, "has begun no frame"),
        (WORLD + "1 writes frame 1 up to byte 8", 2, "no write ends at 8"),
        (WORLD + "1 closes\n1 writes frame 1", 3, "has ended its stream"),
        (WORLD + "1 joins as rank 0\n0 send 1 to 1", 3, "the join has failed"),
        (WORLD + "1 joins as rank 2", 2, "only the ranks 0, 3 and 4"),
        (WORLD + "1 to 0 at byte 1: cut", 2, "port is every rank"),
        (REAL + "1 to 0 at byte 1: cut", 2, "no frame follows"),
        # A correct port could fail these scenarios.
        (WORLD + "0 recv from 1", 2, "rank 1 writes it no frame"),
        (WORLD + "0 recv from 1\n1 writes frame 3 up to byte 5", 2, "never finishes its frame"),
        (WORLD + "0 allreduce 1\n1 closes", 2, "rank 2 writes it no frame"),
        (WORLD + "0 recv from 1\n0 close\n1 writes frame 1", 2, "wait for ever"),
        (WORLD + "0 allreduce 1\n1..2 writes frame 2\n0 recv from 1", 4, "is not known"),
        (WORLD + "1 joins up to byte 1\nwait 2 s", 3, "may drop a rank"),
        (REAL + "0 send 9999 to 1\n1 send 9999 to 0\n0 recv from 1\n1 recv from 0", 2, "not read"),
        (REAL + "0 recv from 1\n1 recv from 0", 2, "wait for ever"),
        (REAL + "0 send 1 to 1", 1, "never reads"),
        (REAL + "0 send 4 to 1\n0 send 3 to 1\n1 allreduce 5", 1, "never reads"),
        (WORLD + "1 joins up to byte 1\n1 closes", 3, "inside its rank"),
        (WORLD + "0 aggregate 0\n1..2 writes frame 0\n0 send 1 to 1", 4, "the aggregator"),
        # These scenarios exceed a limit.
        ("world 300, port is rank 0\nrepeat 2000\n0 allreduce 0", 3, "300,000"),
        (WORLD + "0 send [9999999999 x 1] to 1", 2, "4,194,304"),
        (WORLD + "wait 0.0005 s", 2, "milliseconds"),
        ("world 301, port is rank 0", 1, "1 to 300"),
        ("world 33, port is every rank", 1, "at most 32"),
        (WORLD + "0 send 4194305 to 1", 2, "4,194,304"),
        (WORLD + "1 writes 10001 x frame 1", 2, "10,000"),
        (WORLD + "1 writes 17 x frame 4194304", 2, "256 MiB"),
        (WORLD + "repeat 9999999999\nrepeat 9999999999\nwait", 4, "300,000"),
        (WORLD + "repeat 2\n" * 5, 6, "4 deep"),
        (WORLD + "wait 121 s", 2, "120 s"),
        (WORLD + "repeat 6\nwait 101 s\nend", 3, "600 s"),
    ],
)
def test_a_bad_scenario_is_refused_with_its_line_and_cause(text, line, words):
    error = refusal(text)
    assert error.line == line
    assert words in f"{error.cause} {error.hint}"


def test_a_send_is_not_due_each_time_that_its_reader_has_stopped():
    blocked = "1 stops reading\n0 send 9999 to 1\n"
    model, was_due = Model(), []
    for move in model.moves(parse(f"{WORLD}{blocked}1 reads again\n{blocked}")):
        was_due += [call.is_due for call in model.apply(*move)[0] if call.verb == "send"]
    assert was_due == [False, False]


def test_generated_scenarios_are_legal_and_can_be_saved(generated):
    for scenario in generated:
        check(scenario)
        assert parse(text_of(scenario)) == scenario


def test_generated_scenarios_follow_from_their_seed(generated):
    assert generated[0] == scripted_scenario(Random(0), "coordinator", 100)
    assert generated[-1] == real_scenario(Random(99), 99)
    assert len(set(generated)) > 0.95 * len(generated)


def test_generated_scenarios_use_every_kind_of_step_and_reach_every_pair(generated):
    lines = "\n".join({line_of(step) for scenario in generated for step in leaves(scenario)})
    words = [*get_args(steps.FaultKind), *get_args(steps.Reading), *get_args(steps.Ending)]
    words += ["sleeps", "as rank", "of the rank", "index", "edges", "zeros", "seed", " x ", "wait"]
    assert [word for word in words if word not in lines] == []
    pairs = set()
    for scenario in generated:
        model = Model()
        for move in model.moves(scenario):
            for call in model.apply(*move)[0]:
                pairs |= verdicts.pairs_of(model, call)
    assert pairs == {(state, call) for state in verdicts.STATES for call in verdicts.CALLS}


def test_a_repaired_scenario_is_legal_whichever_steps_were_left_out(generated):
    random, repairs = Random(3), 0
    for scenario in generated[::4]:
        fewer = (scenario[0], *(step for step in scenario[1:] if random.random() < 0.8))
        if legal := repaired(fewer):
            check(compact(legal))
            repairs += 1
    assert repairs > 50


def test_compacting_changes_no_move():
    text = WORLD + "1 writes frame 2\n2 writes frame 2\n0 recv from 2\n0 recv from 1\n" * 3
    short = f"{WORLD}repeat 3\n  1..2 writes frame 2\n  0 recv from 2..1\nend\n"
    assert text_of(compact(parse(text))) == short
    waits = f"{WORLD}wait\nrepeat 5\nwait\nwait\nend\nrepeat 3\nwait\nend\nwait"
    assert text_of(compact(parse(waits))) == f"{WORLD}repeat 15\n  wait\nend\n"


@pytest.mark.parametrize("life", LONG_LIVES, ids=str)
def test_a_long_life_has_enough_calls_and_bytes_and_fits_in_a_short_file(life):
    scenario = life.scenario()
    calls = [step for step in leaves(scenario) if isinstance(step, steps.Call)]
    assert {call.verb for call in calls[1:]} == {life.verb}
    assert (CALLS > 2**16, LongLife.bytes_after(CALLS) > 2**27) == (True, True)
    assert CALLS <= count_steps(scenario) <= MOST_STEPS
    assert text_of(scenario).count("\n") < (18 if life.lead else 15)
    check(life.scenario(calls=1))
