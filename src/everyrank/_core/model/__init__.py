"""What the layers say to each other: plain values, with no torch, no pytest and no I/O."""
