"""Ranks on several machines form one service. The machines are network namespaces."""

import json
import threading
from pathlib import Path

import pytest
from support.isolation import run_offline
from support.processes import wait_until

from dataservice._protos.types_pb2 import Secrets
from dataservice.client.rendezvous import Invitation, Rendezvous
from dataservice.errors import Unavailable
from dataservice.integrations.world import World
from dataservice.rpc import sealing, tokens

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("scenario", "framework"),
    [("once_for_all", "torch"), ("on_some_ranks", "torch"), ("under_jax", "jax"), ("behind_a_firewall", "jax")],
)
def test_ranks_on_several_machines(tmp_path, scenario, framework):
    for module in (framework, "aiohttp", "fsspec"):
        pytest.importorskip(module)
    folders = [str(HERE / "machines"), str(HERE.parent)]
    run_offline(tmp_path, f"import sys\nsys.path += {folders!r}\nimport runs\nruns.{scenario}()")


class Store:
    """One rank's view of two shared dicts."""

    def __init__(self, rank, numbers, texts, host="127.0.0.1"):
        self.rank, self.numbers, self.texts, self.host = rank, numbers, texts, host

    def publish(self, name, value):
        self.numbers.setdefault(name, {})[self.rank] = value

    def published(self, name):
        return dict(self.numbers[name])

    def claim(self, name, text):
        return self.texts.setdefault(name, text)

    def claimed(self, name):
        return self.texts.get(name, "")


def meeting(size):
    shared = {}, {}
    return [Rendezvous(World(rank, size), Store(rank, *shared), "service") for rank in range(size)], shared


def test_every_rank_gets_the_token_and_the_store_does_not():
    ranks, shared = meeting(4)
    invitation = Invitation("10.0.0.1:4321", "machine", "f00d" * 16)
    assert [ranks[rank].is_leader() for rank in (2, 0, 1, 3)] == [True, False, False, False]
    ranks[2].invite_all(invitation)
    assert [ranks[rank].await_invitation() for rank in (3, 0, 1)] == [invitation] * 3
    wait_until(lambda: not any(thread.name == "dataservice-invite" for thread in threading.enumerate()))
    stored = json.dumps(shared)
    assert not any(part in stored for part in ("f00df00d", b"f00df00d".hex(), "10.0.0.1", b"10.0.0.1".hex()))


def test_a_rank_that_comes_after_the_leader_has_ended_does_not_wait():
    ranks, (_, texts) = meeting(2)
    assert ranks[0].is_leader()
    texts["service/closed"] = "yes"
    with pytest.raises(Unavailable, match="has not answered"):
        ranks[1].await_invitation()


def test_ranks_that_all_have_only_loopback_form_no_service():
    ranks, (numbers, _) = meeting(2)
    numbers["service/addresses"] = {1: 0}
    assert ranks[0].own_address() is None


def test_secrets_cross_the_network_sealed(monkeypatch):
    token = tokens.Token("t" * 32, "the test")
    plain = Secrets(id="id", variables={"KEY": "planted value"})
    sealed = sealing.sealed_secrets(plain, token)
    assert sealed.id == "id"
    assert b"planted" not in sealed.SerializeToString()
    monkeypatch.setattr(tokens, "handed", token)
    sealing.unseal_secrets(sealed)
    assert sealed == plain


@pytest.mark.parametrize(
    ("listed", "neighbours"), [("4,5,6,7", range(4, 8)), ("1,3,5,7", range(5, 6)), ("", range(5, 6))]
)
def test_slurm_says_which_ranks_share_a_machine(monkeypatch, listed, neighbours):
    for name, value in {"PROCID": "5", "NTASKS": "8", "GTIDS": listed}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert World(5, 8, "node1:29500:").neighbours == neighbours
