"""Measures speed beside transformers. The same as `qwen3vl bench`."""

import sys

from qwen3vl_jax.cli.main import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
