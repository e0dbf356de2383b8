"""The sizes and dtypes of one device's share of a model, which decide the kernels and their tile sizes."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qwen3vl_jax.config import Config, LinearAttentionConfig
from qwen3vl_jax.quantisation.eight_bit import Order


@dataclass(frozen=True)
class KernelShapes:
    config: Config
    tensor: int
    """The size of the mesh's axis that divides the heads."""
    dtype: np.dtype
    quantised_dtype: DTypeLike | None = None
    """The dtype of the weights' quantised values, if the weights are quantised."""
    block: int | None = None
    """How many inputs of a quantised weight share one scale. None means all of the inputs."""
    cache_dtype: DTypeLike | None = None
    """The dtype of an 8-bit KV cache."""
    order: Order = "rows"
    """The layout of quantised weights."""
    devices: int = 1
    is_training: bool = False
    is_scanned: bool = False
    """Whether the layers' weights are stacked, so that a step slices each weight before its matmul."""
    can_run: bool = True
    """False if the devices exist only for the compiler."""
    workload_elements: int = 2**27
    """The size of a timed example's KV cache or weights, which is several times a GPU's L2 cache."""

    @property
    def dtype_name(self) -> str:
        return jnp.dtype(self.dtype).name

    @property
    def weights_name(self) -> str:
        return jnp.dtype(self.quantised_dtype or self.dtype).name

    @property
    def heads(self) -> int:
        return self.config.text.num_heads // self.tensor

    @property
    def kv_heads(self) -> int:
        return max(1, self.config.text.num_kv_heads // self.tensor)

    @property
    def delta_sizes(self) -> LinearAttentionConfig | None:
        """One device's part of Gated DeltaNet's heads."""
        if not (sizes := self.config.text.linear_attention):
            return None
        return replace(sizes, key_heads=sizes.key_heads // self.tensor, value_heads=sizes.value_heads // self.tensor)

    @property
    def vision_heads(self) -> int:
        heads = self.config.vision.num_heads
        return heads if heads % self.tensor else heads // self.tensor

    @property
    def is_int4(self) -> bool:
        return self.quantised_dtype == jnp.int4

    @property
    def mlp_size(self) -> int:
        """The whole width of the dense MLP, or of a mixture's shared expert. Zero if there is neither."""
        text = self.config.text
        return text.experts.shared_size if text.experts else text.intermediate_size

    @property
    def mlp_width(self) -> int:
        return self.mlp_size // math.gcd(self.mlp_size, self.tensor)

    @property
    def attention_widths(self) -> tuple[int, int]:
        """One device's part of the inputs of `o_proj`, and of the outputs of the fused `qkv_proj`."""
        text = self.config.text
        fused_heads = self.heads * (1 + text.has_attention_gate) + 2 * self.kv_heads
        return self.heads * text.head_dim, fused_heads * text.head_dim

    @property
    def dense_widths(self) -> list[int]:
        """One device's part of the sides of the decoder's projections. XLA multiplies by `in_proj_ba` and the gates."""
        widths = [self.config.text.hidden_size, *self.attention_widths, *[self.mlp_width] * bool(self.mlp_size)]
        if sizes := self.config.text.linear_attention:
            values = sizes.value_heads * sizes.value_dim
            widths += [values // self.tensor, (sizes.channels + values) // self.tensor]
        return widths

    @property
    def uncached_head_dims(self) -> list[int]:
        """The head sizes that `range_attention` meets."""
        return [self.config.vision.head_dim, *[self.config.text.head_dim] * self.is_training]

    @property
    def workload_matrix(self) -> tuple[int, int]:
        """The inputs and outputs of a timed example's weight."""
        hidden = self.config.text.hidden_size
        return hidden, max(1, self.workload_elements // hidden // 1024) * 1024

    def blocks(self, inputs: int) -> int:
        """Counts the scales of one output of a quantised weight."""
        return inputs // math.gcd(inputs, self.block or 0)

    def describe_heads(self) -> str:
        cache = f", cached in {jnp.dtype(self.cache_dtype).name}" if self.cache_dtype else ""
        heads = f"{self.heads} heads and {self.kv_heads} KV heads of {self.config.text.head_dim}"
        return f"{heads}, {self.dtype_name}{cache}"

    def describe_delta_heads(self) -> str | None:
        if not (sizes := self.delta_sizes):
            return None
        keys, values = sizes.key_heads, sizes.value_heads
        return f"{keys} key heads of {sizes.key_dim} and {values} value heads of {sizes.value_dim}, {self.dtype_name}"

    def describe_width(self) -> str:
        return f"width {self.config.text.hidden_size}, {self.dtype_name}"
