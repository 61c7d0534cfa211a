"""The NETWORK_PEER tier, on real servers."""

import contextlib
import signal
import threading

import pytest
import torch

from redis_server import Relay, free_port
from support import output_of

Tier = torch.npu.placement.Tier


def demoted(placement, count=1_500_000):
    original = torch.randn(count)
    tensor = original.npu()
    placement.demote(tensor, Tier.NETWORK_PEER)
    return tensor, original


def test_several_servers_share_a_tensor_and_are_left_empty(start_server, placement):
    servers = [start_server(), start_server()]
    placement.configure(peer=[server.url for server in servers])
    tensor, original = demoted(placement)
    for server in servers:
        assert 0 < int(server.ask("TTL", server.keys()[0])[0]) <= 24 * 3600
    assert placement.stats()["tiers"]["NETWORK_PEER"]["bytes"] == tensor.nbytes
    placement.promote(tensor, Tier.RAM_HOT)
    assert torch.equal(tensor.cpu(), original)
    assert [server.keys() for server in servers] == [[], []]


def test_a_password_is_used_and_never_shown(start_server, placement):
    server = start_server("--requirepass", "s3,cret")
    with pytest.raises(RuntimeError, match=r"NETWORK_PEER.*NOAUTH"):
        placement.configure(peer=server.url)
    with pytest.raises(RuntimeError, match="WRONGPASS") as caught:
        placement.configure(peer=f"redis://:guess@127.0.0.1:{server.port}")
    assert "guess" not in str(caught.value)
    placement.configure(peer=f"redis://:s3%2Ccret@127.0.0.1:{server.port}/2")
    tensor, original = demoted(placement)
    assert torch.equal(tensor.cpu(), original)


def test_a_server_that_may_evict_gets_a_warning(start_server, placement):
    server = start_server("--maxmemory-policy", "allkeys-lru")
    with pytest.warns(RuntimeWarning, match="may evict keys.*allkeys-lru"):
        placement.configure(peer=server.url)


@pytest.mark.parametrize("command", ["get", "set", "expire", "del"])
def test_a_user_who_lacks_a_command_is_refused(start_server, placement, command):
    server = start_server()
    server.ask("ACL", "SETUSER", "default", f"-{command}")
    with pytest.raises(RuntimeError, match=f"NETWORK_PEER.*NOPERM.*'{command}'"):
        placement.configure(peer=server.url)
    assert server.keys() == []


def test_a_user_needs_only_four_commands(start_server, placement):
    server = start_server()
    server.ask("ACL", "SETUSER", "u", "on", ">p", "~cairn:*", "+get", "+set", "+expire", "+del")
    with pytest.warns(RuntimeWarning, match="maxmemory-policy is unknown"):
        placement.configure(peer=f"redis://u:p@127.0.0.1:{server.port}")
    assert server.keys() == []
    tensor, original = demoted(placement)
    assert torch.equal(tensor.cpu(), original)


@pytest.mark.parametrize("read_only", ["yes", "no"])
def test_a_replica_is_refused(start_server, placement, read_only):
    primary = start_server()
    replica = start_server("--replica-read-only", read_only)
    replica.ask("REPLICAOF", "127.0.0.1", str(primary.port))
    with pytest.raises(RuntimeError, match=f":{replica.port}: .*replica"):
        placement.configure(peer=[primary.url, replica.url])


def test_a_cluster_is_refused(start_server, placement):
    server = start_server("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    with pytest.raises(RuntimeError, match="a node of a cluster"):
        placement.configure(peer=server.url)


def test_a_restart_within_the_timeout_goes_unnoticed(start_server, placement):
    server = start_server(
        "--key-load-delay", "50000", "--loading-process-events-interval-bytes", "1024"
    )
    placement.configure(peer=f"{server.url}?timeout=60")
    tensor, original = demoted(placement)
    server.ask("SHUTDOWN", "SAVE")
    server.process.wait()
    restart = threading.Timer(0.1, server.start)
    restart.start()
    assert torch.equal(tensor.cpu(), original)
    restart.join()


@pytest.mark.parametrize("fault", ["down", "full"])
def test_a_failed_demotion_leaves_the_tensor_where_it_was(start_server, placement, fault):
    server = start_server("--maxmemory", "6mb")
    placement.configure(peer=f"{server.url}?timeout=1")
    original = torch.randn(3_000_000)
    tensor = original.npu()
    placement.demote(tensor, Tier.DISK)
    if fault == "down":
        server.stop()
    cause = "Connection refused" if fault == "down" else "OOM"
    with pytest.raises(RuntimeError, match=f"NETWORK_PEER: .*:{server.port}: .*{cause}"):
        placement.demote(tensor, Tier.NETWORK_PEER)
    assert placement.tier_of(tensor) == Tier.DISK
    assert placement.stats()["tiers"]["NETWORK_PEER"]["bytes"] == 0
    assert torch.equal(tensor.cpu(), original)


def test_a_stalled_server_times_out_and_loses_nothing(start_server, placement):
    server = start_server()
    placement.configure(peer=f"{server.url}?timeout=0.3")
    tensor, original = demoted(placement)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(RuntimeError, match=r"NETWORK_PEER: .* timed out"):
        tensor.cpu()
    server.process.send_signal(signal.SIGCONT)
    assert placement.tier_of(tensor) == Tier.NETWORK_PEER
    assert torch.equal(tensor.cpu(), original)


def test_a_tensor_that_is_in_ram_moves_on_to_a_new_peer(start_server, placement):
    old, new = start_server(), start_server()
    placement.configure(peer=old.url)
    tensor, original = demoted(placement)
    tensor += 1
    torch.npu.synchronize()
    old.stop()
    placement.configure(peer=new.url)
    placement.demote(tensor, Tier.NETWORK_PEER)
    assert new.keys()
    assert torch.equal(tensor.cpu(), original + 1)


def test_a_tensor_pinned_on_a_dead_peer_stops_no_other_eviction(start_server, placement):
    server = start_server()
    placement.configure("24M", peer=f"{server.url}?timeout=1")
    pinned, original = demoted(placement, 1 << 19)
    placement.pin(pinned)
    pinned += 1
    torch.npu.synchronize()
    server.stop()
    assert torch.ones(1 << 24, device="npu").sum().item() == 1 << 24
    assert torch.equal(pinned.cpu(), original + 1)


def test_a_connection_that_the_server_closed_is_made_again(start_server, placement):
    server = start_server()
    placement.configure(peer=server.url)
    tensor, original = demoted(placement)
    assert int(server.ask("CLIENT", "KILL", "TYPE", "normal")[0]) > 0
    assert torch.equal(tensor.cpu(), original)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [(["DEL"], "missing"), (["SETRANGE", "999", "xyz"], "damaged"), (["APPEND", "x"], "damaged")],
)
def test_bytes_that_the_server_lost_or_changed_are_not_used(start_server, placement, harm, cause):
    server = start_server()
    placement.configure(peer=server.url)
    tensor, _ = demoted(placement, 100_000)
    server.ask(harm[0], server.keys()[0], *harm[1:])
    with pytest.raises(RuntimeError, match=f"NETWORK_PEER: .*{cause}"):
        (tensor + 1).sum().item()
    with pytest.raises(RuntimeError, match=cause):
        tensor.cpu()


def test_a_process_has_keys_of_its_own_and_deletes_them_at_exit(start_server, placement):
    server = start_server()
    placement.configure(peer=server.url)
    tensor, original = demoted(placement)
    ours = set(server.keys())
    source = """
        import ctypes, torch, torch_cairn
        x = torch.ones(8_000_000, device="npu")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(x))  # so that nothing frees it
        print(x.sum().item(), torch.npu.placement.tier_of(x))
    """
    output = output_of(source, CAIRN_PEER=server.url, CAIRN_RAM_BUDGET="12 mb")
    assert output == "8000000.0 NETWORK_PEER\n"
    assert set(server.keys()) == ours
    assert torch.equal(tensor.cpu(), original)


@pytest.mark.parametrize("stalls", [False, True], ids=["dies", "stalls"])
def test_a_peer_that_breaks_off_in_mid_transfer_loses_nothing(start_server, placement, stalls):
    original = torch.randn(1_500_000)
    tensor = original.npu()
    with contextlib.closing(Relay(start_server())) as relay:
        placement.configure(peer=f"{relay.url}?timeout=1")
        for move, before, after in (
            (placement.demote, Tier.RAM_HOT, Tier.NETWORK_PEER),
            (placement.promote, Tier.NETWORK_PEER, Tier.RAM_HOT),
        ):
            relay.break_after(tensor.nbytes // 2, stalls)
            with pytest.raises(RuntimeError, match="NETWORK_PEER: the server at"):
                move(tensor, after)
            assert placement.tier_of(tensor) == before
            relay.mend()
            move(tensor, after)
    assert torch.equal(tensor.cpu(), original)
