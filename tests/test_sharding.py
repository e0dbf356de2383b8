import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.sharding import check_mesh, format_mesh, mesh_shapes, parse_mesh


@pytest.mark.parametrize(
    ("size", "devices", "best"),
    [
        ("8B", 1, "tensor=1"),
        ("8B", 8, "tensor=8"),
        ("32B", 16, "tensor=8,expert=2"),
        ("235B-A22B", 32, "tensor=4,expert=8"),
    ],
)
def test_the_default_mesh_replicates_no_kv_head(size, devices, best):
    assert format_mesh(mesh_shapes(PRESETS[size], devices)[0]) == best


def test_a_mesh_may_be_typed_loosely():
    assert parse_mesh(" Expert = 2, tensor=4") == {"data": 1, "expert": 2, "tensor": 4}


@pytest.mark.parametrize("text", ["", "4", "model=4", "tensor=0", "tensor=two", "tensor=-1"])
def test_an_unreadable_mesh_shows_the_form(text):
    with pytest.raises(SetupError, match="tensor=4,expert=2"):
        parse_mesh(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensor=3", "32 attention heads.*tensor=2; expert=2"),
        ("tensor=16", "needs 16 devices.*tensor=4,expert=2"),
        ("expert=6", "128 experts.*tensor=4"),
    ],
)
def test_an_impossible_mesh_is_refused_with_those_that_would_work(text, message):
    with pytest.raises(SetupError, match=message):
        check_mesh(PRESETS["30B-A3B"], parse_mesh(text), 8)
