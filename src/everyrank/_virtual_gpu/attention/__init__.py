"""Attention takes the kernel that a card takes, with that kernel's layout and memory."""

from __future__ import annotations

from everyrank._core.system.patching import when_imported
from everyrank._virtual_gpu.attention import choice, flex, fused
from everyrank._virtual_gpu.attention.choice import reset

__all__ = ["fused", "install", "reset"]


def install() -> None:
    choice.install()
    when_imported("torch._higher_order_ops.flex_attention", flex.install)
