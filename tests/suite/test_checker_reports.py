"""Reading checkers' reports. tests/gates/test_checkers.py does the same with the real tools."""

import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.system.checkers.options import with_checker_options
from conformance.system.log import STDERR, STDOUT, Log

OVER_READ = """\
=================================================================
==891==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x6014 at pc 0x7f4b bp 0x7f sp 0x7e
READ of size 8 at 0x6014 thread T0
    #0 0x7f4a in __interceptor_memcpy ../../src/libsanitizer/sanitizer_common/interceptors.inc:827
    #1 0x5544 in decode /my port/transport.c:10:12
    #2 0x5545 in main /my port/adapter.c:3
    #3 0x7f49 in __libc_start_call_main ../sysdeps/nptl/libc_start_call_main.h:58

SUMMARY: AddressSanitizer: heap-buffer-overflow
"""
LEAKS = """\
==898==ERROR: LeakSanitizer: detected memory leaks

Direct leak of 4 byte(s) in 1 object(s) allocated from:
    #0 0x5563 in strdup (/src/adapter+0x8eb63) (BuildId: bbd7)
    #1 0x55bb in join /src/join.c:11:14

Direct leak of 9 byte(s) in 1 object(s) allocated from:
    #0 0x5563 in operator new(unsigned long) (/src/adapter+0x8eb63)
    #1 0x5564 in std::vector<float>::resize(unsigned long) /usr/include/c++/12/bits/vector.h:9
    #2 0x55bb in Transport::recv(int) (/src/adapter+0x14c4)

Indirect leak of 4 byte(s) in 1 object(s) allocated from:
    #0 0x55bb in join /src/join.c:12:14

SUMMARY: AddressSanitizer: 17 byte(s) leaked in 3 allocation(s).
"""
READ = """at 0x00c0 by main goroutine:
  main.(*Transport).Recv()
      /src/adapter.go:3 +0xbd
"""
WRITE = """at 0x00c0 by goroutine 7:
  runtime.slicecopy()
      /usr/local/go/src/runtime/slice.go:392 +0x0
  internal/poll.(*FD).Read()
      /usr/local/go/src/internal/poll/fd_unix.go:44 +0xde
  example.org/port/net.(*peer).fill()
      /home/src/net/transport.go:71 +0x12
"""
VALGRIND = """\
==928== Syscall param write(buf) points to uninitialised byte(s)
==928==    at 0x4953A70: write (./io/../sysdeps/linux/write.c:26)
==928==    by 0x4953A71: new_do_write (libio/fileops.c:448)
==928==    by 0x4953A72: fflush (iofflush.c:40)
==928==    by 0x109364: reply (/src/adapter.c:14)
==928==    by 0x109365: main (adapter.c:90)
==928==  Address 0x4a40040 is 0 bytes inside a block of size 4 alloc'd
==928==    at 0x48417B4: malloc (in /usr/libexec/valgrind/vgpreload_memcheck-amd64-linux.so)
"""
SHIFT = "b.c:12:21: runtime error: shift exponent 64 is too large for 32-bit type 'int'\n"
FOUND = {
    OVER_READ: ["heap-buffer-overflow at transport.c:10"],
    LEAKS: ["memory leak at join.c:11", "memory leak in Transport::recv"],
    f"WARNING: DATA RACE\nRead {READ}\nPrevious write {WRITE}": ["data race at transport.go:71"],
    f"WARNING: DATA RACE\nWrite {WRITE}\nPrevious read {READ}": ["data race at transport.go:71"],
    VALGRIND: ["syscall param write(buf) points to uninitialised byte(s) at adapter.c:14"],
    "working..." + SHIFT: ["shift exponent is too large at working...b.c:12"],
    "b.c:2:4: runtime error: index 8 out of bounds for type 'int[4]'\n" * 3: [
        "index out of bounds at b.c:2"
    ],
    "/usr/include/x.h:2:4: runtime error: division by zero\n    #0 0x1 in f /usr/include/x.h:2\n"
    "    #1 0x2 in mean /src/sum.c:8\n": ["division by zero at sum.c:8"],
    "/src/transport.c:10:3: runtime error: load of address 0x6014 with insufficient space for an\n"
    + OVER_READ: ["heap-buffer-overflow at transport.c:10"],
    "==7== Invalid read of size 1\n==7==    at 0x10: Inlined (library/core/src/mod.rs:9)\n"
    "==7==    by 0x10: core::_check(int) (/src/core.cc:5)\n==7== \n"
    "==7== Process terminating with default action of signal 11 (SIGSEGV)\n"
    "==7==    at 0x10: core::_check(int) (/src/core.cc:5)\n": ["invalid read at core.cc:5"],
    "==5==WARNING: MemorySanitizer: use-of-uninitialized-value\n    #0 0x55 in std::vector<float> "
    "(anonymous namespace)::decode<float>(int) (/src/n+0x12)\n": [
        "use-of-uninitialized-value in decode"
    ],
    "==5==ERROR: AddressSanitizer: SEGV on unknown address 0x0 (pc 0x1 bp 0x2 sp 0x3 T0)\n"
    "    #0 0x55  (/src/adapter+0x14c4)\n": ["SEGV at adapter+0x14c4"],
}
MENTIONS = """\
built with AddressSanitizer: yes, ThreadSanitizer: no
WARNING: DATA RACE
WARNING: ThreadSanitizer: data race (pid=1)
checking that no "==1==ERROR: AddressSanitizer: heap-buffer-overflow" was printed
==1==ERROR: LeakSanitizer: detected memory leaks would be bad
Direct leak of 4 byte(s) in 1 object(s) is what a report says
panic: runtime error: index out of range [5] with length 3
transport.c:36:5: runtime error: the peer has closed
==7== Invalid write of size 4 is how valgrind puts it
==7==WARNING: AddressSanitizer failed to allocate 0x40000000000 bytes
==7== 72 bytes in 1 blocks are still reachable in loss record 1 of 1
==7== ERROR SUMMARY: 0 errors from 0 contexts (suppressed: 0 from 0)
"""
# Another part of the log may print this next. It is not a checker's stack.
BACKTRACE = "retrying\n" * 9 + "    #0 0x5544 in handler /src/log.c:10\n"


def log_of(*chunks):
    log = Log()
    for chunk in chunks:
        log.feed(chunk.encode(), STDERR)
    return log


def findings(*chunks):
    return [report.finding for report in log_of(*chunks).reports()]


@pytest.mark.parametrize("text", FOUND, ids=[found[0] for found in FOUND.values()])
@settings(database=None, deadline=None, max_examples=10)
@given(data=st.data())
def test_a_finding_is_named_however_its_report_is_cut(text, data):
    cuts = sorted(data.draw(st.sets(st.integers(1, len(text) - 1))))
    assert (
        findings(*(text[start:end] for start, end in pairwise([0, *cuts, len(text)])))
        == FOUND[text]
    )


@pytest.mark.parametrize("text", [OVER_READ, LEAKS, VALGRIND], ids=["asan", "lsan", "valgrind"])
@pytest.mark.parametrize(
    "dress", ["{}\r", "12:00:01 rank-0 | {}", "\x1b[1m\x1b[31m{}\x1b[0m"], ids=repr
)
def test_line_ends_prefixes_and_colours_change_nothing(text, dress):
    assert findings(*(dress.format(line) + "\n" for line in text.split("\n"))) == FOUND[text]


@pytest.mark.parametrize("line", MENTIONS.splitlines())
def test_a_mention_is_no_report(line):
    assert findings(f"{line}\n", BACKTRACE) == findings(MENTIONS) == []


def test_the_other_stream_does_not_break_a_report_up():
    log = Log()
    for line in OVER_READ.splitlines(keepends=True):
        log.feed(line.encode(), STDERR)
        log.feed(b"progress.", STDOUT)
    assert [report.finding for report in log.reports()] == FOUND[OVER_READ]


def test_a_report_is_found_inside_a_flood_which_takes_no_memory():
    log, flood = Log(), f"==1== {'x' * 200}\n" * 300
    tracemalloc.start()
    for number in range(300):
        log.feed((flood if number % 20 == 0 else "y" * 2**14).encode(), STDERR)
        log.feed(f"\nb.c:{number + 1}:1: runtime error: division by zero\n".encode(), STDERR)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21
    assert log.reports()[0].finding == "division by zero at b.c:1"


def test_only_a_report_of_the_last_request_can_have_ended_the_process():
    log = log_of(SHIFT)
    assert log.final_report().kind == "shift exponent is too large"
    log.mark()
    log.feed(b"more\n", STDERR)
    assert log.final_report() is None


@pytest.mark.parametrize("opening", ["panic: the cause", "thread 'main' panicked at the cause"])
def test_an_excerpt_has_the_start_of_a_crash_and_the_end(opening):
    chatter, stack = "chatter\n" * 500, "".join(f"frame {depth}\n" for depth in range(900))
    lines = log_of(chatter + opening[:3], f"{opening[3:]}\n{stack}").excerpt().split("\n")
    assert lines[:3] == ["(4,000 bytes are left out)", opening, "frame 0"]
    assert lines[21:23] == ["(8,529 bytes are left out)", "frame 880"]
    assert lines[-1] == "frame 899"


def test_an_unknown_kind_of_crash_starts_with_the_log_of_its_request():
    log = log_of("earlier\n" * 500)
    log.mark()
    log.feed(b"oops\n" + b"frame\n" * 900, STDERR)
    assert log.excerpt().split("\n")[:2] == ["(4,000 bytes are left out)", "oops"]


@pytest.mark.parametrize("count", [1, 20, 21, 40])
def test_a_short_log_is_kept_whole(count):
    text = "\n".join(map(str, range(count)))
    assert log_of(text + "\n").excerpt() == text


def test_the_users_options_win_but_cannot_hide_a_report():
    own = {"ASAN_OPTIONS": "allocator_may_return_null=0", "GORACE": "log_path=races"}
    options = with_checker_options(own)
    assert options["ASAN_OPTIONS"].split()[-1] == "allocator_may_return_null=0"
    assert options["GORACE"].split()[-1] == "log_path=stderr"
