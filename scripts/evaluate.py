"""Runs a benchmark, or answers a file of conversations. The same as `qwen3vl evaluate`."""

import sys

from qwen3vl_jax.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
