"""The sizes to which each platform pads its steps. More of them waste less work, and take longer to compile."""

from typing import NamedTuple


class Ladders(NamedTuple):
    encode: list[int]
    """In vision tokens."""
    prefill: list[int]
    decode: list[int]
    sample: list[int]


def _steps(low: int, high: int = 2**20, each: int = 1) -> list[int]:
    """From `low` to below `high`, both powers of two, with `each` even steps to every doubling."""
    powers = [low << shift for shift in range((high // low).bit_length() - 1)]
    return [power + power * step // each for power in powers for step in range(each)]


LADDERS = {
    # Every padded row costs as much as a real one.
    "cpu": Ladders(
        encode=[64, 128, *_steps(256, 1024, 4), *_steps(1024, each=2)],
        prefill=[16, *_steps(32, 128, 2), *_steps(128, 1024, 4), *_steps(1024, each=2)],
        decode=[*_steps(1, 64), *_steps(64, each=2)],
        sample=[1, 4, 16, 64],
    ),
    # The compiler pads two to seven rows to eight itself, with a launch for each product.
    "gpu": Ladders(
        encode=[64, 128, *_steps(256, each=2)],
        prefill=[32, 64, *_steps(128, each=2)],
        decode=[1, *_steps(8, 64), *_steps(64, each=2)],
        sample=[1, 16, 64],
    ),
    # Up to a few hundred rows a product waits for its weights, and attention skips padding. Compiling is slow.
    "tpu": Ladders(
        encode=_steps(256),
        prefill=[256, 512, *_steps(1024, each=2)],
        decode=[8, 32, *_steps(128)],
        sample=[8],
    ),
}
