"""Events go in and findings come out, with no torch."""
