"""Looks at the user's models and values, without running their code or keeping them alive."""
