"""Prints the peak memory, in MiB, of two training steps on `cuda`, real or virtual: memory.py SET-UP ...

A set-up is a model, its switches and its batch, as in llama20m,autocast,2x1024. What earlier ones have left,
which is cuBLAS's workspaces, is `before`, and part of the peak. A virtual GPU does not compute large tensors.
"""

import gc
import json
import sys

import torch
import transformers
from transformers import AutoModelForCausalLM


def llama(*sizes):
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    return AutoModelForCausalLM, transformers.LlamaConfig(**dict(zip(names.split(), sizes, strict=True)))


MODELS = {
    "llama20m": llama(8000, 512, 1408, 4, 8, 4),
    "llama1b": llama(32000, 2048, 5632, 22, 32, 4),
    "llama8b": llama(128256, 4096, 14336, 32, 32, 8),
    "gpt17m": (
        AutoModelForCausalLM,
        transformers.GPT2Config(vocab_size=8000, n_embd=512, n_layer=4, n_head=8),
    ),
    "gpt774m": (AutoModelForCausalLM, transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20)),
    "bert": (
        transformers.AutoModelForMaskedLM,
        transformers.BertConfig(
            hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
        ),
    ),
    "resnet50": (transformers.AutoModelForImageClassification, transformers.ResNetConfig()),
}


def train(set_up):
    name, *switches, batch = set_up.split(",")
    rows, length = map(int, batch.split("x"))
    kind, config = MODELS[name]
    config.use_cache = False
    options = {"dtype": torch.bfloat16 if "bfloat16" in switches else torch.float32}
    if name != "resnet50":
        options["attn_implementation"] = "eager" if "eager" in switches else "sdpa"
    with torch.device("cuda"):
        model = kind.from_config(config, **options).train()
    if "checkpointed" in switches:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [p for key, p in model.named_parameters() if "frozen" not in switches or "v_proj" in key]
    model.requires_grad_(False)
    optimizer = torch.optim.AdamW([p.requires_grad_() for p in trained], fused="fused" in switches or None)
    for _ in range(2):
        if name == "resnet50":
            inputs = torch.randn(rows, 3, length, length, device="cuda")
            labels = torch.zeros(rows, dtype=torch.long, device="cuda")
        else:
            inputs = labels = torch.randint(8000, (rows, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in switches):
            loss = model(inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    if virtual := sys.modules.get("everyrank._virtual_gpu"):
        virtual.hollow.begin()
    for set_up in sys.argv[1:]:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        figures = {"before": torch.cuda.memory_allocated()}
        train(set_up)
        figures.update(allocated=torch.cuda.max_memory_allocated(), reserved=torch.cuda.max_memory_reserved())
        mebibytes = {name: round(size / (1 << 20)) for name, size in figures.items()}
        print(json.dumps({"name": set_up, "ranks": 1, **mebibytes}), flush=True)
