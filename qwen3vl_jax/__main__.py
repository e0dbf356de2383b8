from qwen3vl_jax.cli.main import main

main()
