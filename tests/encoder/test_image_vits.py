"""Image ViTs of transformers and timm, against those libraries themselves."""

import csv

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from support import assert_agree, cli, succeed
from timm.models._hub import save_for_hf

import researchkit as rk
from researchkit.encoder.model.patches import cut, normalized
from researchkit.encoder.timm_models import load_timm_model
from researchkit.media.video import Video

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
TIMM = {"embed_dim": 64, "depth": 2, "num_heads": 2, "img_size": 28, "patch_size": 7}


def stirred(model):
    """New models have biases of 0 and norms of 1, which would hide a tensor in the wrong place."""
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def save(kind, folder, any_size=True):
    """Write a small model, and return its function from normalised images to tokens."""
    torch.manual_seed(0)
    if kind in ("dinov2", "vit"):
        if kind == "dinov2":
            body = model = stirred(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE)))
        else:
            config = transformers.ViTConfig(**SHAPE, intermediate_size=96)
            model = stirred(transformers.ViTForImageClassification(config))
            body = model.vit
        model.save_pretrained(folder)
        size = {"height": 28, "width": 28}
        transformers.ViTImageProcessor(size=size, image_mean=MEAN, image_std=STD).save_pretrained(folder)
        return lambda x: body(x, interpolate_pos_encoding=True).last_hidden_state
    data = {"mean": MEAN, "std": STD, "input_size": (3, 28, 28)}
    model = stirred(timm.create_model(kind, pretrained_cfg_overlay=data, dynamic_img_size=any_size, **TIMM))
    save_for_hf(model, folder, model_args=TIMM, safe_serialization=True)
    return model.forward_features


def prepared(images, mean=MEAN, std=STD):
    return ((torch.tensor(np.array(images)) / 255 - torch.tensor(mean)) / torch.tensor(std)).movedim(-1, 1)


def imported(source, out, *flags):
    succeed(cli("encoder", "import", source, "--out", out, *flags))
    return rk.load(out)


def assert_same_tokens(ours, theirs, photo):
    tokens = theirs(prepared([photo])).numpy()
    size = photo.shape[:2]
    np.testing.assert_allclose(ours.predict(photo, "patches", image_size=size), tokens[:, 1:], atol=1e-4)
    np.testing.assert_allclose(ours.predict(photo, image_size=size), tokens[:, 0], atol=1e-4)


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    return folder, save("dinov2", folder)


@pytest.mark.parametrize("kind", ["dinov2", "vit", "vit_small_patch14_dinov2", "deit3_small_patch16_224"])
def test_an_import_gives_its_sources_tokens_at_any_size(kind, tmp_path):
    theirs = save(kind, tmp_path / "source")
    ours = imported(tmp_path / "source", tmp_path / "model")
    assert ours.inputs.image_shape == (28, 28)
    for size in [(28, 28), (21, 14), (42, 56)]:
        assert_same_tokens(ours, theirs, np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, sizes", [("facebook/dinov2-small", (98, 224)), ("google/vit-base-patch16-224", (224,))]
)
def test_published_vits_give_their_sources_tokens(name, sizes, tmp_path):
    ours = imported(name, tmp_path / "model")
    theirs = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    for size in sizes:
        photo = np.array(Image.fromarray(load_sample_image("china.jpg")).resize((size, size)))
        pixels = processor(photo, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
        found = [ours.predict(photo, image_size=size), ours.predict(photo, "patches", image_size=size)[0]]
        error = np.abs(np.concatenate(found) - theirs(pixels).last_hidden_state[0].numpy()).max()
        print(f"{name} at {size} px: {error:.1e}")
        assert error < 1e-4


@pytest.mark.parametrize(
    "kind, cause",
    [
        ("vit_small_patch14_reg4_dinov2", "reg_token"),
        ("vit_base_patch16_clip_224", "norm_pre"),
        ("vit_base_patch16_siglip_224", "not a ViT with a class token"),
    ],
)
def test_a_vit_that_computes_something_else_is_refused(kind, cause, tmp_path):
    save(kind, tmp_path / "source")
    with pytest.raises(rk.UserError, match=cause):
        rk.learner("encoder", init_from=tmp_path / "source", synthetic="image")


def test_chosen_patches_keep_their_places_and_only_time_turns(dinov2, tmp_path):
    ours = imported(dinov2[0], tmp_path / "model").requires_grad_(False)
    clip = np.random.default_rng(0).integers(0, 256, (3, 42, 42, 3), np.uint8)
    chosen = np.array([0, 7, 36 + 8, 72 + 1, 72 + 14])  # none reaches the last row or column
    tokens = cut(clip, 7, chosen)
    whole = prepared(clip).transpose(0, 1)[None]
    expected = ours.network(whole, visible_indices=torch.tensor(chosen)[None]).pooler_output
    torch.testing.assert_close(ours.encode([tokens])[0][1], expected[0], atol=1e-5, rtol=0)
    backwards = tokens._replace(positions=tokens.positions * [-1, 1, 1] + [2, 0, 0])
    assert (ours.encode([backwards])[0][1] - expected[0]).abs().max() > 1e-3
    frame = cut(clip[:1], 7)
    inferred = ours.network.encode(
        normalized(torch.tensor(frame.patches), MEAN, STD)[None], torch.tensor(frame.positions)[None]
    )
    torch.testing.assert_close(inferred.pooler_output, dinov2[1](prepared(clip[:1]))[:, 0], atol=1e-4, rtol=0)


def test_fine_tuning_on_images_and_video_reaches_the_other_libraries(dinov2, example, tmp_path):
    inputs = {"video_size": 21, "clip_frames": 8, "num_frames": 2}
    settings = {"data": example.data, "steps": 3, "batch_size": 10, "log_every": 1, "eval_every": 3, **inputs}
    learn = rk.learner("encoder", init_from=dinov2[0], out=tmp_path / "run", **settings).run()
    assert (learn.config.preset, learn.config.image_shape) == ("small", (28, 28)) and learn.config.lr < 1e-4
    assert len(list((tmp_path / "run/media").rglob("*neighbours*"))) == 2
    imported(dinov2[0], tmp_path / "model")
    rk.learner(
        "encoder", init_from=tmp_path / "model", out=tmp_path / "split", micro_batch_size=2, **settings
    ).run()
    assert_agree(tmp_path / "run", tmp_path / "split")
    succeed(cli("encoder", "export", tmp_path / "run", "--out", folder := tmp_path / "export"))
    photo = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(photo, return_tensors="pt")["pixel_values"]
    exported = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)
    as_timm = load_timm_model(folder)
    assert tuple(as_timm.pretrained_cfg["mean"]) == MEAN
    for found in (exported(pixels).pooler_output, as_timm(pixels)):
        np.testing.assert_allclose(found.detach(), rk.load(folder).predict(photo), atol=1e-4)


def test_a_baseline_is_scored_frame_by_frame(dinov2, example, tmp_path):
    def mean_of_frames(path):
        is_video = path.suffix == ".mp4"
        frames = Video(path).frames(range(8), (32, 32))[[1, 5]] if is_video else [Image.open(path).convert("RGB")]
        return torch.nn.functional.normalize(theirs(prepared(frames))[:, 0]).mean(0).numpy()

    folder, theirs = dinov2
    flags = ["--data", example.data, "--image-size", 32, "--num-frames", 2, "--neighbours", 1, "--probe-epochs", 1]
    result = cli("encoder", "eval", folder, *flags, "--per-sample", tmp_path / "answers.csv", "--json").json()
    assert "2 frames at 32 px" in result["protocol"] and "not checked" in result["notes"][0]
    with open(tmp_path / "answers.csv") as file:
        answers = {row["file"]: row["knn"] for row in csv.DictReader(file)}
    for suffix in ("png", "mp4"):
        known, asked = (sorted(example.data.glob(f"{split}/*/*.{suffix}")) for split in ("train", "val"))
        judge = KNeighborsClassifier(1, metric="cosine")
        judge.fit([mean_of_frames(path) for path in known], [path.parent.name for path in known])
        assert [answers[str(path)] for path in asked] == judge.predict([mean_of_frames(p) for p in asked]).tolist()
    assert "sees whole frames" in cli("encoder", "eval", folder, *flags, "--video-input", "codec").err


@pytest.mark.parametrize("kind", ["vit", "resnet", "timm"])
def test_other_image_models_are_baselines_too(kind, example, tmp_path):
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    else:
        save("vit_tiny_patch16_224" if kind == "timm" else kind, tmp_path, any_size=False)
    result = cli("encoder", "eval", tmp_path, "--data", example.data, "--probe-epochs", 0, "--json").json()
    assert result["samples"] == 8 and "8 frames" in result["protocol"]
    if kind == "timm":
        assert "its own size" in cli("encoder", "eval", tmp_path, "--data", example.data, "--image-size", 56).err


def test_the_nearest_files_are_those_of_scikit_learn(trained, example, tmp_path):
    bank = sorted((example.data / "train").glob("*/*"))
    asked = [bank[3], *sorted(example.data.glob("val/up/*"))]
    flags = ["--nearest", 3, "--among", example.data / "train"]
    succeed(cli("encoder", "predict", trained, *asked, *flags, "--out", tmp_path / "nearest.csv"))
    with open(tmp_path / "nearest.csv") as file:
        rows = list(csv.DictReader(file))
    model = rk.load(trained)
    search = NearestNeighbors(metric="cosine").fit(model.predict(bank).astype(float))
    for path in asked:
        distances, places = search.kneighbors(model.predict(path).astype(float), 4)
        expected = [(str(bank[p]), 1 - d) for p, d in zip(places[0], distances[0], strict=True) if bank[p] != path][
            :3
        ]
        found = [(row["neighbour"], float(row["cosine"])) for row in rows if row["file"] == str(path)]
        assert dict(found) == pytest.approx(dict(expected), abs=1e-4)
    assert ".csv" in cli("encoder", "predict", trained, *asked, *flags, "--out", tmp_path / "n.npy").err
    assert "--nearest" in cli("encoder", "predict", trained, *asked, *flags[2:], "--out", tmp_path / "n.csv").err
