"""toy.py [FOLDER [STEPS]]: a small model under DDP, which goes on from the checkpoint in FOLDER."""

import os
import sys

import torch
import torch._dynamo  # Imported by DDP, it would hold on to the group.
import torch.distributed as dist
from torch import nn

cuda = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
if cuda:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if cuda else "gloo")
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(48, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 10))
model = nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.AdamW(model.parameters())
batches, done = torch.randn(8, 64, 48).to(device), 0
path = os.path.join(sys.argv[1], "last.pt") if sys.argv[1:] else ""
if os.path.exists(path):
    done, weights, moments = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(done, int(sys.argv[2]) if sys.argv[2:] else len(batches)):
    optimizer.zero_grad()
    model(batches[step, dist.get_rank() :: dist.get_world_size()]).square().mean().backward()
    optimizer.step()
    if path and dist.get_rank() == 0 and step % 2:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), path)
# Plain torch now and then aborts on exit if the model keeps gloo's threads alive until then.
del model
dist.barrier()
dist.destroy_process_group()
