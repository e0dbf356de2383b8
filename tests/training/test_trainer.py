from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils.epath import Path

from qwen3vl_jax import save_params
from qwen3vl_jax.checkpoint.load import load_parameter
from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.checkpoint.runs import stack_indexes
from qwen3vl_jax.kernels.training import training_kernels
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.runtime.platform import GPU, TPU
from qwen3vl_jax.sharding import make_mesh, parse_mesh
from qwen3vl_jax.training import Example, OptimiserConfig, Trainer, TrainingLayout, dpo_loss
from qwen3vl_jax.training.examples import assistant_token_mask
from tests.cases import image, user, video
from tests.reference import reference_inputs, reference_model

CHATS = [
    [user(image(1, 64, 96), "What?"), {"role": "assistant", "content": "A wall."}],
    [user(video(2, 2, 96, 64)), {"role": "assistant", "content": "Tiles"}],
    [user("Hello"), {"role": "assistant", "content": "Good day to you."}],
]


@pytest.fixture(scope="module")
def examples(checkpoint):
    processor = Processor.from_folder(checkpoint())
    prompts = [processor(chat, add_generation_prompt=False) for chat in CHATS]
    return [Example(prompt, assistant_token_mask(prompt.token_ids, processor.tokenizer)) for prompt in prompts]


@pytest.fixture(scope="module")
def trainer(checkpoint):
    @cache
    def make(variant, mesh="data=1", max_row_tokens=256):
        weights, mesh = open_weights(Path(checkpoint(variant))), make_mesh(parse_mesh(mesh))
        model = Qwen3VL(
            weights.config, jnp.float32, training_kernels("auto", weights.config, mesh, jnp.float32), remat=True
        )
        made = Trainer(
            model, TrainingLayout(weights.config, mesh, jnp.float32), OptimiserConfig(1, 1e-3), max_row_tokens
        )
        made.load(partial(load_parameter, weights, mesh, jnp.float32))
        return made

    return make


def assert_near(actual, expected, name):
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected), name


@pytest.mark.slow
def test_sharding_and_accumulating_change_neither_loss_nor_gradient(trainer, examples):
    loss, gradient = jax.device_get(trainer("moe").loss_and_gradient(examples * 2))
    # Six conversations in four rows that hold one each: two micro-batches, the second with empty rows.
    split_loss, split = jax.device_get(trainer("moe", "data=2,expert=2,tensor=2", 50).loss_and_gradient(examples * 2))
    assert trainer("moe").loss(examples * 2) == pytest.approx(loss, abs=1e-5)
    assert split_loss == pytest.approx(loss, abs=1e-5)
    for key in gradient:
        assert_near(split[key], gradient[key], key)


@pytest.mark.slow
def test_the_engine_reports_the_log_probabilities_that_the_loss_is_made_of(trainer, examples, loaded):
    engine, target_logprobs = loaded("moe", prefill_chunk=32), []
    for example in examples:
        logprobs = engine.generate(example.prompt, max_new_tokens=1, prompt_logprobs=True).prompt_logprobs
        target_logprobs += list(np.array(logprobs)[example.is_target[1:]])
    assert trainer("moe").loss(examples * 2) == pytest.approx(-np.mean(target_logprobs), abs=1e-5)


@pytest.mark.live
@pytest.mark.parametrize(
    ("variant", "mesh"), [("tied_yarn", "data=1"), ("moe", "data=1"), ("damped_hybrid_moe", "data=2,tensor=2")]
)
def test_loss_and_gradients_are_pytorchs(checkpoint, trainer, examples, variant, mesh):
    """PyTorch takes each conversation alone, so nothing may leak between those that share a row here."""
    import torch

    model, total = reference_model(checkpoint(variant)), 0
    for chat, example in zip(CHATS, examples, strict=True):
        inputs = reference_inputs(checkpoint(variant), chat, add_generation_prompt=False)
        labels = inputs["input_ids"].masked_fill(~torch.from_numpy(example.is_target), -100)
        total += (
            model(**inputs, labels=labels).loss
            * example.is_target.sum()
            / sum(example.is_target.sum() for example in examples)
        )
    total.backward()
    ours = trainer(variant, mesh)
    loss, gradient = jax.device_get(ours.loss_and_gradient(examples))
    assert loss == pytest.approx(total.item(), abs=1e-4)
    for parameter, index in stack_indexes(ours.layout.config).items():
        expected, key = model.get_parameter(parameter.hf_name).grad.numpy(), ours.layout.key_of(parameter)
        assert_near(
            gradient[key][index], expected.mT if "experts" in parameter.axes else expected.reshape(parameter.shape), key
        )


def test_a_users_loss_gets_each_examples_log_probabilities_and_gives_its_own_gradient(trainer, examples):
    dense = trainer("dense")
    first_loss, first = jax.device_get(dense.loss_and_gradient(examples[:1] * 3))

    def first_only(logprobs, mask):
        return -logprobs[0].sum() / mask[0].sum()

    loss, gradient = jax.device_get(dense.loss_and_gradient([examples[0], examples[1], examples[1]], first_only))
    assert loss == pytest.approx(first_loss, abs=1e-5)
    for key in gradient:
        assert_near(gradient[key], first[key], key)


def test_a_step_without_targets_changes_nothing(trainer, examples):
    dense = trainer("dense")
    before = jax.device_get((dense.trainable, dense.opt_state))
    for empty in ([], [Example(examples[2].prompt, np.zeros_like(examples[2].is_target))]):
        assert dense.step(empty) == 0
    jax.tree.map(np.testing.assert_array_equal, jax.device_get((dense.trainable, dense.opt_state)), before)


def test_a_completion_is_appended_as_the_template_would(checkpoint, examples):
    prompt, whole = Processor.from_folder(checkpoint())(CHATS[0][:1]), examples[0].prompt
    example = Example.from_completion(prompt, whole.token_ids[examples[0].is_target].tolist())
    # The template ends the turn with a newline, which is no target.
    np.testing.assert_array_equal(example.prompt.positions, whole.positions[:, :-1])
    np.testing.assert_array_equal(example.is_target, examples[0].is_target[:-1])


@pytest.mark.parametrize("platform", [GPU, TPU], ids=["gpu", "tpu"])
@pytest.mark.parametrize("most", [100, 4096, 5000, 32_768])
def test_an_accelerator_compiles_at_most_nine_shapes_and_the_largest_holds_any_row(platform, most):
    shapes = platform.training_shapes(most)
    assert len(shapes) <= 9
    assert min(max(shapes)) >= most


@pytest.mark.live
def test_the_dpo_loss_is_trls(checkpoint, tmp_path):
    import datasets
    import torch
    import transformers
    import trl

    rows = [
        {"prompt": [{"role": "user", "content": question}], "chosen": [good], "rejected": [bad]}
        for question, good, bad in [
            ("Hello", {"role": "assistant", "content": "Good day."}, {"role": "assistant", "content": "Go."}),
            ("What?", {"role": "assistant", "content": "No"}, {"role": "assistant", "content": "A wall, maybe."}),
        ]
    ]
    processor = Processor.from_folder(checkpoint())
    pairs = [example for row in rows for example in Example.from_row(processor, row)]
    ours = Trainer.from_pretrained(checkpoint(), OptimiserConfig(2, 1e-3), mesh="data=1", dtype="float32")
    ours.keep_reference()
    loss = dpo_loss(ours.logprobs(pairs, reference=True), beta=0.03)
    assert ours.step(pairs, loss) == pytest.approx(np.log(2))
    save_params(tmp_path / "tuned", processor.config, ours.params(), like=checkpoint())

    theirs = trl.DPOTrainer(
        reference_model(tmp_path / "tuned"),
        reference_model(checkpoint()),
        trl.DPOConfig(str(tmp_path), beta=0.03, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(checkpoint()),
    )
    batch = theirs.data_collator(list(theirs.train_dataset))
    # TRL also learns the newline after the end of the turn, which no model is ever asked for.
    batch["completion_mask"][torch.arange(4), batch["attention_mask"].sum(1) - 1] = 0
    expected = theirs.compute_loss(theirs.model, batch).item()
    assert expected < 0.6
    assert ours.loss(pairs, loss) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("part", ["vision", "mergers", "decoder"])
def test_a_frozen_part_has_no_trainable_parameter(checkpoint, part):
    trainable, frozen = TrainingLayout(
        open_weights(Path(checkpoint())).config, make_mesh({}), jnp.float32, [part]
    ).shapes
    members = {"vision": "visual-pos_embed-weight", "mergers": "visual-merger-norm-bias", "decoder": "lm_head-weight"}
    assert {name for name, key in members.items() if key in frozen} == {part}
    assert not trainable.keys() & frozen.keys()
