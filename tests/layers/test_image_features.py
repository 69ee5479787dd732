import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from researchkit.core.errors import UserError
from researchkit.layers.image_features import open_encoder

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 28, "patch_size": 7}
CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}
PHOTOS = np.array([load_sample_image(name)[:301, 100:501] for name in ("china.jpg", "flower.jpg")])


def assert_near(found, expected):
    """Pillow and torch round their resized pixels a little differently."""
    assert found.dtype == torch.float32 and found.shape == expected.shape and not found.requires_grad
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


def saved(folder, family):
    """Save a small model, and return its own way from Pillow images to features."""
    import transformers as t

    torch.manual_seed(0)
    if family == "dinov2":
        model, processor = t.Dinov2Model(t.Dinov2Config(**VISION)), t.BitImageProcessorPil(**CROP)
    elif family == "clip":
        model = t.CLIPModel(t.CLIPConfig(text_config=SMALL, vision_config=VISION, projection_dim=12))
        processor = t.CLIPImageProcessorPil(**CROP)
    else:
        model = t.SiglipModel(t.SiglipConfig(text_config=SMALL, vision_config=VISION))
        processor = t.SiglipImageProcessorPil(size={"height": 28, "width": 28})
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    forward = getattr(model, "get_image_features", model)
    return lambda images: forward(**processor(images, return_tensors="pt")).pooler_output.detach()


@pytest.mark.parametrize("family", ["dinov2", "clip", "siglip"])
def test_transformers_families(tmp_path, family):
    usual, images = saved(tmp_path, family), [Image.fromarray(photo) for photo in PHOTOS]
    encoder = open_encoder(str(tmp_path))
    assert_near(encoder(torch.tensor(PHOTOS)), usual(images))
    assert encoder(torch.tensor(PHOTOS[:0])).shape == (0, usual(images).shape[1])
    grey = PHOTOS[:, :3, :3, :1]  # as wide as it has channels, which must not be mistaken for them
    assert_near(
        encoder(torch.tensor(grey)), usual([Image.fromarray(image[..., 0]).convert("RGB") for image in grey])
    )


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_folders(tmp_path, crop_mode):
    import timm

    torch.manual_seed(0)
    overlay = {"input_size": (3, 48, 48), "crop_pct": 0.8, "crop_mode": crop_mode}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = torch.stack([transform(Image.fromarray(photo)) for photo in PHOTOS])
    expected = model.forward_head(model.forward_features(batch), pre_logits=True)
    encoder = open_encoder(str(tmp_path))
    assert_near(encoder(torch.tensor(PHOTOS)), expected)
    assert (encoder.size, encoder.image_size) == (expected.shape[1], 60)


@pytest.fixture
def download(unavailable):
    def download(load, *args, **options):
        try:
            return load(*args, **options)
        except Exception as error:
            unavailable(f"cannot download {args[0]}: {error}")

    return download


def test_the_published_dinov2(download):
    from transformers import AutoModel, BitImageProcessorPil

    model = download(AutoModel.from_pretrained, "facebook/dinov2-small")
    processor = download(BitImageProcessorPil.from_pretrained, "facebook/dinov2-small")
    with torch.no_grad():
        expected = model(**processor(Image.fromarray(PHOTOS[0]), return_tensors="pt")).pooler_output
    assert_near(open_encoder("dinov2-s")(torch.tensor(PHOTOS[:1])), expected)


def test_a_published_timm_model(download):
    import timm

    model = download(timm.create_model, "resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    encoder = open_encoder("timm/resnet18.a1_in1k")
    assert_near(encoder(torch.tensor(PHOTOS[:1])), model(transform(Image.fromarray(PHOTOS[0]))[None]))
    assert open_encoder("timm/resnet18").fingerprint() == encoder.fingerprint()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_fingerprints_cover_preprocessing_but_not_places(tmp_path):
    saved(tmp_path / "a", "dinov2")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    edit(tmp_path / "b" / "config.json", transformers_version="5.0.0")
    known = open_encoder(str(tmp_path / "a")).fingerprint()
    assert open_encoder(str(tmp_path / "b")).fingerprint() == known
    edit(tmp_path / "b" / "preprocessor_config.json", image_mean=[0, 0, 0])
    assert open_encoder(str(tmp_path / "b")).fingerprint() != known


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit(folder / "config.json", model_type="bert"), "'bert'; give an image model"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=2), "lack"),
        (lambda folder: edit(folder / "config.json", hidden_size=32), "download the model again"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: (folder / "model.safetensors").write_text("<html>"), "download the model again"),
    ],
)
def test_unusable_models_are_named(tmp_path, damage, message):
    saved(tmp_path, "dinov2")
    damage(tmp_path)
    with pytest.raises(UserError, match=message) as caught:
        open_encoder(str(tmp_path))
    assert str(tmp_path) in str(caught.value)


def test_a_misspelt_timm_name():
    with pytest.raises(UserError, match="did you mean 'resnet18'"):
        open_encoder("timm/resnett18")


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    saved(tmp_path, "dinov2")
    encoder = open_encoder(str(tmp_path))
    expected = encoder(torch.tensor(PHOTOS))
    assert_near(encoder.cuda()(torch.tensor(PHOTOS)).cpu(), expected)
