import pytest

from qwen3vl_jax.cli.main import main


@pytest.fixture
def evaluate(capsys):
    """Runs the command in this process, and gives its exit status and all that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["evaluate", *map(str, arguments)])
        return end.value.code, "".join(capsys.readouterr())

    return run
