"""The environment variables by which torchrun tells a process who it is."""

# The plugin imports this for every project, so it imports next to nothing.

from collections.abc import Mapping

# Ours: they pass a node's GPUs on to every process that is started.
OUR_RUNS = "everyrank-"
"""How the run id of our own ranks begins. They have torchrun's variables too, and are no nodes."""
DEBUG = "EVERYRANK_DEBUG"
VIRTUAL_GPUS = "EVERYRANK_VIRTUAL_GPUS"
VIRTUAL_GPU_IGNORE = "EVERYRANK_VIRTUAL_GPU_IGNORE"
"""The codes, or `all`, that a process with no supervisor leaves out."""
SHARED_GPUS = "EVERYRANK_SHARED_GPUS"
GPU_PROPERTIES = {"virtual": "everyrank-virtual-gpus", "shared": "everyrank-shared-gpus"}
"""The JUnit property of each test that had them."""
NOT_WITH = {"virtual": "real ones", "shared": "several cards"}
"""What a pass with each kind is not."""


def renumbered(variable: str, gpus: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Where `variable` is about to give `environ` other GPUs than those among which its mask chose."""
    if "CUDA_VISIBLE_DEVICES" in environ and environ.get(variable) != str(gpus):
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    return {}


def rank_variables(
    rank: int, size: int, local_size: int, store: tuple[str, int], run_id: str
) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(rank % local_size),
        "LOCAL_WORLD_SIZE": str(local_size),
        "GROUP_RANK": str(rank // local_size),
        "GROUP_WORLD_SIZE": str(size // local_size),
        "ROLE_NAME": "default",
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(size),
        "MASTER_ADDR": store[0],
        "MASTER_PORT": str(store[1]),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


RANK_VARIABLES = frozenset(rank_variables(0, 1, 1, ("", 0), ""))
