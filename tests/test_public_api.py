"""The entry points of the public API document themselves."""

import inspect

import pytest

import qwen3vl_jax
from qwen3vl_jax import model, processing

PUBLIC = {name: getattr(package, name) for package in (qwen3vl_jax, processing, model) for name in package.__all__}


@pytest.mark.parametrize(
    "name",
    [
        *("load", "load_params", "save_params", "hf_names"),
        *("Model.generate", "Model.stream", "Model.generate_batch", "Model.score", "Engine.add"),
        *("Model.embed", "Model.rerank"),
    ],
)
def test_an_entry_point_documents_every_argument_and_gives_an_example(name):
    owner, _, method = name.partition(".")
    function = getattr(PUBLIC[owner], method) if method else PUBLIC[owner]
    arguments = [f"{parameter}: " for parameter in inspect.signature(function).parameters if parameter != "self"]
    assert [part for part in ("Args:", *arguments, "Example:") if part not in function.__doc__] == []


def test_completion_in_a_shell_offers_the_names_that_are_imported_on_first_use():
    assert set(dir(qwen3vl_jax)) >= set(qwen3vl_jax.__all__)
