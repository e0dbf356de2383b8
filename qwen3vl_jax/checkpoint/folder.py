"""Opens a model folder's weights, whatever their format."""

from etils.epath import Path

from qwen3vl_jax.checkpoint.released import FP8_BLOCK, ReleasedWeights, Weights
from qwen3vl_jax.checkpoint.safetensors import read_folder
from qwen3vl_jax.config import Config, read_json


def open_weights(folder: Path) -> Weights:
    config = Config.from_folder(folder)
    quantization = read_json(folder / "config.json").get("quantization_config") or {}
    block = tuple(quantization.get("weight_block_size") or FP8_BLOCK)
    return ReleasedWeights(config, read_folder(folder), str(folder), block)
