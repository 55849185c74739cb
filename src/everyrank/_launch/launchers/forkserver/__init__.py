"""A warm process from which ranks are forked."""
