"""From `--model` to a folder."""

import re
from collections.abc import Sequence

from etils.epath import Path

from qwen3vl_jax.errors import CheckpointError

SETTINGS_FILES = ("*.json", "*.jinja", "merges.txt")
WEIGHT_FILES = ("*.safetensors",)


def is_hub_id(model: str) -> bool:
    """A folder that exists wins over a repository of the same name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not Path(model).exists()


def locate(
    model: str | Path, revision: str | None = None, files: Sequence[str] = SETTINGS_FILES + WEIGHT_FILES
) -> Path:
    """The folder itself, local or `gs://`, or the hub's cache once the repository's `files` are in it."""
    if is_hub_id(str(model)):
        return _download(str(model), revision, files)
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise CheckpointError(f"The model {model} is neither a folder nor a hub id such as Qwen/Qwen3-VL-2B-Instruct.")
    if not (folder / "config.json").exists() and any(folder.glob("*.gguf")):
        raise CheckpointError(f"{folder} holds a GGUF model. Use the safetensors release of the same model.")
    return folder


def _download(repository: str, revision: str | None, files: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the file system's.
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"There is no folder {repository}, and the hub did not give a model of that name ({reason}). To use a local "
            f"folder, run `hf download {repository} --local-dir FOLDER` where the hub can be reached, "
            "and pass --model FOLDER."
        ) from error
