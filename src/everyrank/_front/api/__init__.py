"""The public functions and classes. Each turns a call into a job, and its verdict into a result or error."""
