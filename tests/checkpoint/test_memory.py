"""Converting takes the same memory whatever the depth."""

import json
import subprocess
import sys

import numpy as np
import pytest

from qwen3vl_jax.checkpoint.names import parameters
from qwen3vl_jax.config import Config
from tests.checkpoint.formats import BF16
from tests.checkpoints import write_checkpoint

# A child's `ru_maxrss` starts from its parent's, so the child reads its own high-water mark.
MEASURE = """
import pathlib, sys
from qwen3vl_jax.checkpoint.convert import convert
convert(*sys.argv[1:])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def peak_bytes(shared, folder, layers):
    config = json.loads((shared / "released/Qwen3-VL-2B-Instruct/config.json").read_text())
    config["text_config"]["num_hidden_layers"] = layers
    tensors = {
        parameter.hf_name: np.zeros(parameter.hf_shape, BF16) for parameter in parameters(Config.from_dict(config))
    }
    source = write_checkpoint(folder / "source", config, tensors)
    return 1024 * int(subprocess.check_output([sys.executable, "-c", MEASURE, source, folder / "converted"]))


@pytest.mark.real
def test_the_2b_converts_in_under_2_5_gb_and_a_quarter_of_its_layers_in_as_much(shared, tmp_path):
    shallow, whole = (peak_bytes(shared, tmp_path / str(layers), layers) for layers in (7, 28))
    print(f"Peak memory: {shallow / 1e9:.2f} GB with 7 layers, {whole / 1e9:.2f} GB with 28.")
    assert whole < 2.5e9
    # The 21 further layers hold 2.1 GB.
    assert whole - shallow < 0.25e9
