"""What Python runs as it starts. This folder goes on the path of descendants, so it holds nothing else."""
