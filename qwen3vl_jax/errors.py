"""The errors that a user can mend. Each message names the file or value at fault and says what to do."""


class Qwen3VLError(Exception):
    """Shown as one message, never a traceback: exit status 2 on the command line, 4xx from the server."""


class InputError(Qwen3VLError):
    """A message, picture, clip, data file or setting of one request is at fault."""


class CheckpointError(Qwen3VLError):
    """A model folder is missing, damaged or not a Qwen3-VL."""


class SetupError(Qwen3VLError):
    """The devices, mesh or installed packages cannot do what was asked."""


def how_to_install(extra: str) -> str:
    return f'Run: pip install ".[{extra}]" in the checkout, or "qwen3vl_jax[{extra}]" where the package is installed.'
