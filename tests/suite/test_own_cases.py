"""Tests of the `world` fixture, as docs/testing.md describes it."""

import re
import select
import socket
import time
from unittest import mock

import freezegun
import pytest

from tests.command import ROOT, greeting_then, pytest_session

FAILING_TEST = """
def test_a_call_that_fails(world):
    world.worker(1, 2).close()
    world.recv(0).result()
"""


def test_the_page_passes_a_right_port_and_fails_a_wrong_one(tmp_path):
    page = (ROOT / "docs/testing.md").read_text()
    _, code = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (tmp_path / "test_page.py").write_text(code)
    (tmp_path / "test_other.py").write_text(FAILING_TEST)
    right = pytest_session(tmp_path, "-p", "conformance.plugin").stdout
    assert "1 failed, 3 passed" in right
    assert "E       AssertionError: expected `recv` to succeed, but rank 1 replied @error" in right
    assert "conformance/" not in right
    faulty = "--tcpreduce-implementation=mutant:averages"
    wrong = pytest_session(tmp_path, "-p", "conformance.plugin", "test_page.py", faulty).stdout
    assert "assert [37.0, 74.0] == [111, 222]" in wrong
    assert re.search(r"transcript of mutant:averages.*scripted 2 writes +0200\n", wrong, re.DOTALL)


def test_with_no_option_the_configured_port_is_tested(tmp_path):
    (tmp_path / "test_both.py").write_text(
        "def test_unrelated(): pass\ndef test_ours(world): world.coordinator(1)\n"
    )
    config = tmp_path / "tcpreduce.toml"
    config.write_text(f"[implementations]\nmine.command = '{greeting_then(tmp_path, 'exit')}'\n")
    alone = pytest_session(tmp_path, "-p", "conformance.plugin").stdout
    assert "transcript of mine" in alone
    assert "1 failed, 1 passed" in alone
    config.write_text(config.read_text() + "other.command = 'true'\n")
    # From outside the project, the configuration is found through pytest's root folder.
    (tmp_path / "pytest.ini").touch()
    several = pytest_session(tmp_path.parent, "-p", "conformance.plugin", tmp_path)
    assert "has several implementations: mine, other" in several.stdout
    assert (several.returncode, "1 passed, 1 error" in several.stdout) == (2, True)


def test_frames_go_both_ways_and_a_close_is_seen(world):
    _, second = world.coordinator(3)
    assert world.send(1, [[1.5], [-0.0]]).result() is None
    assert second.recv().tobytes() == b"\0\0\xc0\x3f\0\0\0\x80"
    second.send([])
    receiving = world.recv(1)
    assert receiving.result().tolist() == []
    assert not receiving.is_waiting()
    world.close()
    second.wait_closed()
    with pytest.raises(AssertionError, match="0 bytes, then the connection ended"):
        second.recv()


def test_a_second_join_starts_afresh(world):
    world.coordinator(2)
    world.recv(0)
    coordinator = world.worker(2, 3)
    world.send(0, [1])
    world.close()
    with pytest.raises(AssertionError, match="no more bytes"):
        coordinator.wait_closed()


def test_a_success_is_no_error(world):
    world.coordinator(1)
    with pytest.raises(AssertionError, match="expected `allreduce` to fail"):
        world.allreduce([1]).error()


def test_misuse_is_explained(world):
    with pytest.raises(RuntimeError, match="join first"):
        world.recv(0)
    with pytest.raises(ValueError, match="no worker of rank 0"):
        world.worker(0, 2)
    world.worker(1, 2)
    with pytest.raises(RuntimeError, match="call start_coordinator first"):
        world.connect()


@pytest.fixture
def broken_library(monkeypatch):
    with freezegun.freeze_time(ignore=["_pytest.timing"]), monkeypatch.context() as patch:
        for owner, name in [(time, "sleep"), (select, "poll"), (socket.socket, "connect")]:
            patch.setattr(owner, name, mock.Mock(side_effect=RuntimeError))
        yield


def test_no_patch_keeps_a_hang_from_being_found(broken_library, world):
    world.coordinator(2)
    receiving = world.recv(0)
    assert receiving.is_waiting()
    world._world.loop.timeout = 0.1
    with pytest.raises(AssertionError, match="hang"):
        receiving.result()
    assert isinstance(time.sleep, mock.Mock)
    assert time.monotonic() == time.monotonic()
    world.coordinator(1)
