"""Processes, sockets, frames and patching: plumbing that knows nothing of ranks."""
