"""Measures us, transformers and the machine's own limits on the same inputs, with random weights."""
