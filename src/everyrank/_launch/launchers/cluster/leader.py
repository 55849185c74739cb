"""In the leader: counts what the nodes offer, and starts one group of ranks on all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from everyrank._core.model.engines import ENGINES, traits_of
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system.import_log import ImportLog
from everyrank._launch.launchers.cluster import layout
from everyrank._launch.launchers.cluster.remote import RemoteNode, RemoteProcess
from everyrank._launch.launchers.selection import Launchers
from everyrank._launch.launchers.worker_group import Launcher, WorkerGroup, new_run_id, serve_store
from everyrank._launch.supervisor.rank_process import RankProcess
from everyrank._rank import platform
from everyrank._rank.platform import needs

_UNLIMITED = max(traits.most_ranks for traits in ENGINES.values())


def _single_node_reason(spec: WorldSpec) -> str | None:
    """What keeps a world on one machine."""
    if not traits_of(spec.engine).several_nodes:
        return f"the {spec.engine} engine"
    # mpirun places the ranks itself, and a certificate is made on each machine for itself.
    if platform.backend_of(spec.backend).launcher or "gloo-tls" in spec.backend:
        return f"the {spec.backend} backend"
    return None


class Cluster:
    """A `Placement` over all nodes. It also answers the platform's questions of what there is."""

    def __init__(self, launchers: Launchers, tell: Callable[[str], None]) -> None:
        self._launchers = launchers
        self._tell = tell
        self._nodes: Sequence[RemoteNode] = ()
        self._offers: Sequence[int] = ()
        self._address = ""
        self._network: dict[str, str] = {}
        self._known: dict[str, Any] = {}

    def open(self, nodes: Sequence[RemoteNode], offers: Sequence[int]) -> None:
        """`nodes` are all but this one. `offers` has torchrun's --nproc-per-node for each, this one first."""
        self._nodes, self._offers = nodes, offers
        for node in nodes:
            node.tell = self._tell
        if nodes:
            # One of them may share this machine, and have come by loopback.
            addresses = (node.link.here for node in nodes)
            self._address = min(addresses, key=lambda address: address.startswith(("127.", "::1")))
            self._network = layout.network(self._address)

    # What there is.

    @property
    def _limited(self) -> bool:
        return max(self._offers) > 1

    def _survey(self, at: int, question: str, spec: WorldSpec) -> Any:
        if at == 0:
            return getattr(layout, question)(spec)
        key = repr(
            (at, question, spec.size, spec.device, spec.backend, spec.share_devices, spec.env, spec.hardware)
        )
        if key not in self._known:
            self._known[key] = self._nodes[at - 1].ask(question, spec).result()
        return self._known[key]

    def _capacities(self, spec: WorldSpec) -> list[int]:
        """The most ranks that each node can take."""
        capacities = [offer if self._limited else _UNLIMITED for offer in self._offers]
        if spec.device == "cpu":
            return capacities
        each = _UNLIMITED if spec.share_devices and platform.backend_of(spec.backend).shares_devices else 1
        return [
            min(capacity, each * self._survey(at, "devices", spec)) for at, capacity in enumerate(capacities)
        ]

    def all_ranks(self, device: str) -> int:
        return max(2, sum(self._offers if device == "cpu" else self._capacities(WorldSpec(device=device))))

    def missing(self, spec: WorldSpec) -> str | None:
        if _single_node_reason(spec):
            return needs.missing(spec)
        if self._limited and spec.size > sum(self._offers):
            offers = " + ".join(map(str, self._offers))
            return f"needs {spec.size} ranks, and torchrun's --nproc-per-node offers {offers}"
        capacities = self._capacities(spec)
        if spec.size > sum(capacities):
            offers = " + ".join(map(str, capacities))
            found = f"needs {spec.size} {spec.device} devices, and the nodes offer {offers}"
            return (not any(capacities) and needs.missing(spec)) or found
        if (spec.device, spec.backend) != ("cpu", "gloo"):
            for at, ranks in enumerate(layout.assign_ranks(spec, capacities)):
                if ranks and (lack := self._survey(at, "missing", layout.part(spec, at, ranks))):
                    return f"{lack} (on node {at})"
        return None

    # Starting ranks.

    def choose(self, spec: WorldSpec, path: str | None = None) -> Launcher:
        """For this node's ranks. Each other node chooses its own."""
        launcher = self._launchers.choose(spec, path)
        if self._nodes and (reason := _single_node_reason(spec)):
            self._tell(f"everyrank: {reason} cannot span nodes, so its tests ran on node 0 alone.")
        return launcher

    def start(self, spec: WorldSpec, launcher: Launcher, path: str | None) -> WorkerGroup:
        if not self._nodes or _single_node_reason(spec):
            return self._launchers.start(spec, launcher, path)
        for node in self._nodes:
            node.check()
        shares = layout.assign_ranks(spec, self._capacities(spec))
        with ExitStack() as held, ExitStack() as undo:
            store = serve_store(self._address, held)
            told = layout.variables(spec, shares, store, new_run_id())
            processes: list[RankProcess] = []
            indices: list[int | None] = []
            # Each node adds the rest of its ranks' variables itself.
            variables = [{"TORCHELASTIC_RESTART_COUNT": "0"} for _ in told]
            restarts: list[Callable[[], RankProcess]] = []
            replies = []
            for at, ranks in enumerate(shares):
                part, own = layout.part(spec, at, ranks), told[ranks.start : ranks.stop]
                if ranks and at == 0:
                    here = WorkerGroup.on_this_machine(part, launcher, store, own, self._network)
                    held.callback(here.close, wait=False)
                    processes += here.processes
                    indices += here.device_indices
                    variables[: len(ranks)] = here.variables
                    restarts += [partial(here.restart, place) for place in ranks]
                elif ranks:
                    node = self._nodes[at - 1]
                    there = [RemoteProcess(node) for _ in ranks]
                    numbers = [process.number for process in there]
                    held.callback(node.ask, "release", numbers[0])
                    for process in there:
                        undo.callback(process.close)
                    processes += there
                    restarts += [partial(_restart, node, numbers[0], place) for place in range(len(ranks))]
                    replies.append(node.ask("start", numbers, part, path, store, own))
            for reply in replies:
                indices += reply.result()
            undo.pop_all()
            return WorkerGroup(
                spec,
                processes,
                store,
                tuple(indices),
                variables,
                held.pop_all(),
                lambda rank: restarts[rank](),
            )

    def learn(self, launcher: Launcher, path: str, imports: ImportLog) -> None:
        self._launchers.learn(launcher, path, imports)

    def close(self) -> None:
        self._launchers.close()


def _restart(node: RemoteNode, first: int, place: int) -> RankProcess:
    with ExitStack() as undo:
        process = RemoteProcess(node)
        undo.callback(process.close)
        node.ask("restart", first, place, process.number).result()
        undo.pop_all()
    return process
