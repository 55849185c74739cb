"""Whether a run that is stopped and restarted is the same run."""
