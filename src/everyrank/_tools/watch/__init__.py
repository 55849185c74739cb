"""`everyrank watch`: runs pytest again and again, from a process that keeps the libraries imported."""
