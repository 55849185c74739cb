"""Everything that we use of torch's, pytest's and Python's private parts."""
