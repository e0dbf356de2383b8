"""`qwen3vl finetune`: supervised fine-tuning, full or LoRA."""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated

from typer import Option

from qwen3vl_jax import DEMO
from qwen3vl_jax.cli.options import ModelFlags, progress_bar, stderr
from qwen3vl_jax.errors import InputError


def finetune(
    flags: ModelFlags,
    data: Annotated[str, Option(help="JSON Lines of messages, or of conversations as Qwen's scripts take them.")],
    output: Annotated[str, Option(help="The run's folder, local or gs://. The same command resumes in it.")],
    steps: Annotated[int | None, Option(min=1, help="By default, one pass over the data.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Conversations in a step, over all devices.")] = 8,
    learning_rate: Annotated[float | None, Option(min=0, help="The peak: 1e-5, or 1e-4 with LoRA.")] = None,
    lora_rank: Annotated[int, Option(min=0, help="Train factors of this rank in place of the weights.")] = 0,
    freeze: Annotated[list[str] | None, Option(help="vision, mergers or decoder. May be repeated.")] = None,
    warmup: Annotated[float, Option(min=0, max=1, help="As a share of the steps.")] = 0.03,
    weight_decay: Annotated[float, Option(min=0, help="Not applied to norms and biases.")] = 0.0,
    max_grad_norm: Annotated[float, Option(min=1e-9, help="Gradients are clipped to this norm.")] = 1.0,
    max_pixels: Annotated[int | None, Option(help="The most pixels of a picture or frame after resizing.")] = None,
    held_out: Annotated[int | None, Option(min=0, help="Rows kept out, for a loss. By default 5%, at most 64.")] = None,
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 200,
    seed: Annotated[int, Option(min=0, help="Of the order of the rows, and of the LoRA factors.")] = 0,
) -> None:
    """Fine-tune on conversations. --max-model-len is the longest one, and a device's tokens in one pass (4,096)."""
    if flags.quantize not in ("auto", "none"):
        raise InputError("Fine-tuning has no 8-bit weights. Leave --quantize out, and give it when you run the result.")
    import jax
    import jax.numpy as jnp

    from qwen3vl_jax.checkpoint.folder import open_weights
    from qwen3vl_jax.checkpoint.hub import is_hub_id, locate
    from qwen3vl_jax.checkpoint.load import load_parameter
    from qwen3vl_jax.engine.setup import choose_dtype, use_compilation_cache
    from qwen3vl_jax.kernels.choose import xla_kernels
    from qwen3vl_jax.model import Qwen3VL
    from qwen3vl_jax.processing import MediaOptions, Processor
    from qwen3vl_jax.sharding import check_mesh, make_mesh, parse_mesh
    from qwen3vl_jax.training.data import Conversations
    from qwen3vl_jax.training.folder import RunFolder
    from qwen3vl_jax.training.run import train
    from qwen3vl_jax.training.trainer import Schedule, Trainer
    from qwen3vl_jax.training.weights import Layout

    base, capacity = locate(flags.model, flags.revision), flags.max_model_len or 4096
    weights, processor = open_weights(base), Processor.from_folder(base)
    rows = Conversations(data, processor, MediaOptions(max_pixels=max_pixels), capacity)
    held_out = min(len(rows) // 20, 64) if held_out is None else held_out
    if held_out >= len(rows):
        raise InputError(f"--held-out {held_out} leaves none of the {len(rows)} rows to train on.")
    steps = steps or -(-(len(rows) - held_out) // batch_size)
    rate = (1e-4 if lora_rank else 1e-5) if learning_rate is None else learning_rate
    schedule = Schedule(steps, rate, warmup, weight_decay, max_grad_norm)

    flags.start_jax()
    use_compilation_cache()
    shape = parse_mesh(flags.mesh or f"data={jax.device_count()}")
    check_mesh(weights.config, shape, jax.device_count())
    mesh = make_mesh(shape)
    dtype = choose_dtype(flags.dtype, weights.config, mesh, "xla")
    layout = Layout(weights.config, mesh, dtype, sorted(set(freeze or ())), lora_rank)
    folder, on_hub = RunFolder(output), is_hub_id(flags.model)
    folder.claim(
        # The hub's cache names a folder after its commit, which pins the base for resuming and for export.
        {
            "model": flags.model if on_hub or flags.model == DEMO else str(RunFolder(flags.model).path),
            "revision": base.name if on_hub else None,
        }
        | {"data": rows.digest, "dtype": dtype.name, "freeze": layout.freeze, "lora_rank": lora_rank}
        | {"lora_scale": layout.lora_scale, "batch_size": batch_size, "held_out": held_out, "seed": seed}
        | {"max_pixels": max_pixels, "max_model_len": capacity, **asdict(schedule)}
    )
    model = Qwen3VL(weights.config, dtype, xla_kernels(mesh), processor.image_mean, processor.image_std, remat=True)
    trainer = Trainer(model, layout, schedule, capacity)
    trainer.load(partial(load_parameter, weights, mesh, jnp.float32), seed)
    settings = {"steps": steps, "batch_size": batch_size, "held_out": held_out, "save_every": save_every, "seed": seed}
    with progress_bar("Training") as progress:
        for report in train(trainer, rows, folder, **settings):
            progress(report.step, steps, f"Loss {report.loss:.3f}, {report.tokens_per_s:,.0f} tokens/s")
            print(json.dumps(report._asdict()), flush=True)
    stderr.print(f"Done. For a checkpoint, run: qwen3vl export {output} DEST")
