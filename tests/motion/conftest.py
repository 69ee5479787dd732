import pytest
from support import cli, succeed

from researchkit.motion.gaits import write_gaits

SMALL = {"width": 16, "mlp-width": 16, "heads": 2, "depth": 1, "band": 2, "text-encoder": "words", "min-length": 4}
SMALL |= {"window-length": 8, "warmup-steps": 0, "lr": 0.01, "preview-clips": 0, "log-every": 1, "device": "cpu"}


@pytest.fixture(scope="session")
def train():
    """Train a model that takes a moment; later flags beat earlier ones."""
    small = [part for name, value in SMALL.items() for part in (f"--{name}", value)]
    return lambda data, out, *flags: cli(
        "motion", "train", "--data", data, "--out", out, *small, "--steps", 4, *flags
    )


@pytest.fixture(scope="session")
def gaits(tmp_path_factory):
    return write_gaits(tmp_path_factory.mktemp("gaits"), 40, frames=10)


@pytest.fixture(scope="session")
def run(train, gaits, tmp_path_factory):
    succeed(train(gaits, out := tmp_path_factory.mktemp("run"), "--val-share", 0.3, "--steps", 30))
    return out
