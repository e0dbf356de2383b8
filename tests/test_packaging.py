import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_every_requirement_has_a_lower_bound_and_jax_has_only_one():
    groups = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    required = [
        requirement
        for group in groups
        for requirement in map(Requirement, group)
        if requirement.name != PROJECT["name"]
    ]
    assert [
        str(requirement)
        for requirement in required
        if not {">=", "=="} & {bound.operator for bound in requirement.specifier}
    ] == []
    assert len({requirement.specifier for requirement in required if requirement.name == "jax"}) == 1
