"""The half of the conformance suite that runs in the ranks. Only this half imports torch."""
