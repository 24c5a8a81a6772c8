"""`--python MODULE:CLASS`, and the configuration's `python`."""

import os
import py_compile
import struct
from dataclasses import replace

import pytest

from conformance.config.file import from_class, load_config
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.implementations.python_bugs import find_bug
from conformance.model.errors import NoVerdictError
from conformance.model.violation import ViolationError
from conformance.runner.preflight import preflight
from conformance.spec.arrays import bits
from tests.command import A_MUST, run_command

PORT = """
import os
from tcpreduce import TcpTransport

print("no line break, and then @ok", end="")


class Bare:
    '''Has no deadlines, world size or close, and returns lists instead of arrays.'''

    def __init__(self, inner):
        self.inner, self.send, self.allreduce_sum = inner, inner.send, inner.allreduce_sum

    @classmethod
    def coordinator(cls, address, world_size):
        return cls(TcpTransport.coordinator(address, world_size))

    @classmethod
    def worker(cls, address, rank):
        return cls(TcpTransport.worker(address, rank))

    def rank(self):
        return self.inner.rank

    def recv(self, peer):
        print("@ok a line that is no reply")
        return self.inner.recv(peer).tolist()

    def __del__(self):
        self.inner.close()


class Raises(Bare):
    def recv(self, peer):
        return {}[os.environ.get("KEY", "missing")]


class ReturnsBytes(Bare):
    def recv(self, peer):
        return b"nothing"


class LacksRecv(Bare):
    recv = property()
"""
BUGGY = """
import threading
from port import Bare


class Buggy(Bare):
    world_size = property(lambda self: self.inner.wrold_size)

    @classmethod
    def coordinator(cls, address):
        pass

    def recv(self, peer):
        # A thread that never ends must not turn the crash into a hang.
        threading.Thread(target=threading.Event().wait).start()
        if peer:
            threading.Thread(target=lambda: in_a_thread).start()
            threading.Event().wait()
        raise PortEror

    def close(self):
        import in_close


def loopback_pair():
    class End:
        def __init__(self, call):
            self.allreduce_sum = call

    return End(lambda data: threading.Event().wait()), End(lambda data: in_one_end)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "port.py").write_text(PORT)
    monkeypatch.chdir(tmp_path)


def status_of(call):
    call.rank.loop.wait(call.has_replied)
    return call.reply.status


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_a_bare_class_works_and_what_it_lacks_is_unsupported(role):
    with World(from_class("port:Bare"), role, 30) as world:
        scripted = ScriptedWorld.join(world, 3)
        scripted.check_usable()
        rank, values = scripted.rank, bits([1])
        assert rank.request("info").expect_ok().text == ("2 ?" if role == "worker" else "0 ?")
        for request in (["timeout", 100], ["aggregate", values], ["pair", values, values]):
            assert status_of(rank.request(*request)) == "unsupported"
        rank.close().expect_ok()
        assert world.loop.wait(lambda: all(peer.ended for peer in scripted.peers))


def test_a_missing_call_is_unsupported_and_not_an_error():
    with World(from_class("port:LacksRecv"), "worker", 30) as world:
        assert status_of(ScriptedWorld.join(world).rank.recv(0)) == "unsupported"


def test_a_reported_exception_is_an_error_reply_with_its_traceback_in_the_log(tmp_path):
    config = '[implementations.mine]\npython = "port:Raises"\nenvironment = { KEY = "ours" }'
    (tmp_path / "tcpreduce.toml").write_text(config)
    with World(load_config().find("mine"), "worker", 30) as world:
        assert ScriptedWorld.join(world).rank.recv(0).expect_error() == "'ours'"
        assert "KeyError: 'ours'" in world.log()
        assert "python_class" not in world.log()


class OwnError(AttributeError, TypeError):
    def __init__(self, message):
        super().__init__(message)


def raised_by(code):
    with pytest.raises(Exception) as caught:  # noqa: PT011 - any kind will do
        exec(code, {"struct": struct, "OwnError": OwnError})
    return caught.value


def handling(first, then):
    """Return code that runs `first`, and runs `then` while it handles the exception."""
    return f"try: {first}\nexcept Exception as error: {then}"


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("undefined", NameError),
        ("def f(): x += 1\nf()", UnboundLocalError),
        ("None.close()", AttributeError),
        ("import nowhere", ModuleNotFoundError),
        (handling("raise OSError", "raise OSError('{rank}: {e}'.format(e=error))"), KeyError),
        ("def f(): f()\nf()", RecursionError),
        ("len(1, 2)", TypeError),
        ("raise ValueError('rank ' + 1)", TypeError),
        ("raise 'text'", TypeError),
        ("raise OwnError", TypeError),
        ("1 / 0", ZeroDivisionError),
        (handling("raise OSError", "raise Undefined(error)"), NameError),
        (handling("len(1)", "raise error"), TypeError),
        (handling("undefined", "raise OwnError('failed') from error"), NameError),
        (handling("undefined", "raise OSError from None"), NameError),
        (handling("len(1)", "raise ExceptionGroup('', [OSError(), error])"), TypeError),
    ],
)
def test_an_exception_that_can_only_be_a_bug_is_found(code, kind):
    assert type(find_bug(raised_by(code))) is kind


@pytest.mark.parametrize(
    "code",
    [
        *(f"raise {kind}('no')" for kind in ("ValueError", "TypeError", "RuntimeError", "OSError")),
        "raise OwnError('no')",
        "error = TypeError('no'); raise error",
        "assert 0 > 0",
        "[][1]",
        "{}[1]",
        "struct.pack('<I', 2**40)",
        "(2**40).to_bytes(4)",
        "raise ExceptionGroup('', [OSError(), TypeError()])",
        "error = OSError(); raise error from error",
        handling("raise TypeError('no')", "raise"),
        handling("None.send", "raise OSError('closed') from error"),
        handling("import faster", "raise OSError"),
    ],
)
def test_an_error_that_a_port_reports_is_no_bug(code):
    assert find_bug(raised_by(code)) is None


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["recv", 0], "NameError: name 'PortEror'"),
        (["recv", 1], "NameError: name 'in_a_thread'"),
        (["info"], "no attribute 'wrold_size'"),
        (["close"], "No module named 'in_close'"),
        (["coordinator", "127.0.0.1:0", 1], "takes 2 positional arguments"),
        (["pair", bits([1]), bits([1])], "NameError: name 'in_one_end'"),
    ],
)
def test_a_bug_is_a_crash_with_its_traceback_in_the_log(tmp_path, words, said):
    (tmp_path / "buggy.py").write_text(BUGGY)
    with World(from_class("buggy:Buggy"), "worker", 30) as world:
        rank = ScriptedWorld.join(world).rank
        with pytest.raises(ViolationError) as caught:
            rank.request(*words).expect_error()
        assert caught.value.violation.kind == "crash"
        assert said in world.log()


def test_an_edit_that_keeps_the_size_and_the_time_is_judged(tmp_path):
    source = tmp_path / "edited.py"
    source.write_text("raise OSError('old')")
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = source.stat()
    source.write_text("raise OSError('new')")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(NoVerdictError, match="cannot load edited:Port: new"):
        preflight(from_class("edited:Port"), 30)


def test_a_result_that_is_no_array_cannot_pass_for_an_error():
    with World(from_class("port:ReturnsBytes"), "worker", 30) as world:
        with pytest.raises(ViolationError) as caught:
            ScriptedWorld.join(world).rank.recv(0).expect_error()
        assert caught.value.violation.kind == "crash"
        assert "recv returned b'nothing'" in world.log()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("nowhere:Bare", "No module named 'nowhere'"),
        ("port:Bear", "has no attribute 'Bear'"),
        ("port:os", "neither `coordinator` nor `worker`"),
        ("broken:Port", 'broken.py", line 2'),
        # The user's own package of this name must be loaded, and not the reference.
        ("tcpreduce:TcpTransport", "this one is ours"),
    ],
)
def test_a_class_that_does_not_load_gives_the_cause(tmp_path, name, said):
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    if name.startswith("tcpreduce"):
        (tmp_path / "tcpreduce.py").write_text("raise RuntimeError('this one is ours')")
    with pytest.raises(NoVerdictError, match=f"cannot load {name}") as caught:
        preflight(replace(from_class(name), name="mine"), 30)
    assert said in str(caught.value)


def test_a_folder_that_an_installed_package_hides_is_refused(tmp_path):
    (tmp_path / "tcpreduce").mkdir()
    (tmp_path / "tcpreduce/transport.py").touch()
    with pytest.raises(NoVerdictError, match=r"hides .* give your package an __init__\.py"):
        preflight(from_class("tcpreduce.transport:TcpTransport"), 30)


def test_pythonpath_comes_before_the_installed_package(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/tcpreduce.py").write_text("class TcpTransport:\n    worker = None\n")
    flags = ["--python=tcpreduce:TcpTransport", "--case", A_MUST]
    path = os.pathsep.join(filter(None, ["src", os.environ.get("PYTHONPATH")]))
    finished = run_command(tmp_path, "run", *flags, environment={"PYTHONPATH": path})
    assert finished.status == 1
    assert finished.report["adapters"] == {"tcpreduce:TcpTransport": "src/tcpreduce.py"}


def test_the_reference_has_every_optional_call(tmp_path):
    cases = ["deadline.call/worker/silent-recv", "info.worker-world-size", "*aggregat*", "*pair*"]
    flags = ["--strict", *(f"--case={case}" for case in cases)]
    finished = run_command(tmp_path, "run", "--python=tcpreduce:TcpTransport", *flags)
    assert set(finished.outcomes.values()) == {"pass"}
    assert finished.report["implementation"] == "tcpreduce:TcpTransport"


def test_a_failure_gives_a_command_that_repeats_it_and_no_file_is_left(tmp_path):
    environment = {"PYTHONDONTWRITEBYTECODE": ""}
    case = A_MUST.replace("send", "recv")
    finished = run_command(
        tmp_path, "run", "--python=port:LacksRecv", "--case", case, environment=environment
    )
    assert (finished.status, finished.outcomes) == (1, {case: "unsupported"})
    assert "run --python port:LacksRecv --case" in finished.problems[0]["rerun"]
    assert [path.name for path in tmp_path.iterdir()] == ["port.py"]
