import pytest
import yaml
from support import cli, succeed

from researchkit.encoder.recipe import Encoder


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    return Encoder.example(tmp_path_factory.mktemp("encoder") / "data")


@pytest.fixture(scope="session")
def small(example):
    """Flags for a model that trains in a moment."""
    path = example.data.parent / "small.yaml"
    run = {"steps": 4, "log_every": 1, "eval_every": 0, "lr": 0.01, "device": "cpu", "teacher": "pixels"}
    path.write_text(yaml.safe_dump(example.settings | run))
    return "--config", path


@pytest.fixture(scope="session")
def trained(example, small):
    succeed(cli("encoder", "train", *small, "--data", example.data, "--out", run := example.data.parent / "run"))
    return run
