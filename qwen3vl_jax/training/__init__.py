"""Supervised fine-tuning with optax: the modules that generate, called without a cache."""
