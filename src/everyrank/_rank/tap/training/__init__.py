"""Observes optimizers, loaders and files for the rules in `_rules.advice`. It adds no communication."""
