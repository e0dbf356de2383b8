"""Accumulates a loss's gradient over micro-batches, and applies the optimiser."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Float32, PyTree

from qwen3vl_jax.checkpoint.gather import write_on_one_host
from qwen3vl_jax.checkpoint.peft_export import write_adapter
from qwen3vl_jax.checkpoint.runs import with_trained
from qwen3vl_jax.checkpoint.stored import Tensor, whole
from qwen3vl_jax.errors import CheckpointError, InputError
from qwen3vl_jax.kernels.dispatch import SEQUENCES
from qwen3vl_jax.kernels.training import KEEP_MATMULS
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.runtime.compilation_cache import use_compilation_cache
from qwen3vl_jax.runtime.platform import Platform
from qwen3vl_jax.sharding import join_shards, on_mesh, shardings, zeros
from qwen3vl_jax.training.examples import Example
from qwen3vl_jax.training.folder import TrainingFolder, read_keep_checkpoints, restore_checkpoint, save_checkpoint
from qwen3vl_jax.training.logprobs import target_logprobs
from qwen3vl_jax.training.losses import Loss
from qwen3vl_jax.training.memory_budget import activation_budget, matmul_result_bytes
from qwen3vl_jax.training.micro_batches import MicroBatch, count_targets, pack_micro_batches
from qwen3vl_jax.training.optimiser import OptimiserConfig
from qwen3vl_jax.training.setup import TrainerSettings, TrainerSetup
from qwen3vl_jax.training.trainable import FlatParams, ParameterReader, TrainingLayout


class DivergedError(InputError):
    """Training has diverged, usually because the learning rate is too high."""


class Trainer:
    """Holds the parameters and the optimiser's state on the devices, and takes training steps.

    `from_pretrained` is the usual way to make one. The jitted `accumulate` and `update` can be lowered before `load`.

    Args:
        model: The module to train. Its kernels must be differentiable, and have the layout's mesh.
        layout: Which parameters are trainable, and on which mesh.
        optimiser: The optimiser and its learning rate.
        max_row_tokens: The most tokens that one shard takes in a micro-batch.
        activation_bytes: If a micro-batch's matmul results fit into this much of a device, they are not recomputed.
    """

    def __init__(
        self,
        model: Qwen3VL,
        layout: TrainingLayout,
        optimiser: OptimiserConfig,
        max_row_tokens: int,
        activation_bytes: int = 0,
    ) -> None:
        self.model, self.layout, self.max_row_tokens = model.clone(layer_driver="scan"), layout, max_row_tokens
        self.optimiser, self.grad_norm = optimiser, 0.0
        self.shards = layout.mesh.shape["data"] * layout.mesh.shape["expert"]
        self.by_shard, replicated = NamedSharding(layout.mesh, P(SEQUENCES)), NamedSharding(layout.mesh, P())
        self._transformation, trainable = optimiser.build(), layout.shapes[0]
        self._activation_bytes = activation_bytes
        self._reference: FlatParams | None = None
        self.steps_taken = 0
        """The number of calls of `step`, including those before the checkpoint that was resumed."""
        self._setup: TrainerSetup | None = None
        self._saved_steps: dict[str, int] = {}
        """For each folder, the step that this trainer last saved there or resumed from."""
        # Each Adam moment has its parameter's key and sharding. The step counters are replicated.
        self.opt_state_shapes = jax.tree.map_with_path(
            lambda path, x: trainable[path[-1].key] if x.ndim else on_mesh(layout.mesh, (), (), x.dtype),
            jax.eval_shape(self._transformation.init, trainable),
        )
        like_params = shardings(trainable)
        options = Platform.of(layout.mesh).compiler_options(layout.mesh.devices.flat[0], None)
        jit = partial(jax.jit, compiler_options=options)
        self.accumulate = jit(self._accumulate, donate_argnums=0, out_shardings=(like_params, replicated))
        self.update = jax.jit(
            self._update,
            donate_argnums=(0, 1, 2),
            out_shardings=(like_params, shardings(self.opt_state_shapes), like_params, replicated),
        )
        self._score = jit(self._logprobs, out_shardings=replicated)

    @staticmethod
    def from_pretrained(
        model: str | os.PathLike[str],
        optimiser: OptimiserConfig,
        *,
        lora_rank: int = 0,
        mesh: Mapping[str, int] | str | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> "Trainer":
        """Loads a checkpoint for training.

        Args:
            model: Whatever `--model` takes.
            optimiser: The optimiser, and the number of steps over which its learning rate decays.
            lora_rank: The LoRA rank. Zero means full fine-tuning.
            mesh: The mesh's shape, such as "data=4,tensor=2". By default, FSDP over all devices.
            seed: The seed for initialising the LoRA factors.
            **settings: `revision`, `adapter`, `dtype`, `kernels`, `quantize`, `max_model_len`, `freeze`, `lora_alpha`
                or `lora_targets`, as the flags of `finetune`.

        Example:
            trainer = Trainer.from_pretrained("demo", OptimiserConfig(steps=100, learning_rate=1e-3), lora_rank=8)
            losses = [trainer.step(examples) for examples in batches]
        """
        setup = TrainerSetup(TrainerSettings(os.fspath(model), lora_rank=lora_rank, mesh=mesh, seed=seed, **settings))
        return Trainer.from_setup(setup, setup.plan(), optimiser)

    @staticmethod
    def from_setup(
        setup: TrainerSetup, planned: TrainingLayout, optimiser: OptimiserConfig, has_reference: bool = False
    ) -> "Trainer":
        """Loads a setup's weights in the planned layout. With `has_reference`, it also keeps DPO's reference model."""
        use_compilation_cache()
        activation_bytes = activation_budget(planned, has_reference)
        model, layout = setup.build_model(planned)
        trainer = Trainer(model, layout, optimiser, setup.settings.max_model_len, activation_bytes)
        trainer._setup = setup
        trainer.load(layout.reader(setup.weights), setup.settings.seed)
        if has_reference:
            trainer.keep_reference()
        return trainer

    def load(self, read: ParameterReader, seed: int = 0) -> None:
        """Reads the base model with `read`, and zeroes the optimiser's state. `seed` initialises the LoRA factors."""
        self.trainable, self.frozen = self.layout.load(read, seed)
        self.opt_state, self._zero_gradient = zeros((self.opt_state_shapes, self.layout.shapes[0]))

    def step(self, examples: Sequence[Example], loss: Loss | None = None) -> float:
        """Takes one optimiser step. If no example has a target token, nothing changes.

        Args:
            examples: The batch. It is split into as many micro-batches as it needs.
            loss: Replaces the mean cross-entropy. It sees all examples at once, at the cost of one more
                forward pass.

        Returns:
            The loss before the step.

        Raises:
            InputError: The loss is not finite. The weights are left as they were.

        Example:
            trainer.step(examples, lambda logprobs, mask: -(rewards[:, None] * logprobs).sum() / mask.sum())
        """
        if not any(map(count_targets, examples)):
            self.steps_taken += 1
            return 0.0
        value, gradient = self.loss_and_gradient(examples, loss)
        if not np.isfinite(value):
            raise DivergedError(f"The loss has become {value}.")
        self.trainable, self.opt_state, self._zero_gradient, norm = self.update(
            self.trainable, self.opt_state, gradient
        )
        self.grad_norm, self.steps_taken = float(norm), self.steps_taken + 1
        return value

    def loss(self, examples: Sequence[Example], loss: Loss | None = None) -> float:
        """Returns the loss that `step` would, without training."""
        logprobs, mask = self.logprobs(examples), _target_mask(examples)
        return float(loss(jnp.asarray(logprobs), jnp.asarray(mask)) if loss else -logprobs.sum() / max(1, mask.sum()))

    def loss_and_gradient(self, examples: Sequence[Example], loss: Loss | None = None) -> tuple[float, FlatParams]:
        """Returns the loss and its gradient. Neither depends on the packing."""
        mask, value = _target_mask(examples), None
        # By the chain rule, any loss has the gradient of a weighted sum of the log-probabilities.
        weights: np.ndarray = mask * np.float32(-1 / max(1, mask.sum()))
        if loss:
            value, weights = jax.device_get(jax.value_and_grad(loss)(self.logprobs(examples), jnp.asarray(mask)))
        total, self._zero_gradient, weighted_sum = self._zero_gradient or zeros(self.layout.shapes[0]), None, 0.0
        for batch, target_indices in self._micro_batches(examples):
            arguments = self._on_devices((batch, np.where(batch.targets >= 0, weights[*target_indices], 0)))
            total, part = self.accumulate(total, self.trainable, self.frozen, *arguments)
            weighted_sum += part
        return float(weighted_sum if value is None else value), total

    def logprobs(self, examples: Sequence[Example], reference: bool = False) -> Float32[np.ndarray, "examples targets"]:
        """Returns each example's target log-probabilities, padded with zeros as a `Loss` gets them.

        Args:
            examples: Any number of examples.
            reference: Whether to use the parameters that `keep_reference` has kept.
        """
        if reference and self._reference is None:
            raise InputError("There is no reference model. Call keep_reference() before the first step.")
        result = np.zeros(_target_mask(examples).shape, np.float32)
        for batch, target_indices in self._micro_batches(examples):
            scores = self._score(self._reference if reference else self.trainable, self.frozen, self._on_devices(batch))
            result[*target_indices[:, batch.targets >= 0]] = np.asarray(scores)[batch.targets >= 0]
        return result

    def keep_reference(self) -> None:
        """Keeps a copy of the trainable parameters as they are now, for `logprobs`."""
        self._reference = jax.tree.map(jnp.copy, self.trainable)

    def params(self) -> Params:
        """Returns the public parameter tree with LoRA merged, as `Engine.update_weights` and `save_params` take it."""
        return self.layout.merged(self.trainable, self.frozen)

    def save(self, folder: str | os.PathLike[str], keep_checkpoints: int | str | None = None) -> None:
        """Saves the trainable parameters and the optimiser's state as step `steps_taken`. Every host calls it.

        Args:
            folder: A run's folder, local or gs://, which `resume`, `--model` and `export` take.
            keep_checkpoints: How many of the latest to keep, or "all". By default 1, or what the folder kept so far.

        Raises:
            Qwen3VLError: The folder holds something else, or a checkpoint that this trainer did not resume from, or
                the weights are not finite.
        """
        keep = read_keep_checkpoints(keep_checkpoints)
        self._require_finite()
        with TrainingFolder(os.fspath(folder)) as run:
            if (latest := run.latest_step()) and latest != self._saved_steps.get(str(run.path)):
                raise CheckpointError(
                    f"{run.path} holds step {latest}, which this trainer does not continue. "
                    "Call resume() before training, or name another folder."
                )
            self._start_or_resume(run, keep)
            if self.steps_taken > latest:
                with run.checkpoints() as checkpoints:
                    save_checkpoint(checkpoints, self.steps_taken, self)
            self._saved_steps[str(run.path)] = self.steps_taken

    def resume(self, folder: str | os.PathLike[str]) -> int:
        """Restores the latest checkpoint that `save` wrote, if there is one, on any mesh. Every host calls it.

        The model and the LoRA settings must be the same as then. The reference model is not restored, so call
        `keep_reference` first.

        Args:
            folder: A run's folder, local or gs://. It need not exist.

        Returns:
            `steps_taken`, which is 0 for a new run.

        Example:
            for step in range(trainer.resume("run"), 100):
                trainer.step(batches[step])
                trainer.save("run")
        """
        with TrainingFolder(os.fspath(folder)) as run:
            self._start_or_resume(run, None)
            if run.latest_step():
                with run.checkpoints() as checkpoints:
                    self.steps_taken = restore_checkpoint(checkpoints, self)
                self._saved_steps = {str(run.path): self.steps_taken}
        return self.steps_taken

    def save_adapter(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the LoRA in PEFT's layout, as `export --adapter` does. Every host calls it.

        Args:
            folder: A new folder, local or gs://.
            overwrite: Whether to replace an adapter that it holds.
        """
        setup, destination = self._require_setup(), os.fspath(folder)
        if not self.layout.lora_rank:
            raise InputError("This trainer has no LoRA. Give lora_rank, or write its params() with save_params.")
        self._require_finite()

        def write(stacks: list[Tensor]) -> None:
            trained = {key: stack[whole(stack.shape)] for key, stack in zip(self.trainable, stacks, strict=True)}
            weights = with_trained(setup.weights, trained, self.layout.lora_scale, "The trainer")
            write_adapter(weights, setup.source, "The trained model", destination, overwrite)

        write_on_one_host(list(self.trainable.values()), destination, write)

    def _require_finite(self) -> None:
        """A finite loss can have a gradient that is not, and saving its update would delete the last good weights."""
        if not np.isfinite(jax.jit(optax.tree.norm)(self.trainable)):
            raise DivergedError("The weights are no longer finite, so nothing was saved. Resume from a checkpoint.")

    def _require_setup(self) -> TrainerSetup:
        if self._setup is None:
            raise InputError("Only a trainer from Trainer.from_pretrained can save or resume: it knows its base model.")
        return self._setup

    def _start_or_resume(self, run: TrainingFolder, keep_checkpoints: int | str | None) -> None:
        """Writes or checks run.json. The data and the optimiser are the caller's, so neither has to match."""
        setup = self._require_setup()
        setup.require_other_base(run)
        settings = {"data": None, "steps": self.optimiser.steps, "keep_checkpoints": keep_checkpoints}
        run.start_or_resume(setup.stored_settings(self.layout, run) | settings, free=["steps"])

    def _micro_batches(self, examples: Sequence[Example]) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        platform = Platform.of(self.layout.mesh)
        return pack_micro_batches(self.layout.config.vision, examples, self.shards, self.max_row_tokens, platform)

    def _on_devices(self, arrays: Any) -> Any:
        return jax.device_put(join_shards([arrays], self.by_shard), self.by_shard)

    def _logprobs(self, trainable: FlatParams, frozen: FlatParams, batch: MicroBatch) -> Array:
        patches = 0 if batch.inputs.patches is None else len(batch.inputs.patches.coordinates)
        result_bytes = matmul_result_bytes(self.layout, len(batch.targets), patches) // self.shards
        model = self.model.clone(remat=KEEP_MATMULS) if result_bytes <= self._activation_bytes else self.model
        return target_logprobs(model, self.layout.params(trainable, frozen), batch)

    def _accumulate(
        self, total: FlatParams, trainable: FlatParams, frozen: FlatParams, batch: MicroBatch, weights: Array
    ) -> tuple[FlatParams, Array]:
        def weighted_sum(trainable: FlatParams) -> Array:
            return (weights * self._logprobs(trainable, frozen, batch)).sum()

        value, gradient = jax.value_and_grad(weighted_sum)(trainable)
        return jax.tree.map(jnp.add, total, gradient), value

    def _update(
        self, trainable: FlatParams, opt_state: PyTree, gradient: FlatParams
    ) -> tuple[Any, Any, FlatParams, Any]:
        """Applies the optimiser. Also returns the gradient's buffers as zeros, for the next step, and its norm."""
        updates, opt_state = self._transformation.update(gradient, opt_state, trainable)
        emptied = jax.tree.map(jnp.zeros_like, gradient)
        return optax.apply_updates(trainable, updates), opt_state, emptied, optax.tree.norm(gradient)


def _target_mask(examples: Sequence[Example]) -> np.ndarray:
    """Marks each example's targets. The width is a power of two, since a user's loss is compiled for each shape."""
    counts = np.array(list(map(count_targets, examples)), int)
    return np.arange(1 << int(counts.max(initial=1) - 1).bit_length()) < counts[:, None]
