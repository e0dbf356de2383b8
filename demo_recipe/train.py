"""Trains the demo model from a seed: `python -m demo_recipe.train FOLDER`."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from etils import epath
from flax import traverse_util

from demo_recipe import files, questions
from demo_recipe.optimiser import Muon
from demo_recipe.scenes import EXAMPLE, random_scene, random_video
from demo_recipe.tower import pretrain, whitening
from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.safetensors import write_file
from qwen3vl_jax.config import Config
from qwen3vl_jax.kernels.operation import Kernel
from qwen3vl_jax.kernels.ops.range_attention import RANGE_ATTENTION, range_attention
from qwen3vl_jax.kernels.selection import shapes_on, xla_kernels
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.training.examples import Example, assistant_token_mask
from qwen3vl_jax.training.trainable import TrainingLayout
from qwen3vl_jax.training.trainer import Trainer

TOKENS, PATCHES = 2048, 1024
"""Each batch is filled up to these sizes, so that only one shape is compiled."""

# Heads of 128, as in Qwen's checkpoints, which the TPU's kernels need.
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
    """Makes several questions about one scene, shuffled so that each kind is sometimes asked first."""
    media: dict[str, Any]
    if rng.random() < 0.12:
        frames, way = random_video(rng, 4, longest=256)
        media = {"type": "video", "video": [frame.draw() for frame in frames], "fps": rng.uniform(0.4, 4)}
        turns = [questions.direction(rng, frames[0], way), questions.describe(rng, frames[0], "video")]
    else:
        scene = random_scene(rng, longest=256)
        media = {"type": "image", "image": scene.draw()}
        others: list[Any] = [questions.describe, questions.colour, questions.count, questions.kind]
        asked = [others[index] for index in rng.permutation(4)[:2]] + [questions.locate] * min(len(scene.shapes), 2)
        turns = [turn for ask in asked if (turn := ask(rng, scene))]
    messages: list[dict[str, Any]] = []
    for number, index in enumerate(rng.permutation(len(turns))):
        question, answer = turns[index]
        parts = [*[media] * (number == 0), {"type": "text", "text": question}]
        messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
    return messages


def write_settings(folder: Path) -> None:
    """Writes every file of the checkpoint except its weights, and the sample image."""
    rng = np.random.default_rng(0)
    turns = [turn["content"] for _ in range(500) for turn in conversation(rng)]
    texts = [turn if isinstance(turn, str) else turn[-1]["text"] for turn in turns]
    merges = files.learn_merges([*texts, "system", "user", "assistant", "<0 seconds>"])
    image = {"size": {"shortest_edge": 96 * 96, "longest_edge": 128 * 128}}
    video = {"size": {"shortest_edge": 4096, "longest_edge": 4 * 104 * 104}, "fps": 2, "min_frames": 4, "max_frames": 4}
    files.write_processor_files(folder, merges, image, video)
    ids = files.token_ids(merges)
    config: dict[str, Any] = {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "dtype": "bfloat16",
    }
    text = TEXT | {"vocab_size": -(-len(ids) // 128) * 128}
    config |= {"tie_word_embeddings": False, "text_config": text, "vision_config": VISION}
    files.write_json(folder / "config.json", config | files.marker_ids(merges))
    EXAMPLE.draw().save(folder / "shapes.png")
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
        batch.append(Example(prompt, assistant_token_mask(prompt.token_ids, processor.tokenizer)))
        used += size


def initial_value(rng: np.random.Generator, parameter: Parameter) -> jax.Array:
    name, shape = parameter.hf_name, parameter.shape
    if name.endswith("bias") or len(shape) == 1:
        return jnp.full(shape, float(name.endswith("weight")))
    if "pos_embed" in name:
        # Smooth waves, so that nearby positions start with similar embeddings. Boxes are learnt much sooner.
        places = np.indices([math.isqrt(shape[0])] * 2).reshape(2, -1).T / math.isqrt(shape[0])
        return jnp.array(0.5 * np.sin(places @ rng.normal(0, 4, (2, shape[1])) + rng.uniform(0, 7, shape[1])))
    if "merger" in name and "fc2" in name:
        return jnp.zeros(shape)
    fan_in = 1 if "embed_tokens" in name else shape[-1]
    return jnp.array(rng.normal(0, 0.7 * fan_in**-0.5, shape))


def save(weights: dict[str, Any], config: Config, folder: Path) -> None:
    tensors: dict[str, Any] = {
        parameter.hf_name: (np.asarray(weights["-".join(parameter.path)]).astype(jnp.bfloat16), parameter.hf_shape)
        for parameter in parameters(config)
    }
    write_file(epath.Path(folder) / "model.safetensors", tensors, lambda _: None)


def run_stage(stage: str, losses: Iterable[float]) -> None:
    """Runs a training stage to its end, and prints its progress."""
    start, recent = time.process_time(), deque[float](maxlen=100)
    for step, loss in enumerate(losses, 1):
        recent.append(loss)
        if step % 100 == 0:
            print(
                f"{stage}, step {step}: loss {np.mean(recent):.3f}, {time.process_time() - start:.0f} CPU s", flush=True
            )


def train(
    folder: Path, tower_steps: int = 3000, merger_steps: int = 400, answer_steps: int = 1500, seed: int = 0
) -> None:
    write_settings(folder)
    processor, mesh, rng = Processor.from_folder(folder), make_mesh({}), np.random.default_rng(seed)
    # Images and conversations are short, so small blocks waste less.
    small_tiles = Kernel("xla", RANGE_ATTENTION, partial(range_attention, tile_size=64))
    kernels = xla_kernels(shapes_on(mesh, processor.config, jnp.dtype("float32")), mesh).using(small_tiles)
    config, model = processor.config, Qwen3VL(processor.config, kernels=kernels)
    weights = {"-".join(parameter.path): initial_value(rng, parameter) for parameter in parameters(config)}
    weights |= whitening(processor, rng)
    for stage, steps, mergers in (("Tower", tower_steps, False), ("Mergers", merger_steps, True)):
        run_stage(stage, pretrain(model, processor, weights, Muon(steps, 2e-3, weight_decay=0.05), rng, mergers))

    layout = TrainingLayout(config, mesh, jnp.dtype("float32"), freeze=["vision", "mergers"])
    trainer = Trainer(model, layout, Muon(answer_steps, 3e-3, weight_decay=0.05), TOKENS)
    trainer.load(lambda parameter: weights["-".join(parameter.path)])
    run_stage("Answers", map(trainer.step, islice(batches(processor, rng), answer_steps)))
    save(traverse_util.flatten_dict(trainer.params(), sep="-"), config, folder)


if __name__ == "__main__":
    typer.run(train)
