"""What CUDA takes, refuses and returns, where that is not what the CPU does."""

from __future__ import annotations

from everyrank._virtual_gpu.cuda_rules import grouped_products, recurrent, table, twins

__all__ = ["grouped_products", "install"]


def install() -> None:
    for part in (table, twins, recurrent):
        part.install()
