"""Where ranks go, what a cluster can run, and which nodes may work together."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from everyrank._core.model.spec import WorldSpec
from everyrank._launch.launchers.cluster import layout, relocation
from everyrank._launch.launchers.cluster.handshake import Hello, objections
from everyrank._launch.launchers.cluster.leader import Cluster
from everyrank._launch.launchers.fork import hash_seed


@pytest.mark.parametrize(
    ("size", "nodes", "capacities", "counts"),
    [
        (2, 1, [8, 8], [1, 1]),
        (2, 1, [8, 8, 8], [1, 1, 0]),
        (5, 1, [8, 8], [3, 2]),
        (6, 1, [1, 8, 2], [1, 3, 2]),
        (2, 1, [0, 4], [0, 2]),
        (4, 2, [8, 8, 8, 8], [2, 2, 0, 0]),
        (4, 2, [1, 1, 1, 1], [1, 1, 1, 1]),
        (4, 4, [8, 8], [2, 2]),
    ],
)
def test_deal(size, nodes, capacities, counts):
    shares = layout.assign_ranks(WorldSpec(size=size, nodes=nodes), capacities)
    assert list(map(len, shares)) == counts
    assert [rank for ranks in shares for rank in ranks] == list(range(size))


def test_one_rank_on_each_node_still_mixes_hash_seeds():
    spec = WorldSpec(hash_seeds=2)
    assert len({hash_seed(layout.part(spec, node, range(node, node + 1)), 0) for node in (0, 1)}) == 2


def test_the_users_interface_is_kept(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    monkeypatch.delenv("TP_SOCKET_IFNAME", raising=False)
    found = layout.network("127.0.0.1")
    assert found["GLOO_SOCKET_IFNAME"] == "ib0" and found["TP_SOCKET_IFNAME"].startswith("lo")
    assert layout.network("no interface has this") == {}


def test_devices_are_counted_over_all_nodes(monkeypatch):
    def cluster(offers, lack=None):
        def ask(question, spec):
            (answer := Future()).set_result({"devices": 4, "missing": lack}[question])
            return answer

        made = Cluster(None, print)
        made.open([SimpleNamespace(ask=ask, link=SimpleNamespace(here="127.0.0.1"))], offers)
        return made

    monkeypatch.setattr(layout, "devices", lambda spec: 2)
    monkeypatch.setattr(layout, "missing", lambda spec: None)
    spec = WorldSpec(size=6, device="cuda", backend="gloo")
    assert [cluster(offers).all_ranks("cuda") for offers in ([1, 1], [3, 3])] == [6, 5]
    assert cluster([1, 1]).missing(spec) is None
    assert cluster([3, 3]).missing(spec) == "needs 6 cuda devices, and the nodes offer 2 + 3"
    assert cluster([1, 1]).missing(replace(spec, size=7, share_devices=True)) is None
    assert cluster([1, 1], "needs the backend").missing(spec) == "needs the backend (on node 1)"


def test_paths_move_by_whole_names():
    move = relocation.mover([("/a", "/x"), ("/a/tmp", "/y")])
    assert list(map(move, ("/a", "/a/b", "/a/tmp/c", "/ab"))) == ["/x", "/x/b", "/y/c", "/ab"]


LEADER = Hello(0, 0, "alpha", 1, software="Python 3.11", tests=["t.py::a", "t.py::b"], files={"t.py": "1"})
AGENT = replace(LEADER, rank=1, node=1, machine="beta", serves=True)


@pytest.mark.parametrize(
    ("change", "narrowed", "words"),
    [
        ({"tests": ["t.py::b", "t.py::a"]}, False, None),
        ({"tests": ["t.py::a"]}, True, "Only on node 0 (alpha), not on node 1 (beta):\n  t.py::b"),
        ({"tests": [*LEADER.tests, *"1234567"]}, False, "  5\n  ... and 2 more"),
        ({"tests": [*LEADER.tests, "t.py::c"]}, True, None),
        ({"files": {"t.py": "2"}}, False, "Give both the same checkout.\n  t.py"),
        ({"software": "Python 3.12"}, False, "node 1 (beta) has Python 3.12"),
        ({"serves": False, "tests": []}, False, None),
        ({"serves": False, "problem": "it broke"}, False, "On node 1 (beta), it broke"),
    ],
)
def test_objections(change, narrowed, words):
    found = objections(LEADER, [replace(AGENT, **change)], narrowed=narrowed)
    assert [words in objection for objection in found] == [True] if words else found == []
