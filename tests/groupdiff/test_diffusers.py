"""Exports that diffusers samples from, and imports that sample as they do in diffusers."""

import json

import numpy as np
import pytest
import torch
from small_models import save_autoencoder
from support import cli, contents, succeed, train_small_groupdiff

import researchkit as rk
from researchkit.groupdiff.demo import write_digits
from researchkit.groupdiff.model.generation import GroupDraws, sampling_states

SAMPLE = """
import sys, numpy as np, torch
from diffusers import DiffusionPipeline
pipeline = DiffusionPipeline.from_pretrained(sys.argv[1], trust_remote_code=True)
found = {"seeded": pipeline(["1", 2], count=7, seed=5, output_type="np").images}
found["guided"] = pipeline("1", count=4, seed=5, guidance_scale=4, num_inference_steps=2, output_type="np").images
found["pictures"] = np.stack(pipeline(0, count=2, generator=torch.Generator().manual_seed(1)).images) / 255
if len(sys.argv) > 3:
    found["given"] = pipeline("1", latents=torch.tensor(np.load(sys.argv[3])), seed=5, output_type="np").images
np.savez(sys.argv[2], **{name: np.rint(255 * images) for name, images in found.items()})
"""


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits") / "data", 60, classes=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sit", "dit on latents", "sequence", "mar"])
def test_diffusers_samples_what_predict_does(elsewhere, digits, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    flags = {
        "sit": ["--variant", "f"],
        "dit on latents": ["--arch", "dit", "--tokenizer", save_autoencoder(tmp_path / "vae"), "--patch-size", 2],
        "sequence": ["--sequence", "--sampling-method", "sde"],
        "mar": ["--preset", "mar-tiny", "--head-width", 24],
    }[kind]
    succeed(train_small_groupdiff(digits, run := tmp_path / "run", *flags, steps=8))
    succeed(cli("groupdiff", "export", run, "--format", "diffusers", "--out", out := tmp_path / "out"))
    assert not [name for name, content in contents(out).items() if str(tmp_path).encode() in content]
    model = rk.load(run)
    expected = {
        "seeded": model.predict(["1", "2"], 7, 5),
        "guided": model.predict("1", 4, 5, guidance=4, sampling_steps="2"),
    }
    noise = []
    if kind != "mar":
        latents = torch.randn(4, *model.description["shape"])
        np.save(*(noise := [tmp_path / "noise.npy"]), latents)
        *_, last = sampling_states(
            model.denoiser, model.description, [1], [0], 5, model.settings(), model.device, latents
        )
        expected["given"] = model.decoder(last)
    elsewhere()("-c", SAMPLE, out, tmp_path / "found.npz", *noise)
    found = np.load(tmp_path / "found.npz")
    for name, images in expected.items():
        print(name, np.abs(found[name] - images).max())
        assert np.abs(found[name] - images).max() <= 1 and images.std() > 5


def save_pipeline(folder, converted=False, out_channels=8, **scheduling):
    from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel

    vae = AutoencoderKL.from_pretrained(save_autoencoder(folder.with_name("vae")))
    transformer = DiTTransformer2DModel(2, 8, 4, out_channels, 2, sample_size=4).eval()
    if converted:
        first, second = (block.norm1.emb for block in transformer.transformer_blocks)
        second.load_state_dict(first.state_dict())
    pipeline = DiTPipeline(transformer, vae, DDIMScheduler(clip_sample=False, **scheduling))
    pipeline.save_pretrained(folder)
    return pipeline


@pytest.mark.parametrize("converted, out_channels", [(True, 8), (False, 4)])
def test_an_import_samples_as_diffusers_does(hub, digits, tmp_path, monkeypatch, converted, out_channels):
    pipeline = save_pipeline(folder := tmp_path / "dit", converted, out_channels)
    if converted:  # as the published ones are named
        config = json.loads((file := folder / "transformer/config.json").read_text())
        file.write_text(json.dumps(config | {"_class_name": "Transformer2DModel"}))
    hub.files["them/dit"] = contents(folder)
    succeed(cli("groupdiff", "import", "them/dit" if converted else folder, "--out", "model"))
    model = rk.load("model")
    assert model.denoiser.block_embedders != converted and (tmp_path / "model/autoencoder/config.json").exists()
    noise = GroupDraws(0, [207, 3], [0, 1], 1, 1, model.device).noise((2, 4, 4, 4))
    monkeypatch.setattr("diffusers.pipelines.dit.pipeline_dit.randn_tensor", lambda **_: noise)
    theirs = pipeline([207, 3], output_type="np").images
    assert np.abs(model.predict([207, 3], count=2) - 255 * theirs).max() <= 1 and theirs.std() > 0.02
    flags = ["--init-from", folder, "--data", digits, "--steps", 1, "--batch-size", 8, "--sampling-steps", 2]
    succeed(cli("groupdiff", "train", *flags, "--depth", 3, "--out", "run"))
    assert rk.load("run").denoiser.t_embedder.shift == 1


def test_another_noise_process_is_refused(tmp_path):
    save_pipeline(tmp_path / "dit", beta_schedule="scaled_linear")
    done = cli("groupdiff", "import", tmp_path / "dit", "--out", tmp_path / "model")
    assert done.status == 2 and "scheduler_config.json: its beta_schedule is 'scaled_linear'" in done.err


@pytest.mark.slow
def test_a_pipeline_is_pushed_with_its_own_files_alone(hub, digits, tmp_path):
    succeed(train_small_groupdiff(digits, "run"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    succeed(cli("groupdiff", "export", "run", "--format", "diffusers", "--out", "out", "--push", "me/digits"))
    assert contents("out").keys() - hub.files["me/digits"].keys() == {"notes.txt", ".researchkit.json"}
