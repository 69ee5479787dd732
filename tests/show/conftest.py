from importlib.metadata import entry_points

import matplotlib
import pytest
from lab import explore, page  # noqa: F401

import researchkit as rk
from researchkit.engine.recipe import find_recipe

RECIPES = sorted(entry_points(group="researchkit.recipes").names)


@pytest.fixture(scope="session")
def example_run(tmp_path_factory):
    """`example_run("motion")` is a short run on that recipe's example, and its data."""
    matplotlib.use("agg")
    root, made = tmp_path_factory.mktemp("explored"), {}

    def run(name):
        if name not in made:
            example = find_recipe(name).example(root / f"{name} data")
            settings = example.settings | {"steps": 8, "eval_every": 4, "log_every": 1, "device": "cpu"}
            rk.learner(name, data=example.data, out=root / name, **settings).run()
            made[name] = root / name, example.data
        return made[name]

    return run


def pytest_generate_tests(metafunc):
    if "recipe" in metafunc.fixturenames:
        metafunc.parametrize("recipe", RECIPES)
