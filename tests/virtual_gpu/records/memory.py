"""Prints the peak memory, in MiB, of two training steps on `cuda`, real or virtual: memory.py SET-UP ...

A set-up is a model, its switches and its batch, as in llama20m,autocast,2x1024. What earlier ones have left,
which is cuBLAS's workspaces, is `before`, and part of the peak.
"""

import gc
import json
import sys

import torch
import transformers


def configured(name):
    if name == "resnet50":
        return transformers.AutoModelForImageClassification, transformers.ResNetConfig()
    sizes = {"vocab_size": 8000, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = {
        "llama20m": lambda: transformers.LlamaConfig(intermediate_size=1408, num_key_value_heads=4, **sizes),
        "gpt17m": lambda: transformers.GPT2Config(**sizes),
    }[name]()
    config.use_cache = False
    return transformers.AutoModelForCausalLM, config


def train(set_up):
    name, *switches, batch = set_up.split(",")
    rows, length = map(int, batch.split("x"))
    kind, config = configured(name)
    options = {"dtype": torch.bfloat16 if "bfloat16" in switches else torch.float32}
    if "eager" in switches:
        options["attn_implementation"] = "eager"
    with torch.device("cuda"):
        model = kind.from_config(config, **options).train()
    if "checkpointed" in switches:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in switches or None)
    for _ in range(2):
        if name == "resnet50":
            inputs = torch.randn(rows, 3, length, length, device="cuda")
            labels = torch.zeros(rows, dtype=torch.long, device="cuda")
        else:
            inputs = labels = torch.randint(config.vocab_size, (rows, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in switches):
            loss = model(inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    for set_up in sys.argv[1:]:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        figures = {"before": torch.cuda.memory_allocated()}
        train(set_up)
        figures.update(allocated=torch.cuda.max_memory_allocated(), reserved=torch.cuda.max_memory_reserved())
        mebibytes = {name: round(size / (1 << 20)) for name, size in figures.items()}
        print(json.dumps({"name": set_up, "ranks": 1, **mebibytes}), flush=True)
