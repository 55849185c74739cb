"""The in-memory backend has no gaps."""

import torch

from everyrank.conformance import suite

# Older versions of torch refuse these, before any backend sees them.
REFUSED = ["all_gather"] + ["all_to_all", "reduce_scatter"] * (torch.__version__ >= "2.7")
GAPS = [
    f"unsupported: functional.{name} transposed|strided" for name in REFUSED if torch.__version__ < "2.11"
]

TestInMemory = suite(engine="thread", ranks=[3], timeout=120, gaps=GAPS)
