"""Rules for training that is wrong but never hangs. Observations in, advice out: no torch and no I/O."""
