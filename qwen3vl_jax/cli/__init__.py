"""The `qwen3vl` command. Its modules import jax only inside their functions, so that `--help` is quick."""
