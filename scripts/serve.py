"""Serves OpenAI's chat and completions API. The same as `qwen3vl serve`."""

import sys

from qwen3vl_jax.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
