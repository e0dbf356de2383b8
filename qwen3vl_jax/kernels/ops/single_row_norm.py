"""RMSNorm where a device has one token."""

from functools import partial

import numpy as np
from jax.typing import DTypeLike

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.norm_rotary import rms_norm
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.shapes import KernelShapes


def norm_example(width: int, dtype: DTypeLike) -> tuple:
    rng = np.random.default_rng(0)
    return normal(rng, dtype, 1, width, scale=3), normal(rng, dtype, width)


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    return [KernelExample(norm_example(shapes.config.text.hidden_size, shapes.dtype))]


SINGLE_ROW_NORM = Operation("single_row_norm", partial(rms_norm, eps=1e-6), KernelShapes.describe_width, _examples)
