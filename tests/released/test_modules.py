"""`qwen3vl_jax.model`, called as the release's docs show."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import traverse_util

from qwen3vl_jax import load_params
from qwen3vl_jax.model import MLP, Attention, DecoderLayer, Inputs, KVCache, PaddedInputs, Qwen3VL, declared_params

pytestmark = pytest.mark.slow

assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def weights():
    return load_params("demo", dtype="float32")


@pytest.fixture(scope="module")
def inputs(weights, prompt):
    return Inputs.pack(weights[0].vision, [prompt])


@pytest.fixture(scope="module")
def forward(weights, inputs):
    """The results of each way to run the whole model, from one program."""
    config, params = weights

    @jax.jit
    def run(params, inputs):
        apply = partial(Qwen3VL(config).apply, {"params": params})
        return {
            "logits": apply(inputs),
            "hidden": apply(inputs=inputs, method="hidden"),
            "features": apply(patches=inputs.patches, method="encode"),
        }

    return jax.device_get(run(params, inputs))


def test_the_methods_give_the_releases_numbers(release, forward):
    release.assert_same_numbers("Qwen3VL: logits", forward["logits"][-1, ::32])
    release.assert_same_numbers("Qwen3VL.hidden", forward["hidden"][-1, ::8])
    release.assert_same_numbers("Qwen3VL.encode", forward["features"][5, :, ::32])


def test_declared_params_keep_their_names_shapes_and_axes(release, weights):
    config, params = weights
    declared = traverse_util.flatten_dict(declared_params(config=config), sep="/")
    assert all(isinstance(box, nn.Partitioned) for box in declared.values())
    assert {name: box.value.shape for name, box in declared.items()} == {
        name: array.shape for name, array in traverse_util.flatten_dict(params, sep="/").items()
    }
    # Later layers repeat the first.
    first = {name: box for name, box in declared.items() if not any(f"_{index}/" in name for index in (1, 2, 3))}
    today = {name: [list(box.value.shape), list(box.names)] for name, box in first.items()}
    assert today == release.value("declared_params", lambda: today)


def test_inputs_pack_to_fixed_sizes(weights, prompt, inputs):
    vision, (item,), length = weights[0].vision, prompt.media, len(prompt.token_ids)
    count = item.patches.shape[2]
    packed = Inputs.pack(config=vision, prompts=[prompt, prompt], tokens=128, patches=256)
    np.testing.assert_array_equal(packed.token_ids[length : 2 * length], prompt.token_ids)
    np.testing.assert_array_equal(packed.positions[:length], prompt.positions.T)
    assert (packed.ranges.start[length], packed.ranges.end[length]) == (length, length + 1)
    assert (packed.feature_rows.shape, packed.feature_rows.max()) == ((128,), 2 * count // 4 - 1)


def test_a_padded_batch_fills_a_cache_through_ones_own_layer_classes(weights, prompt, forward):
    class MyAttention(Attention): ...

    class MyMLP(MLP): ...

    class MyLayer(DecoderLayer):
        attention_cls: type = MyAttention
        mlp_cls: type = MyMLP

    (config, params), length = weights, len(prompt.token_ids)
    padded = PaddedInputs.pad(config.vision, [prompt], length=length + 3, patches=128, side="left")
    model = Qwen3VL(config, layer_cls=MyLayer, layer_driver="jit_loop")
    run = jax.jit(partial(model.apply, logits="last", output_hidden_states=True, method="forward"))
    output = run({"params": params}, padded, cache=KVCache.create(config, batch=1, capacity=length))
    assert_close(output.logits[0], forward["logits"][-1])
    assert_close(output.hidden_states[-1], output.hidden)
    assert (type(output.cache), output.router_logits, output.balancing_loss) == (KVCache, None, None)


def test_a_gradient_with_remat_is_the_releases(release, weights, inputs):
    config, params = weights
    model = Qwen3VL(config, dtype=jnp.float32, pixel_mean=(0.5,) * 3, pixel_std=(0.5,) * 3, remat=True)

    def loss(params):
        return -jax.nn.log_softmax(model.apply({"params": params}, inputs))[-1, 0]

    gradient = jax.device_get(jax.jit(jax.grad(loss))(params))
    parts = gradient["visual"]["blocks_0"], gradient["language_model"]["layers_0"], gradient["lm_head"]
    norms = np.array([np.linalg.norm(leaf) for leaf in jax.tree.leaves(parts)])
    release.assert_same_numbers("Qwen3VL: gradient norms with remat", norms / norms.max())


def test_init_gives_the_declared_tree(weights, inputs):
    variables = jax.eval_shape(Qwen3VL(weights[0]).init, jax.random.key(0), inputs)
    assert jax.tree.map(np.shape, nn.meta.unbox(variables["params"])) == jax.tree.map(np.shape, weights[1])
