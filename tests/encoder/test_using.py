"""A trained model: predict, eval, export and import."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.neighbors import KNeighborsClassifier
from support import cli, succeed

import researchkit as rk
from researchkit.encoder.model.network import ViT, ViTConfig
from researchkit.encoder.timm_models import load_timm_model
from researchkit.media.tables import read_table


def predict(model, out, *arguments):
    succeed(cli("encoder", "predict", model, *arguments, "--out", out / "e.npy"))
    return np.load(out / "e.npy")


def test_rows_come_in_the_order_of_the_arguments(trained, example, tmp_path):
    files = [*sorted(example.data.glob("val/*/*"), reverse=True), example.data / "val/up/000.png"]
    rows, model = predict(trained, tmp_path, *files, "--batch-size", 4), rk.load(trained)
    alike = np.abs(rows[:, None] - rows).max(-1) < 1e-5
    assert rows.dtype == np.float32 and alike.tolist() == [[one == other for other in files] for one in files]
    np.testing.assert_allclose(rows, np.concatenate([model.predict(file) for file in files]), atol=1e-5)


def test_patch_and_layer_features_at_other_sizes(trained, example, tmp_path):
    image, clip = example.data / "val/up/000.png", example.data / "val/up/000.mp4"
    assert predict(trained, tmp_path, image, "--features", "patches", "--image-size", 21, 35).shape == (1, 15, 32)
    layers = [
        predict(trained, tmp_path, clip, "--features", "patches", "--layer", n, "--num-frames", 3)
        for n in (0, 1, -1)
    ]
    assert layers[0].shape == (1, 12, 32) and (layers[0] != layers[1]).any() and (layers[1] == layers[2]).all()
    assert (predict(trained, tmp_path, clip, "--video-input", "frames") != predict(trained, tmp_path, clip)).any()
    for flags, expected in [
        ([image, clip, "--features", "patches"], "encode images and videos separately"),
        ([image, "--layer", 5], "there is no layer 5"),
        ([image, "--image-size", 30], "try 28"),
        ([tmp_path / "absent.png"], "absent.png does not exist"),
        ([], "name the files"),
    ]:
        outcome = cli("encoder", "predict", trained, *flags, "--out", tmp_path / "e.npy")
        assert outcome.status == 2 and expected in outcome.err


@pytest.mark.parametrize("suffix, video_input", [("png", "codec"), ("mp4", "codec"), ("mp4", "frames")])
def test_eval_agrees_with_scikit_learn(trained, example, tmp_path, suffix, video_input):
    files = {split: sorted(example.data.glob(f"{split}/*/*.{suffix}")) for split in ("train", "val")}
    flags = (
        "--neighbours",
        1,
        "--probe-epochs",
        2,
        "--video-input",
        video_input,
        "--per-sample",
        tmp_path / "a.csv",
    )
    scores = cli("encoder", "eval", trained, "--data", example.data / f"*/*/*.{suffix}", *flags, "--json").json()
    rows = {split: rk.load(trained).predict(own, video_input=video_input) for split, own in files.items()}
    judge = KNeighborsClassifier(1, metric="cosine").fit(
        rows["train"], [file.parent.name for file in files["train"]]
    )
    assert [row["knn"] for row in read_table(tmp_path / "a.csv", ["knn"])] == judge.predict(rows["val"]).tolist()
    assert scores["knn_top1"] == judge.score(rows["val"], [file.parent.name for file in files["val"]])
    assert 0 <= scores["probe_top1"] <= scores["probe_top5"] == 1


def test_eval_splits_and_mistakes(trained, example):
    def evaluate(*flags):
        return cli("encoder", "eval", trained, "--probe-epochs", 1, "--json", *flags)

    assert evaluate("--data", example.data, "--split", "all").json()["samples"] == 32
    assert "no test samples" in evaluate("--data", example.data, "--split", "test").err
    assert "training scores" in evaluate("--data", example.data / "train", "--val-share", 0.3).json()["protocol"]
    assert "training scores" not in evaluate("--data", example.data).json()["protocol"]
    assert "have no labels" in evaluate("--data", example.data / "train/up").err


_WITHOUT_US = """
import sys
sys.modules["researchkit"] = None
import numpy as np
from PIL import Image
from transformers import AutoImageProcessor, AutoModel
folder, image, out = sys.argv[1:]
model = AutoModel.from_pretrained(folder, trust_remote_code=True)
inputs = AutoImageProcessor.from_pretrained(folder)(Image.open(image), return_tensors="pt")
np.save(out, model(**inputs).pooler_output.detach())
"""


@pytest.mark.parametrize("fit", ["squash", "crop"])
def test_a_video_models_processor_prepares_its_frames(small, example, tmp_path, fit):
    from transformers import AutoImageProcessor

    flags = ("--data", example.data, "--kind", "video", "--video-size", 28, "--video-fit", fit, "--steps", 0)
    succeed(cli("encoder", "train", *small, *flags, "--out", tmp_path / "run"))
    succeed(cli("encoder", "export", tmp_path / "run", "--out", tmp_path / "exported"))
    frame = np.zeros((28, 84, 3), np.uint8)
    frame[:, :21] = 255
    pixels = AutoImageProcessor.from_pretrained(tmp_path / "exported")(frame, return_tensors="pt").pixel_values
    assert pixels.shape == (1, 3, 28, 28) and (pixels[0, 0, 0, 0] > 0) == (fit == "squash")


def test_an_export_loads_in_transformers_and_timm(small, example, tmp_path):
    flags = (
        "--data",
        example.data,
        "--kind",
        "image",
        "--grey",
        "--rope",
        "reference",
        "--layer-norm-type",
        "rms_norm",
    )
    succeed(cli("encoder", "train", *small, *flags, "--out", tmp_path / "run"))
    for _ in range(2):
        succeed(cli("encoder", "export", tmp_path / "run", "--out", folder := tmp_path / "exported"))
    image = example.data / "val/up/000.png"
    expected = rk.load(folder).predict(image)
    command = [sys.executable, "-c", _WITHOUT_US, folder, image, tmp_path / "theirs.npy"]
    subprocess.run(
        command, check=True, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}, timeout=240
    )
    np.testing.assert_allclose(np.load(tmp_path / "theirs.npy"), expected, atol=0.02)
    model = load_timm_model(folder)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    np.testing.assert_allclose(model(transform(Image.open(image))[None]).detach(), expected, atol=0.02)


def test_an_export_replaces_the_code_of_one_without_a_manifest(trained, tmp_path):
    """Release 0.1.0 wrote these three files, and no list of what it had written."""
    code = ["model.py", "rope.py", "transformers_model.py"]
    succeed(cli("encoder", "export", trained, "--out", tmp_path))
    record = json.loads((tmp_path / "config.json").read_text())
    del record["manifest"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    (tmp_path / "README.md").unlink()
    for name in code:
        (tmp_path / name).write_text("# older code\n")
    succeed(cli("encoder", "export", trained, "--out", tmp_path))
    assert sorted(path.name for path in tmp_path.glob("*.py")) == code
    assert not any("older code" in (tmp_path / name).read_text() for name in code)


def test_a_preset_loads_its_weights_through_timm_alone(tmp_path):
    succeed(cli("encoder", "train", "--synthetic", "image", "--steps", 0, "--out", tmp_path))
    model = timm.create_model("ov_encoder_tiny", checkpoint_path=str(tmp_path / "model/model.safetensors"))
    images = torch.randn(2, 3, 28, 42)
    torch.testing.assert_close(model(images), rk.load(tmp_path).network(images).pooler_output)


def test_imported_weights_and_shards_go_on_training(example, tmp_path):
    theirs, centres = ViT(ViTConfig(64, 1, 1, 32, 7, rope="reference")).bfloat16(), torch.randn(4, 64)
    (step := tmp_path / "output/00000010").joinpath("clips").mkdir(parents=True)
    torch.save({f"module.{key}": value for key, value in theirs.state_dict().items()}, step / "backbone.pt")
    for rank, shard in enumerate(centres.split(3)):
        torch.save(shard.clone(), step / f"clips/clips_{rank:03d}.pt")
    succeed(cli("encoder", "import", tmp_path / "output", "--out", model := tmp_path / "model"))
    for source in (model / "centres_clips.npy", step / "clips/clips_%03d.pt"):
        learn = rk.learner("encoder", data=example.data, kind="image", init_from=model, centres=source)
        assert learn.config.rope == "reference" and torch.equal(learn.wrapper.heads["images_head"].weight, centres)
    torch.testing.assert_close(learn.model.network.state_dict(), theirs.float().state_dict(), rtol=0, atol=0)


def test_a_hub_folder_in_parts_without_a_head(example, tmp_path):
    weights = ViT(ViTConfig(64, 1, 2, 32, 7, use_head=False)).state_dict()
    where = {key: f"part{number % 2}.safetensors" for number, key in enumerate(weights)}
    for part in set(where.values()):
        save_file({key: value for key, value in weights.items() if where[key] == part}, tmp_path / part)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 2}))
    succeed(cli("encoder", "import", tmp_path, "--out", tmp_path / "model"))
    learn = rk.learner("encoder", data=example.data, kind="image", init_from=tmp_path / "model")
    assert learn.config.num_attention_heads == 2 and "the last norm and the pooling are new" in learn.notes


@pytest.mark.parametrize(
    "content, expected",
    [
        ({"weight": torch.ones(2, 2)}, "checkpoint folder that holds backbone.pt"),
        ({"code": os.getcwd}, "could run code"),
    ],
)
def test_other_files_are_refused(tmp_path, content, expected):
    torch.save(content, tmp_path / "a.pt")
    outcome = cli("encoder", "import", tmp_path / "a.pt", "--out", tmp_path / "model")
    assert outcome.status == 2 and expected in outcome.err and "a.pt" in outcome.err
