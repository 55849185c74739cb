"""The secret, the door and the signed frames, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch.distributed as dist

from everyrank import UsageError
from everyrank._core.model.variables import rank_variables
from everyrank._launch.launchers.cluster import discovery, node_link
from everyrank._launch.launchers.cluster.agent import Agent
from everyrank._launch.launchers.cluster.handshake import Hello, has_virtual_local_ranks
from everyrank._launch.launchers.cluster.node_link import FrameKind
from everyrank._launch.launchers.cluster.relocation import StartState
from everyrank._launch.launchers.cluster.remote import RemoteNode, RemoteProcess
from everyrank._launch.launchers.cluster.torchrun import Launch, under_torchrun
from everyrank._launch.launchers.worker_group import new_run_id

SECRET = b"s" * 16
HELLO = Hello(1, 1, "beta", 1, serves=True)


@pytest.fixture
def held():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def later(held):
    return held.enter_context(ThreadPoolExecutor()).submit


@pytest.fixture
def listener(held):
    return held.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))


@pytest.fixture
def connect(held, listener):
    return lambda: held.enter_context(socket.create_connection(listener.getsockname(), 60))


@pytest.fixture
def authenticator(held, listener):
    return held.enter_context(discovery.Authenticator(listener, SECRET))


@pytest.fixture
def ends(held, authenticator, connect, later):
    entering = later(node_link.enter, connect(), SECRET)
    leader = authenticator.next(60)
    held.callback(leader.close)
    return leader, entering.result()


@pytest.fixture
def launches():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=False)
    told = (rank_variables(rank, 2, 1, ("127.0.0.1", store.port), "none") for rank in (0, 1))
    yield [Launch.read({**one, "EVERYRANK_SECRET": SECRET.decode()}) for one in told]


def test_a_crowd_of_outsiders_keeps_nobody_out(authenticator, connect, later):
    for words in [b"", b"slow", b"\xff" * 1000] * 100:
        connect().sendall(words)
    entering = later(node_link.enter, connect(), SECRET)
    admitted = authenticator.next(60)
    entering.result().send(FrameKind.HELLO, 7, b"it is me")
    assert admitted.receive() == (FrameKind.HELLO, 7, b"it is me")
    assert authenticator.refused >= 99
    admitted.close()


def test_an_answer_is_good_for_one_challenge(authenticator, connect, later):
    admitting = later(authenticator.next, 60)
    first, second = connect(), connect()
    asked = first.recv(100)
    second.recv(100)
    second.sendall(b"n" * 32 + node_link._sign(SECRET, b"follower's proof", asked + b"n" * 32))
    assert second.recv(100) == bytes(32)
    first.sendall(b"n" * 32 + node_link._sign(SECRET, b"follower's proof", asked + b"n" * 32))
    admitted = admitting.result()
    assert admitted.socket.getpeername() == first.getsockname()
    admitted.close()


def test_a_leader_must_prove_the_secret_too(held, listener, connect, later):
    entering = later(node_link.enter, connect(), SECRET)
    impostor = held.enter_context(listener.accept()[0])
    impostor.sendall(node_link.challenge())
    impostor.sendall(impostor.recv(64, socket.MSG_WAITALL)[32:])
    with pytest.raises(node_link.Refused):
        entering.result()


@pytest.mark.parametrize("at", [0, 4, 5, 20, 46, -1, "repeated", "reflected"])
def test_frames_cannot_be_changed_on_the_way(ends, at):
    leader, follower = ends
    leader.send(FrameKind.REQUEST, 1, b"body")
    frame = bytearray(follower.socket.recv(13 + 32 + 4 + 32, socket.MSG_WAITALL))
    if at == "reflected":
        leader, follower = follower, leader
    elif at == "repeated":
        leader.socket.sendall(frame)
        assert follower.receive() == (FrameKind.REQUEST, 1, b"body")
    else:
        frame[at] ^= 1
    leader.socket.sendall(frame)
    with pytest.raises(ConnectionError, match="altered"):
        follower.receive()


def test_the_port_of_an_earlier_run_is_passed_over(launches, later, held):
    closed = held.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    discovery._store(launches[0]).set("everyrank/leader", f"{closed.getsockname()[1]} old")
    with pytest.raises(UsageError, match=r"Node 0 could not be reached within 0\.5 s: 127\.0\.0\.1, port"):
        discovery.join(replace(launches[1], join_seconds=0.5), HELLO)
    joining, joined = later(discovery.join, launches[1], HELLO), []
    discovery.gather(launches[0], joined)
    held.callback(joining.result().close)
    held.callback(joined[0][1].close)
    assert [hello for hello, _ in joined] == [HELLO]


def test_without_a_secret_nobody_is_taken_for_an_agent(launches, later, held):
    leader, follower = (replace(launch, nodes=1, secret=b"") for launch in launches)
    joined = []
    gathering = later(discovery.gather, leader, joined)
    for serves in (True, False):
        held.callback(discovery.join(follower, replace(HELLO, serves=serves)).close)
    gathering.result()
    held.callback(joined[0][1].close)
    assert [hello.serves for hello, _ in joined] == [False]


def test_both_ends_name_a_wrong_secret(launches, later):
    joining = later(discovery.join, replace(launches[1], secret=b"t" * 16), HELLO)
    with pytest.raises(UsageError, match=r"Node 1 did not join within 3 s\. .*another secret"):
        discovery.gather(replace(launches[0], join_seconds=3), [])
    with pytest.raises(UsageError, match=r"Node 0 has another EVERYRANK_SECRET than node 1 \(beta\)"):
        joining.result()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"EVERYRANK_SECRET": "short"}, "at least 16 characters"),
        ({"LOCAL_WORLD_SIZE": "0"}, "LOCAL_WORLD_SIZE is '0'"),
        ({"GROUP_RANK": ""}, "GROUP_RANK is ''"),
        *(({"EVERYRANK_JOIN_SECONDS": bad}, "positive number") for bad in ("soon", "0", "nan", "inf")),
    ],
)
def test_bad_variables(change, words):
    told = {**rank_variables(0, 2, 1, ("a", 1), "none"), "EVERYRANK_SECRET": "s" * 16}
    with pytest.raises(UsageError, match=words):
        Launch.read({**told, **change})


@pytest.mark.parametrize("virtual", [False, True])
@pytest.mark.parametrize("sizes", [[1, 1], [2, 2, 2], [3, 2, 4], [1, 3]])
def test_each_other_node_has_one_agent(sizes, virtual):
    hellos = []
    for node, size in enumerate(sizes):
        for place in range(size):
            told = rank_variables(len(hellos), sum(sizes), size, ("a", 1), "none")
            told |= {"GROUP_RANK": str(node), "LOCAL_RANK": "0" if virtual else str(place)}
            one = Launch.read({**told, "EVERYRANK_SECRET": "s" * 16})
            hellos.append(Hello(one.rank, node, "", size, one.serves, local_rank=one.local_rank))
    assert [hello.node for hello in hellos if hello.serves] == list(range(1, len(sizes)))
    assert has_virtual_local_ranks(hellos) == (virtual and max(sizes) > 1)


def test_a_fault_in_an_agent_names_the_node(ends, later, held):
    held.callback(ends[1].close)
    serving = later(Agent(ends[1], None).serve)
    node = RemoteNode(HELLO, ends[0], StartState())
    with pytest.raises(UsageError, match=r"(?s)On node 1 \(beta.*the agent failed.*KeyError: 7"):
        node.ask("restart", 7, 0, 8).result(60)
    node.link.cut()
    with pytest.raises(OSError):
        serving.result(60)
    node.wait_until_gone()
    process = RemoteProcess(node)
    held.callback(process.close)
    assert not process.frozen(), "a rank is called frozen only on its agent's word"


def test_our_own_ranks_are_no_nodes():
    told = [{}, {"TORCHELASTIC_RUN_ID": new_run_id()}, {"TORCHELASTIC_RUN_ID": "none"}]
    assert list(map(under_torchrun, told)) == [False, False, True]
