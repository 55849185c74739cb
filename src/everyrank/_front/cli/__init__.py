"""The `everyrank` command, one module for each subcommand."""
