"""Builds a model of any config with random weights, which are generated on the devices with no download."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import count, islice, product
from string import ascii_lowercase
from typing import Any

import jax
import jax.numpy as jnp
import tokenizers
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from qwen3vl_jax.api import Model
from qwen3vl_jax.checkpoint.names import Parameter
from qwen3vl_jax.config import Config, TextConfig
from qwen3vl_jax.engine.engine import Engine
from qwen3vl_jax.engine.request import Generation, Sampling
from qwen3vl_jax.engine.runner import Runner
from qwen3vl_jax.engine.setup import choose_mesh, make_steps
from qwen3vl_jax.processing import Processor, ProcessorSettings, Tokenizer
from qwen3vl_jax.sharding import on_mesh

INSTRUCT_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20}
A_LOG = -3.0
"""With this `A_log`, Gated DeltaNet remembers tens of tokens. With zero it would halve its state at every token."""


def byte_processor(config: Config, vocab_size: int = 0) -> Processor:
    """Makes a processor with Qwen's default pixel budgets and a byte tokenizer. It takes token ids, not messages.

    Short words fill its vocabulary up to `vocab_size`, so that any sampled token has text.
    """
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|im_end|>"]
    # A byte-level vocabulary writes a space as Ġ.
    fillers = map("".join, product(("Ġ", ""), *[ascii_lowercase] * 4))
    tokens += islice(fillers, max(0, vocab_size - len(tokens)))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: index for index, text in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_end|>"])
    return Processor(config, Tokenizer(backend), ProcessorSettings(chat_template=""))


def random_model(config: Config, mesh: str | None = None, **settings: Any) -> Model:
    """Makes a model with random weights. `settings` go to `make_steps`."""
    processor = byte_processor(config, config.text.vocab_size)
    steps = make_steps(config, processor, choose_mesh(config, mesh, settings.get("quantisation")), **settings)
    runner = Runner(steps, steps.layout.pack(random_parameters(config.text, steps.mesh, steps.layout.dtype)))
    return Model(processor, Engine(runner, processor.tokenizer, Sampling.from_generation_config(INSTRUCT_SAMPLING), ()))


def mean_value(text: TextConfig, name: str) -> float:
    """Returns the mean for a random tensor, by its name in transformers. Norms then multiply by about one."""
    if name.endswith("A_log"):
        return A_LOG
    is_zero_centred = text.zero_centred_norms and "visual" not in name and "linear_attn" not in name
    return float("norm" in name and name.endswith("weight") and not is_zero_centred)


def random_parameters(text: TextConfig, mesh: Mesh, dtype: DTypeLike) -> Callable[[Parameter], jax.Array]:
    """Returns a function that generates each parameter on the mesh, with a new seed each time."""
    seeds = count()

    def make(parameter: Parameter) -> jax.Array:
        target = on_mesh(mesh, parameter.axes, parameter.shape, dtype)
        mean = mean_value(text, parameter.hf_name)
        return random_array_factory(target.shape, target.dtype, target.sharding)(next(seeds), 0.02, mean)

    return make


def raise_errors(completions: Iterable[Generation]) -> None:
    """Raises the error of any completion that has failed, which would otherwise pass for a fast one."""
    for completion in completions:
        if completion.error:
            raise completion.error


def end_completions(engine: Engine, completions: list[Generation]) -> None:
    """Cancels the completions of a measurement, and raises the error of any that has failed."""
    for completion in completions:
        engine.cancel(completion)
    raise_errors(completions)


@cache
def random_array_factory(shape: tuple[int, ...], dtype: DTypeLike, sharding: Sharding | None = None) -> Any:
    """Returns a function that makes a random array from a seed, a standard deviation and a mean.

    A benchmark cannot use zeros, because matmuls run faster on zeros.
    """

    def make(seed: int, deviation: float = 1.0, mean: float = 0.0) -> jax.Array:
        uniform = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -(3**0.5), 3**0.5)
        return (uniform * deviation + mean).astype(dtype)

    return jax.jit(make, out_shardings=sharding)
