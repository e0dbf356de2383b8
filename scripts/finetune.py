"""Fine-tunes on conversations. The same as `qwen3vl finetune`."""

import sys

from qwen3vl_jax.cli.main import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
