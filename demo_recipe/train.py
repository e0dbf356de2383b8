"""Trains the demo model from a seed: `python -m demo_recipe.train FOLDER`."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from flax import traverse_util
from safetensors.numpy import save_file

from demo_recipe import files, questions
from demo_recipe.scenes import pick, random_clip, random_scene
from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.kernels import xla
from qwen3vl_jax.kernels.choose import xla_kernels
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.training.data import Example, assistant_tokens
from qwen3vl_jax.training.trainer import Schedule, Trainer
from qwen3vl_jax.training.weights import Flat, Layout

TOKENS, PATCHES = 2048, 1024
"""A step is filled up to these, so one shape is compiled."""

# Heads of 128, as in the released models, so that the demo runs on each platform's own kernels.
TEXT = {
    **{"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 131_072},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
}
VISION = {
    **{"depth": 4, "hidden_size": 128, "intermediate_size": 384, "num_heads": 4, "out_hidden_size": 128},
    **{"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 64},
    "deepstack_visual_indexes": [1, 2],
}


def conversation(rng: np.random.Generator) -> list[dict[str, Any]]:
    """Several questions about one scene, in any order, so that each kind is sometimes asked first."""
    media: dict[str, Any]
    if rng.random() < 0.12:
        frames, way = random_clip(rng, 4, longest=256)
        media = {"type": "video", "video": [frame.draw() for frame in frames], "fps": rng.uniform(0.4, 4)}
        turns = [questions.direction(rng, frames[0], way), questions.describe(rng, frames[0], "video")]
    else:
        scene = random_scene(rng, longest=256)
        media = {"type": "image", "image": scene.draw()}
        asked = [questions.describe, questions.colour, pick(rng, [questions.count, questions.kind])]
        asked += [questions.locate] * (rng.random() < 0.7)
        turns = [turn for ask in asked if (turn := ask(rng, scene))]
    messages = []
    for number, index in enumerate(rng.permutation(len(turns))):
        question, answer = turns[index]
        parts = [*[media] * (number == 0), {"type": "text", "text": question}]
        messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
    return messages


def write_settings(folder: Path) -> None:
    """All of a checkpoint but its weights."""
    rng = np.random.default_rng(0)
    turns = [turn["content"] for _ in range(500) for turn in conversation(rng)]
    texts = [turn if isinstance(turn, str) else turn[-1]["text"] for turn in turns]
    merges = files.learn_merges([*texts, "system", "user", "assistant", "<0 seconds>"])
    image = {"size": {"shortest_edge": 96 * 96, "longest_edge": 128 * 128}}
    video = {"size": {"shortest_edge": 4096, "longest_edge": 4 * 104 * 104}, "fps": 2, "min_frames": 4, "max_frames": 4}
    files.write_processor_files(folder, merges, image, video)
    ids = files.token_ids(merges)
    config = {"architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl", "dtype": "bfloat16"}
    text = TEXT | {"vocab_size": -(-len(ids) // 128) * 128}
    config |= {"tie_word_embeddings": False, "text_config": text, "vision_config": VISION}
    files.write_json(folder / "config.json", config | files.marker_ids(merges))
    stops = [ids["<|im_end|>"], ids["<|endoftext|>"]]
    files.write_json(folder / "generation_config.json", {"do_sample": False, "eos_token_id": stops})


def batches(processor: Processor, rng: np.random.Generator) -> Iterator[list[Example]]:
    batch: list[Example] = []
    used = np.zeros(2)
    while True:
        prompt = processor(conversation(rng), add_generation_prompt=False)
        size = len(prompt.token_ids), math.prod(prompt.media[0].grid_thw)
        if any(used + size > (TOKENS, PATCHES)):
            yield batch
            batch, used = [], np.zeros(2)
        batch.append(Example(prompt, assistant_tokens(prompt.token_ids, processor.tokenizer)))
        used += size


def initial(rng: np.random.Generator, parameter: Parameter) -> jax.Array:
    name, shape = parameter.hf_name, parameter.shape
    if name.endswith("bias") or len(shape) == 1:
        return jnp.full(shape, float(name.endswith("weight")))
    if "pos_embed" in name:
        # Smooth waves, so that places near each other start alike. Boxes are learnt much sooner.
        places = np.indices([math.isqrt(shape[0])] * 2).reshape(2, -1).T / math.isqrt(shape[0])
        return jnp.array(0.5 * np.sin(places @ rng.normal(0, 4, (2, shape[1])) + rng.uniform(0, 7, shape[1])))
    fan_in = 1 if "embed_tokens" in name else math.prod(shape[1:]) if "patch_embed" in name else shape[-1]
    return jnp.array(rng.normal(0, 0.7 * fan_in**-0.5, shape))


class Muon(Schedule):
    """The layers' matrices take orthogonalised momentum, which needs several times fewer examples than Adam."""

    def optimiser(self) -> optax.GradientTransformation:
        def labels(weights: Flat) -> dict[str, bool]:
            return {
                key: ("-blocks-" in key or "-layers-" in key) and x.ndim > 2 and key.endswith("weight")
                for key, x in weights.items()
            }

        orthogonal = optax.stateless_with_tree_map(lambda change, _: _orthogonal(change))
        directions = {
            True: optax.chain(optax.trace(0.95, nesterov=True), orthogonal),
            False: optax.scale_by_adam(0.9, 0.98),
        }
        warmup = max(1, int(self.warmup * self.steps))
        rise, fall = (
            optax.linear_schedule(*ends) for ends in ((0, 1, warmup), (1, 0, self.steps // 2, self.steps // 2))
        )
        return optax.chain(
            optax.clip_by_global_norm(self.max_grad_norm),
            optax.partition(directions, labels),
            optax.add_decayed_weights(self.weight_decay, lambda weights: {key: "norm" not in key for key in weights}),
            optax.scale_by_learning_rate(lambda step: self.learning_rate * rise(step) * fall(step)),
        )


def _orthogonal(x: jax.Array) -> jax.Array:
    """Newton-Schulz steps bring each matrix's singular values near one. The result is scaled like a step of Adam."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonal(x.mT).mT
    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-12
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return 0.4 * x.shape[-1] ** 0.5 * x


def save(trainer: Trainer, folder: Path) -> None:
    flat = traverse_util.flatten_dict(trainer.params())
    tensors = {
        each.hf_name: np.asarray(flat[each.path]).astype(jnp.bfloat16).reshape(each.hf_shape)
        for each in parameters(trainer.layout.config)
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def train(folder: Path, steps: int = 6000, seed: int = 0, learning_rate: float = 1.5e-3) -> None:
    write_settings(folder)
    processor, mesh, rng = Processor.from_folder(folder), make_mesh({}), np.random.default_rng(seed)
    # Conversations are short, so small blocks waste less.
    kernels = replace(xla_kernels(mesh), range_attention=partial(xla.range_attention, block=64))
    layout, schedule = Layout(processor.config, mesh, jnp.float32), Muon(steps, learning_rate, weight_decay=0.05)
    trainer = Trainer(Qwen3VL(processor.config, kernels=kernels), layout, schedule, TOKENS)
    trainer.load(partial(initial, rng))
    start, losses = time.perf_counter(), []
    for step, batch in zip(range(1, steps + 1), batches(processor, rng), strict=False):
        losses.append(trainer.step(batch))
        if step % 100 == 0 or step == steps:
            print(
                f"Step {step}: loss {np.mean(losses[-100:]):.3f} after {time.perf_counter() - start:.0f} s", flush=True
            )
            save(trainer, folder)


if __name__ == "__main__":
    typer.run(train)
