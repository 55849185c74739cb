"""What `assert_fits` predicts beside an H200's records, and how long it takes on large models.

Usage: fit.py records, or fit.py times.
"""

import contextlib
import io
import json
import sys
import time
from pathlib import Path

import everyrank

RECORDS = Path(__file__).parents[1] / "tests/virtual_gpu/records"
sys.path.insert(0, str(RECORDS))


def recorded_set_up(world, name):
    import memory

    memory.train(name)


def llama_70b(world):
    """FSDP2 and tensor parallelism over 8, with each layer checkpointed."""
    import memory
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cuda", (world.size // 8, 8), mesh_dim_names=("data", "tensor"))
    kind, config = memory.llama(128256, 8192, 28672, 80, 64, 8)
    config.use_cache = False
    with torch.device("meta"):
        model = kind.from_config(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tensor"], plan)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters(), foreach=False)
    while True:
        tokens = torch.randint(128256, (1, 8192), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def predict(fn, size, *args):
    with contextlib.redirect_stdout(io.StringIO()):
        return everyrank.assert_fits(fn, size, args=args, virtual_gpu_model="h200", timeout=3600)[0]


def records():
    import memory  # noqa: F401  So that the fork server has transformers.

    print("| Set-up | Allocated, MiB | Predicted | Reserved, MiB | Predicted |\n|---|--:|--:|--:|--:|")
    for row in map(json.loads, (RECORDS / "h200/memory.jsonl").read_text().splitlines()):
        peak = predict(recorded_set_up, 1, row["name"])._asdict()
        cells = [f"{row[name]:,} | {peak[name] / (row[name] << 20) - 1:+.1%}" for name in peak]
        print(f"| `{row['name']}` | {' | '.join(cells)} |", flush=True)


def times():
    for title, arguments in {
        "Llama 8B, one rank": (recorded_set_up, 1, "llama8b,bfloat16,1x4096"),
        "Llama 70B, 512 ranks": (llama_70b, 512),
    }.items():
        began = time.perf_counter()
        peak = predict(*arguments)
        print(f"{title}: {time.perf_counter() - began:.1f} s, {peak.allocated / 2**30:.1f} GiB allocated")


if __name__ == "__main__":
    {"records": records, "times": times}[sys.argv[1]]()
