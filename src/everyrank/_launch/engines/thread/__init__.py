"""The `thread` engine's ranks: threads of one worker process, which take turns."""
