"""Tests addresses other than 127.0.0.1, and how the coordinator binds."""

import socket
from collections.abc import Callable

from conformance.cases.pasts import failed_a_join, met_a_mismatch
from conformance.cases.registry import rule, variants
from conformance.harness.expect import expect_end, setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import LOOPBACK, World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import CannotRunHere, Check, fail
from conformance.system.leases import is_listened_on, is_local

# This address is reserved for documentation, so no host should have it.
_FOREIGN = "192.0.2.1"


@rule("address.ipv6", BOTH, "loopback")
def test_ipv6(world: World) -> None:
    _require_local("::1")
    world.told_host, world.scripted_hosts = "[::1]", ["::1"]
    ScriptedWorld.check_join(world).check_usable()


@rule("address.localhost", WORKER)
@variants(host={"ipv4": "127.0.0.1", "ipv6": "::1"})
def test_worker_tries_each_address_of_localhost(world: World, host: str) -> None:
    if host not in _addresses_of_localhost():
        raise CannotRunHere(f"localhost is not {host} here")
    world.told_host, world.scripted_hosts = "localhost", [host]
    ScriptedWorld.check_join(world).check_usable()


@rule("address.localhost", COORDINATOR, "either")
def test_coordinator_binds_localhost(world: World) -> None:
    world.told_host, world.scripted_hosts = "localhost", _addresses_of_localhost()
    ScriptedWorld.check_join(world).check_usable()


@rule("address.rebind", COORDINATOR, "after-close")
def test_the_port_is_free_after_a_close(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    with setup():
        scripted.check_round(2)
        # The side that closes first keeps the port in TIME_WAIT.
        scripted.rank.close().expect_ok()
        expect_end(scripted.peers[0])
    ScriptedWorld.check_join(world, rank=scripted.rank).check_usable()


@rule("address.rebind", COORDINATOR, "after")
@variants(past={"failed-join": failed_a_join, "mismatch": met_a_mismatch})
def test_the_port_is_free_after_a_failure(world: World, past: Callable[[World], None]) -> None:
    rank = world.spawn("rank 0")
    world.finish()
    with setup():
        past(world)
        rank.close().wait()
    world.loop.await_idle()
    ScriptedWorld.check_join(world, 3, rank=rank).check_usable()


@rule("address.bind-as-asked", COORDINATOR)
@variants(
    # The host that the coordinator is told, and a host on which it must not listen.
    hosts={
        "other-loopback": (LOOPBACK, "127.0.0.2"),
        "told-another-loopback": ("127.0.0.2", LOOPBACK),
        "told-ipv6": ("::1", LOOPBACK),
    }
)
def test_the_coordinator_does_not_listen_everywhere(world: World, hosts: tuple[str, str]) -> None:
    host, other = hosts
    _require_local(host)
    _require_local(other)
    world.told_host, world.scripted_hosts = f"[{host}]" if ":" in host else host, [host]
    joining = world.start_coordinator(3)
    world.scripted_worker(1)
    # Binding the same TCP port on another address fails only if the listener covers that address.
    if is_listened_on(other, world.port):
        fail(Check.ONE_ADDRESS, "wrong", f"a listener on {host} alone", f"it covers {other}")
    world.scripted_worker(2)
    joining.expect_ok()


@rule("address.bind-as-asked", COORDINATOR, "foreign")
def test_an_address_of_another_host_is_not_replaced(world: World) -> None:
    if is_local(_FOREIGN):
        raise CannotRunHere(f"this host may bind {_FOREIGN}")
    # The port only tries to bind this address. Nothing connects to it.
    world.told_host = _FOREIGN
    world.start_coordinator(2).expect_error()
    world.told_host = LOOPBACK
    ScriptedWorld.join(world.again())


def _require_local(host: str) -> None:
    if not is_local(host):
        raise CannotRunHere(f"this host has no {host}")


def _addresses_of_localhost() -> list[str]:
    found = {entry[4][0] for entry in socket.getaddrinfo("localhost", None)}
    addresses: list[str] = [
        host for host in ("127.0.0.1", "::1") if host in found and is_local(host)
    ]
    if not addresses:
        raise CannotRunHere("localhost is not a loopback address here")
    return addresses
