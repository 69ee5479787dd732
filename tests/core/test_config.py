import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from researchkit.core.config import resolve_config
from researchkit.core.errors import UserError
from researchkit.engine.config import TrainConfig

PRESETS = {"tiny": {"steps": 5, "lr": 0.1}}
CLEAN = "lr: 0.0001\nwandb: true\nwandb_name: café\ndata: [photos]\nbatch_size: 1000\n"


def read(folder, content, **flags):
    (folder / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_config(TrainConfig, PRESETS, folder / "run.yaml", flags)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0001", "1e-4").replace("true", "yes").replace("[photos]", "./photos/"),
        CLEAN.replace("1000", "1_000").replace("0.0001", '"0.0001"'),
        CLEAN.replace("1000", "1e3"),
        f"---\n# notes\n\n{CLEAN}\n\n",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)
    assert read(tmp_path, content).data == (tmp_path / "photos",)


@pytest.mark.parametrize(
    "content, expected",
    [
        ("lr: 0,1", "lr cannot be '0,1'"),
        ("steps: 2.5", "steps cannot be 2.5"),
        ("steps: true", "steps cannot be True"),
        ("betas: [0.9]", "betas cannot be"),
        ("betas: [true, 0.9]", "betas cannot be"),
        ("optimizer: lion", "'adamw', 'adam', 'sgd' or"),
        ("data:\n\t- photos", "line 2.*spaces, not tabs"),
        ("- lr", "setting: value"),
        ("lr: !!python/object/apply:os.getcwd []", "line 1"),
        (b"lr: 0.1\0", "not plain text"),
        (r'out: "runs\001"', "line 1.*single quotes"),
    ],
)
def test_bad_files_are_named(tmp_path, content, expected):
    with pytest.raises(UserError, match=expected) as caught:
        read(tmp_path, content)
    assert "run.yaml" in str(caught.value)


def test_each_layer_beats_the_one_below(tmp_path):
    config = read(tmp_path, "epochs: 2\nbase_lr: 0.5\nout: ~/runs/a\nseed: 3", samples=64, seed=4)
    assert (config.steps, config.epochs, config.samples, config.lr, config.seed) == (None, None, 64, None, 4)
    assert config.out == Path.home() / "runs" / "a"


scalars = st.none() | st.booleans() | st.integers(-5, 10**6) | st.floats() | st.text(max_size=6)


@given(
    st.dictionaries(st.sampled_from(list(TrainConfig.hints())), scalars | st.lists(scalars, max_size=3), max_size=2)
)
def test_any_values_are_refused_or_survive_a_round_trip(tmp_path_factory, values):
    try:
        config = resolve_config(TrainConfig, PRESETS, None, values)
        config.check()
    except UserError:
        return
    assert read(tmp_path_factory.mktemp("config"), yaml.safe_dump(config.to_dict())) == config


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from researchkit.cli.main import main; main(['--help']); assert 'torch' not in sys.modules"
    )
    assert (
        "groupdiff"
        in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )
