"""Attention and the experts' product: one XLA reference, one back end per platform, and `choose.py` to pick."""
