"""A training step on a virtual GPU over the same step in float32 on the CPU. Prints a Markdown table.

They take turns in one rank, with every check on. It counts processor time, on one thread.

python benchmarks/virtual_steps.py [ROUNDS]
"""

import statistics
import sys
import time

import torch
from torch import nn

import everyrank

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
WARM_UP = 4


def transformer(dropout):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, dropout, batch_first=True), 2)


def perceptron(width):
    return nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(width, width), nn.GELU())))


def convolutions():
    layers = ((nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3))
    return nn.Sequential(*(each for layer in layers for each in layer))


MODELS = {
    "Transformer": (lambda: transformer(0.0), (8, 64, 128)),
    "With dropout": (lambda: transformer(0.1), (8, 64, 128)),
    "MLP of width 256": (lambda: perceptron(256), (256, 256)),
    "MLP of width 8": (lambda: perceptron(8), (8, 8)),
    "Convolutions": (convolutions, (8, 16, 32, 32)),
    "LSTM": (lambda: nn.LSTM(128, 128, 2), (32, 16, 128)),
    "GRU": (lambda: nn.GRU(128, 128, 2), (32, 16, 128)),
}


def make_step(device, name, dtype):
    make, shape = MODELS[name]
    model, x = make().to(device), torch.randn(shape, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=16, enabled=dtype == torch.float16)

    def step():
        began = time.process_time()
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            output = model(x)
        loss = (output[0] if isinstance(output, tuple) else output).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        return time.process_time() - began

    return step


def measure(world, rounds):
    torch.set_num_threads(1)
    medians = {}
    for name in MODELS:
        steps = [
            make_step("cpu", name, None),
            *(make_step("cuda", name, each) for each in PRECISIONS.values()),
        ]
        times = [[step() for step in steps] for _ in range(WARM_UP + rounds)]
        medians[name] = [statistics.median(own) for own in zip(*times[WARM_UP:], strict=True)]
    return medians


def main(rounds=7):
    (medians,) = everyrank.run(measure, 1, args=(rounds,), check="all", virtual_gpus=1, timeout=1800)
    print(f"| Model | CPU | {' | '.join(PRECISIONS)} |\n|---{'|--:' * 4}|")
    for name, (plain, *virtual) in medians.items():
        ratios = " | ".join(f"{each / plain:.2f}" for each in virtual)
        print(f"| {name} | {plain * 1000:.1f} ms | {ratios} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
