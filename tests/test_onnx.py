"""ONNX exports against `predict`, in an environment that has neither researchkit nor PyTorch."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageCms
from sklearn.datasets import load_sample_image
from small_models import save_text_encoder
from support import cli, contents, succeed

import researchkit as rk
from researchkit.cli.flags import as_flags
from researchkit.encoder.model.patches import cut, greyed
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runs.models import open_model
from researchkit.grasp.config import GraspConfig
from researchkit.grasp.model.geometry import Scene
from researchkit.grasp.tabletop import write_tabletops
from researchkit.media.images import read_image


@pytest.fixture(scope="module")
def python(elsewhere):
    return elsewhere("numpy", "pillow", "onnxruntime", "tokenizers")


@pytest.fixture
def photos(tmp_path):
    """Five files of one upright size, as people save them."""
    china, flower = (Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg"))
    paths = [tmp_path / name for name in ("photo.jpg", "turned.jpg", "clear.png", "deep.png", "tagged.jpg")]
    china.save(paths[0])
    (exif := Image.Exif())[0x0112] = 6
    flower.transpose(Image.Transpose.ROTATE_90).save(paths[1], exif=exif)
    Image.merge("RGBA", [*flower.split(), china.convert("L")]).save(paths[2])
    Image.fromarray(np.asarray(china.convert("L"), np.uint16) * 257).save(paths[3])
    flower.save(paths[4], icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    return [str(path) for path in paths]


def stirred(recipe, folder, *flags, data=None):
    """A model whose tensors are all far from their starting values."""
    example = find_recipe(recipe).example(folder / "data")
    settings = as_flags(example.settings) if data is None else []
    succeed(
        cli(
            recipe,
            "train",
            "--data",
            data or example.data,
            "--out",
            folder / "run",
            *settings,
            "--steps",
            1,
            *flags,
        )
    )
    stored = open_model(folder / "run")
    torch.manual_seed(0)
    for name, tensor in stored.tensors.items():
        if tensor.is_floating_point() and "running_" not in name:
            tensor += 0.02 * torch.randn_like(tensor)
    stored.write(folder / "model")
    return folder / "model"


def exported(recipe, model, out):
    succeed(cli(recipe, "export", model, "--format", "onnx", "--out", out))
    for name, content in contents(out).items():
        assert sys.prefix.encode() not in content and str(Path(rk.__file__).parent).encode() not in content, name
    return out


def check_encoder(python, source, photos, tmp_path):
    model, folder = rk.load(source), exported("encoder", source, tmp_path / "onnx")
    side = model.inputs.patch_size
    for files, size in [(photos[:1], []), (photos, []), (photos, [3 * side, 9 * side]), (photos[:1], [side])]:
        python(
            folder / "predict.py", *files, "--out", tmp_path / "a.npy", *(["--image-size", *size] if size else [])
        )
        expected = model.predict(files, **({"image_size": size} if size else {}))
        print(len(files), size, "pooled", np.abs(np.load(tmp_path / "a.npy") - expected).max())
        np.testing.assert_allclose(np.load(tmp_path / "a.npy"), expected, atol=1e-4, rtol=0)
    clips = np.stack([load_sample_image("china.jpg")[at:, 200:][: 4 * side, : 5 * side] for at in range(200, 206)])
    clips, visible = clips.reshape(2, 3, *clips.shape[1:]), np.array([[0, 7, 21, 59], [3, 4, 40, 41]])
    np.savez(tmp_path / "clips.npz", clips=clips, visible=visible, times=[0, 5, 9])
    code = "np.save('../b.npy', OnnxEncoder('.').encode(**np.load('../clips.npz'))[0])"
    python("-c", f"from predict import *; {code}", cwd=folder)
    tokens = [cut(clip, side, indices, [0, 5, 9]) for clip, indices in zip(clips, visible, strict=True)]
    expected = np.stack(
        [pair[0] for pair in model.encode(list(map(greyed, tokens)) if model.inputs.grey else tokens)]
    )
    print("patches", np.abs(np.load(tmp_path / "b.npy") - expected).max(), "of", np.abs(expected).max())
    np.testing.assert_allclose(np.load(tmp_path / "b.npy"), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--grey", "--rope", "reference", "--layer-norm-type", "rms_norm")], ids=str)
def test_an_encoder_of_ours(python, photos, tmp_path, flags):
    check_encoder(python, stirred("encoder", tmp_path, *flags), photos, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["facebook/dinov2-small", "timm"])
def test_an_imported_image_vit(python, photos, tmp_path, source):
    if source == "timm":  # whose position table is resized with antialiasing
        import timm

        sizes = {"embed_dim": 64, "depth": 2, "num_heads": 2, "img_size": 56, "patch_size": 7}
        model = timm.create_model(
            "vit_tiny_patch16_224", pretrained_cfg_overlay={"input_size": (3, 56, 56)}, **sizes
        )
        timm.models._hub.save_for_hf(model, source := tmp_path / "timm", model_args=sizes, safe_serialization=True)
    succeed(cli("encoder", "import", source, "--out", tmp_path / "model"))
    check_encoder(python, tmp_path / "model", photos, tmp_path)


ASK = """
import sys
from predict import *
files, text = sys.argv[2:], sys.argv[1]
detector, photos = OnnxDetector("."), [as_shown(Image.open(file)) for file in files]
words, depths = detector.read(text), [np.load("../depth.npy")] * len(files)
np.save("../maps.npy", detector.maps(photos, words, depths)[0])
answers = detector.predict(photos, words, depths=depths)
np.save("../masks.npy", [answer["mask"] for answer in answers])
print(json.dumps([answer["grasps"] for answer in answers]))
"""


def check_grasp(python, source, photos, tmp_path, text="Pass the red hammer, it’s there"):
    model, folder = rk.load(source), exported("grasp", source, tmp_path / "onnx")
    depth = np.asarray(read_image(photos[0]).convert("L"), np.float32) // 8 / 16
    np.save(tmp_path / "depth.npy", depth)
    for files in (photos[:1], photos):
        found = json.loads(python("-c", ASK, text, *files, cwd=folder))
        maps, masks = np.load(tmp_path / "maps.npy"), np.load(tmp_path / "masks.npy")
        for number, file in enumerate(files):
            scene = Scene(read_image(file).convert("RGB"), (), Image.fromarray(depth))
            expected, answer = model.ask(scene, [text])[0][0], model.predict(file, text, depth=depth)
            best = np.array([list(grasp.values()) for grasp in found[number]])[0]
            print(
                "maps",
                np.abs(maps[number] - expected).max(),
                "grasp",
                np.abs(best[:5] - answer.rectangles[0]).max(),
            )
            np.testing.assert_allclose(maps[number], expected, atol=1e-4, rtol=0)
            np.testing.assert_allclose(best[:5], answer.rectangles[0], atol=0.01)
            assert abs(best[5] - answer.scores[0]) < 1e-4 and (masks[number] != answer.mask).mean() < 1e-3


SMALL = as_flags(GraspConfig.small_network | {"image_layers": [1, 1, 1, 1], "pretrained": False, "paste": 0})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["example", "byte pairs", "reference", "bert", "t5"])
def test_a_grasp_model(python, photos, tmp_path, kind):
    data = None if kind == "example" else write_tabletops(tmp_path / "scenes", 12, 1, (64, 32))
    flags = {
        "example": [],
        "byte pairs": [*SMALL, "--vocabulary", 49408, "--max-tokens", 17, "--mask-guided", "--use-depth"],
        "reference": [*SMALL, "--preset", "crog-reference", "--batch-size", 2, "--epochs", "None"],
        "bert": [*SMALL, "--text-encoder", save_text_encoder(tmp_path / "bert"), "--no-freeze-text"],
        "t5": [*SMALL, "--text-encoder", "google-t5/t5-small", "--freeze-text"],
    }[kind]
    check_grasp(python, stirred("grasp", tmp_path, *flags, data=data), photos, tmp_path)


def test_a_missing_extra_or_format_gets_one_message(tmp_path, monkeypatch):
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "vit")
    succeed(cli("encoder", "import", tmp_path / "vit", "--out", tmp_path / "model"))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for name, message in {"onnx": "pip install '.[onnx]'", "diffusers": "choose from: researchkit, onnx"}.items():
        done = cli("encoder", "export", tmp_path / "model", "--format", name, "--out", tmp_path / "out")
        assert done.status == 2 and message in done.err and not (tmp_path / "out").exists()
