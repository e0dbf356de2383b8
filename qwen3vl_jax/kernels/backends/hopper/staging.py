"""Takes tiles of an 8-bit KV cache to the tensor cores: into shared memory as they are, and then widened there."""

import math
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref, broadcast_rows
from qwen3vl_jax.quantisation.kv_cache import widen


class Staging(NamedTuple):
    """A ring of buffers for one head's keys, or for its values."""

    bits: Ref
    scales: Ref
    ready: Ref

    @staticmethod
    def declare(stages: int, key_tile: int, head_dim: int) -> "Staging":
        width = math.gcd(head_dim, 128)
        transforms = (plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width))  # type: ignore[abstract]
        return Staging(
            plgpu.SMEM((stages, key_tile, head_dim), jnp.int8, transforms=transforms),
            plgpu.SMEM((stages, key_tile), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        )

    def fetch(self, slot: Array | int, cache: Any, page: Array, keys: Any, head: Array) -> None:
        """Starts to copy a tile. `cache` is a `QuantisedPages` of references, and `keys` a slice of the page."""
        head_dim, ready = self.bits.shape[-1], self.ready.at[slot]
        plgpu.copy_gmem_to_smem(cache.bits.at[page, keys, pl.ds(head * head_dim, head_dim)], self.bits.at[slot], ready)
        plgpu.copy_gmem_to_smem(cache.scales.at[page, head, keys], self.scales.at[slot], ready)

    def widen_into(self, operand: Ref, slot: Array | int, stands_for: DTypeLike) -> None:
        """Waits for a tile, and leaves it in `operand` in bfloat16. The slot may then be fetched into again."""
        plgpu.barrier_wait(self.ready.at[slot])
        keys, head_dim = operand.shape
        width = min(head_dim, 128)  # More channels at once would spill registers.
        for first_key, first_channel in product(range(0, keys, ROWS), range(0, head_dim, width)):
            rows, columns = pl.ds(first_key, ROWS), pl.ds(first_channel, width)
            bits = plgpu.load(self.bits.at[slot, rows, columns], layout=plgpu.Layout.WGMMA)
            scales = plgpu.load(self.scales.at[slot, rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            widened = widen(bits, stands_for, jnp.bfloat16)
            operand[rows, columns] = widened * broadcast_rows(scales.astype(jnp.bfloat16), bits)
        plgpu.commit_smem()
