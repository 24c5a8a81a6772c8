"""An output is replaced whole or not at all, and stays the kind of file that it was."""

import errno
import io
import os
import resource
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path

import pytest

from conformance.cli.outputs import write_text
from conformance.cli.reporting import reported
from conformance.cli.rewriting import ListRewriter
from conformance.config.settings import Settings
from conformance.model.errors import NoVerdictError
from conformance.reports.terminal import Terminal
from tests.suite.fixtures.report_runs import result, run_of


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("# the old text\n")
    return tmp_path / "old"


@pytest.fixture(params=["renamed", "in place"])
def either_way(request, monkeypatch):
    """Run a test twice, once with renames refused. A read-only folder would not stop root."""

    def refuse(*_):
        raise OSError(errno.EACCES, "Permission denied")

    if request.param == "in place":
        monkeypatch.setattr(Path, "replace", refuse)


def write_known_failures(path, run):
    ListRewriter(path, Settings(), None, is_named=True).write(run.results)


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_old_list_intact(old):
    with pytest.raises(NoVerdictError, match=f"cannot write {old}"), room_for(20):
        write_known_failures(old, run_of(result("fail")))
    assert old.read_text() == "# the old text\n"
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("text", ["short", "long " * 100])
def test_a_file_keeps_its_link_owner_and_permissions(old, text):
    link = old.with_name("link")
    link.symlink_to(old.name)
    old.chmod(0o640)
    owner = os.getuid() or 1234
    os.chown(old, owner, -1)
    write_text(link, text)
    assert (link.is_symlink(), old.read_text()) == (True, text)
    assert (old.stat().st_mode & 0o777, old.stat().st_uid) == (0o640, owner)
    assert set(old.parent.iterdir()) == {old, link}


def test_a_reader_of_the_old_file_never_sees_half_of_the_new(old):
    with old.open() as reader:
        write_text(old, "new")
        assert reader.read() == "# the old text\n"


def test_a_new_file_has_the_usual_permissions(old):
    write_text(old.with_name("n" * 255), "new")
    assert old.with_name("n" * 255).stat().st_mode == old.stat().st_mode


def test_a_pipe_is_written_and_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_known_failures(tmp_path / "pipe", run_of(result("fail", diagnosis="why")))
        assert reader.read().endswith("/one  # why\n")


def test_redirected_output_keeps_what_came_before(capfd, old):
    os.write(1, b"before\n")
    write_text(Path("/dev/stdout"), "report\n")
    os.write(1, b"after\n")
    assert capfd.readouterr().out == "before\nreport\nafter\n"
    with old.open("a") as log:
        write_text(Path(f"/dev/fd/{log.fileno()}"), "report\n")
    assert old.read_text() == "# the old text\nreport\n"


def test_one_failed_report_loses_no_other_and_hides_no_error(tmp_path):
    paths = {"json": tmp_path / "gone/r", "junit": None, "markdown": tmp_path / "r", "html": None}
    options, stream = Namespace(names=["port"], strict=False, seed=0, **paths), io.StringIO()

    def judge():
        with reported(options, Terminal(stream), verbose=False) as run:
            run.results.append(result("pass"))
            raise NoVerdictError("the adapter left")

    with pytest.raises(NoVerdictError, match=r"the adapter left\ncannot write .*gone/r"):
        judge()
    assert "the adapter left" in paths["markdown"].read_text(encoding="utf-8")
    assert "1 pass" in stream.getvalue()
