"""Writes a Hugging Face checkpoint as an Orbax folder. The same as `qwen3vl convert`."""

import sys

from qwen3vl_jax.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
