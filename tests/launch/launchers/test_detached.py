"""The way in which Windows starts ranks. It needs nothing that Linux lacks, so it can run here."""

import os
import socket
import threading

import psutil
import torch.distributed as dist

from everyrank._core.model.outcomes import Status
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.engines import processes, runner
from everyrank._launch.engines.engine import JobRequest
from everyrank._launch.launchers import detached
from everyrank._launch.launchers.worker_group import WorkerGroup
from everyrank._launch.supervisor.listener import Listener


class Detached:
    def start(self, spec, environments):
        return detached.start(environments)


def test_results_output_and_deaths_arrive():
    def body(world):
        print("from", world.rank)
        dist.barrier()
        if world.rank == 1:
            os._exit(3)
        return os.getpid()

    spec = WorldSpec(size=2)
    group = WorkerGroup.start(spec, Detached())
    verdict = processes.attempt(
        group, JobRequest(runner.function_job(body, (), None), spec, "body", Listener())
    ).verdict
    assert verdict.status is Status.CRASHED
    assert [(cause.rank, cause.exit_code) for cause in verdict.causes] == [(1, 3)]
    assert [outcome.stdout.splitlines()[-1] for outcome in verdict.outcomes] == ["from 0", "from 1"]
    assert not any(psutil.pid_exists(process.pid) for process in group.processes)


def test_a_connection_without_a_ticket_is_dropped():
    ticket = "t" * 32
    with socket.create_server(("127.0.0.1", 0)) as listener:
        greetings = [b"x" * 33, *(ticket.encode() + bytes([role]) for role in range(3))]
        clients = []

        def connect():
            for greeting in greetings:
                clients.append(socket.create_connection(listener.getsockname()))
                clients[-1].sendall(greeting)

        thread = threading.Thread(target=connect)
        thread.start()
        [accepted] = detached.accept(listener, [ticket], lambda: True)
        thread.join()
    assert [one.getpeername() for one in accepted] == [one.getsockname() for one in clients[1:]]
    assert clients[0].recv(1) == b""
    for connection in (*clients, *accepted):
        connection.close()
