from functools import cache

import pytest

from tests.checkpoint.formats import BF16, small_config, write_fp8
from tests.checkpoints import random_tensors, write_checkpoint


@pytest.fixture(scope="session")
def fp8_checkpoint(tmp_path_factory):
    return cache(lambda variant: write_fp8(tmp_path_factory.mktemp(f"fp8_{variant}"), variant))


@pytest.fixture
def tensors():
    return random_tensors(small_config(moe=True), BF16)


@pytest.fixture
def source(tmp_path, tensors):
    """A one-layer mixture of experts in bfloat16, which the test may change."""
    return write_checkpoint(tmp_path / "source", small_config(moe=True), tensors)
