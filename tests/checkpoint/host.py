"""One of several hosts: `python -m tests.checkpoint.host LONGEST_DELAY ARGUMENTS...` runs `qwen3vl ARGUMENTS...`.

It sleeps at random before each read of a weight and each step, and last prints how many values it read.
"""

import random
import sys
import time

from qwen3vl_jax.checkpoint.stored import StoredWeights
from qwen3vl_jax.cli.main import main
from qwen3vl_jax.engine.runner import Runner


def delayed(function, longest):
    def wrapper(*arguments):
        time.sleep(random.uniform(0, longest))
        return function(*arguments)

    return wrapper


if __name__ == "__main__":
    delay, sizes, read = float(sys.argv[1]), [], StoredWeights.read
    StoredWeights.read = delayed(lambda *call: sizes.append((values := read(*call)).size) or values, delay / 10)
    Runner.run = delayed(Runner.run, delay)
    try:
        main(sys.argv[2:])
    finally:
        print(sum(sizes), flush=True)
