"""A model of a released shape with random weights, made on its devices with no download."""

from functools import cache
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import tokenizers
from jax.sharding import Sharding

from qwen3vl_jax.api import Model
from qwen3vl_jax.checkpoint.names import Parameter
from qwen3vl_jax.config import Config
from qwen3vl_jax.engine.engine import Engine
from qwen3vl_jax.engine.request import Sampling
from qwen3vl_jax.engine.runner import Runner
from qwen3vl_jax.engine.setup import choose_mesh, make_steps
from qwen3vl_jax.processing import Processor, ProcessorSettings, Tokenizer
from qwen3vl_jax.sharding import on_mesh

INSTRUCT_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20}


def byte_processor(config: Config) -> Processor:
    """The released budgets, with a tokenizer of single bytes. It takes token ids, not messages."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<|im_end|>"])
    return Processor(config, Tokenizer(backend), ProcessorSettings(chat_template=""))


def random_model(config: Config, mesh: str | None = None, **settings: Any) -> Model:
    """`settings` are those of `make_steps`."""
    processor, seeds = byte_processor(config), count()
    steps = make_steps(config, processor, choose_mesh(config, mesh), **settings)

    def make(parameter: Parameter) -> jax.Array:
        target = on_mesh(steps.mesh, parameter.axes, parameter.shape, steps.packing.dtype)
        is_norm = len(parameter.shape) == 1 and parameter.path[-1] == "weight"
        return random_array(target.shape, target.dtype, target.sharding)(next(seeds), 0.02, float(is_norm))

    defaults = Sampling.from_generation_config(INSTRUCT_SAMPLING)
    return Model(processor, Engine(Runner(steps, steps.packing.pack(make)), processor.tokenizer, defaults, ()))


@cache
def random_array(shape: tuple[int, ...], dtype: Any, sharding: Sharding | None = None) -> Any:
    """A function of a seed, a standard deviation and a mean. Zeros would not do: products run faster on them."""

    def make(seed: int, deviation: float = 1.0, mean: float = 0.0) -> jax.Array:
        uniform = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -(3**0.5), 3**0.5)
        return (uniform * deviation + mean).astype(dtype)

    return jax.jit(make, out_shardings=sharding)
