"""Compares a checkpoint with transformers, stage by stage. The same as `qwen3vl verify`."""

import sys

from qwen3vl_jax.cli.main import main

if __name__ == "__main__":
    main(["verify", *sys.argv[1:]])
