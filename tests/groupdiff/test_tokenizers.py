import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from researchkit.core.errors import UserError
from researchkit.groupdiff.model.tokenizers import SequenceTokenizer, open_tokenizer

WEIGHTS = "diffusion_pytorch_model.safetensors"
BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
BLOCKS |= {"norm_num_groups": 4, "layers_per_block": 1}
KL = BLOCKS | {"block_out_channels": [8, 8]}
TINY = {f"{half}_block_out_channels": [8] * 3 for half in ("encoder", "decoder")}
TINY |= {f"num_{half}_blocks": [1] * 3 for half in ("encoder", "decoder")}
DC = {"block_types": "ResBlock", "block_out_channels": [8, 8], "layers_per_block": [1, 1]}
DC = {f"{half}_{name}": value for name, value in DC.items() for half in ("encoder", "decoder")}
MEANS, STDS = [0.1, 0.2, 0.3, 0.4], [1.0, 2.0, 3.0, 4.0]
MEAN, STD = torch.tensor(MEANS).view(4, 1, 1), torch.tensor(STDS).view(4, 1, 1)
IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1


def saved(folder, kind="AutoencoderKL", config=KL, seed=0, **options):
    import diffusers

    torch.manual_seed(seed)
    model = getattr(diffusers, kind)(**config).eval().requires_grad_(False)
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize(
    ("kind", "config", "shift", "factor"),
    [
        ("AutoencoderKL", KL, 0, 0.18215),
        ("AutoencoderKL", KL | {"scaling_factor": 1.5, "shift_factor": 0.06}, 0.06, 1.5),
        (
            "AutoencoderKL",
            KL | {"scaling_factor": 0.5, "latents_mean": MEANS, "latents_std": STDS},
            MEAN,
            0.5 / STD,
        ),
        ("AsymmetricAutoencoderKL", {"down_block_out_channels": [8], "up_block_out_channels": [32]}, 0, 0.18215),
        ("VQModel", KL | {"latent_channels": 5, "scaling_factor": 2.0}, 0, 2.0),
        ("AutoencoderTiny", TINY, 0, 1.0),
        ("AutoencoderDC", DC | {"latent_channels": 4, "scaling_factor": 0.4}, 0, 0.4),
    ],
)
def test_autoencoders_agree_with_diffusers(tmp_path, kind, config, shift, factor):
    model = saved(tmp_path, kind, config | ({"norm_num_groups": 4} if kind.startswith("Asym") else {}))
    tokenizer, output = open_tokenizer(str(tmp_path)), model.encode(IMAGES)
    raw = output.latent_dist.mode() if "KL" in kind else output[0]
    mean, std = tokenizer.encode(IMAGES)
    assert_close(mean, (raw - shift) * factor)
    assert_close(std, output.latent_dist.std * factor if "KL" in kind else torch.zeros_like(raw))
    assert_close(tokenizer.decode(mean), model.decode(raw).sample, atol=1e-4, rtol=1e-4)
    assert (tokenizer.latent_shape(16), tokenizer.stochastic) == (raw.shape[1:], "KL" in kind)
    assert not tokenizer.training and not mean.requires_grad


def test_an_autoencoder_of_one_frame_clips(tmp_path):
    config = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]}
    model = saved(tmp_path, "AutoencoderKLQwenImage", config | {"latents_mean": MEANS, "latents_std": STDS})
    tokenizer, raw = open_tokenizer(str(tmp_path)), model.encode(IMAGES[:, :, None]).latent_dist.mean
    mean, _ = tokenizer.encode(IMAGES)
    assert_close(mean, (raw[:, :, 0] - MEAN) / STD)
    assert_close(tokenizer.decode(mean), model.decode(raw).sample[:, :, 0], atol=1e-4, rtol=1e-4)


def test_an_autoencoder_with_batch_statistics(tmp_path):
    model = saved(tmp_path, "AutoencoderKLFlux2", KL | {"latent_channels": 2})
    model.bn.running_mean.normal_(), model.bn.running_var.uniform_(1, 2)
    model.save_pretrained(tmp_path)
    tokenizer, raw = open_tokenizer(str(tmp_path)), model.encode(IMAGES).latent_dist.mean
    mean, _ = tokenizer.encode(IMAGES)
    assert_close(mean, model.bn(raw.view(2, 2, 4, 2, 4, 2).permute(0, 1, 3, 5, 2, 4).reshape(2, 8, 4, 4)))
    assert_close(tokenizer.decode(mean), model.decode(raw).sample, atol=1e-4, rtol=1e-4)


def test_fingerprints_follow_contents_not_places(tmp_path):
    saved(tmp_path / "a")
    saved(tmp_path / "pipeline" / "vae")
    saved(tmp_path / "bin", safe_serialization=False)
    saved(tmp_path / "weights", seed=1)
    saved(tmp_path / "config", config=KL | {"act_fn": "relu"})
    first = open_tokenizer(str(tmp_path / "a"))
    assert {open_tokenizer(str(tmp_path / name)).fingerprint() for name in ("pipeline", "bin")} == {
        first.fingerprint()
    }
    others = [open_tokenizer(str(tmp_path / name)) for name in ("weights", "config")]
    others += [open_tokenizer(first.name, scale=2), open_tokenizer(first.name, 1), SequenceTokenizer(first, 16)]
    assert len({tokenizer.fingerprint() for tokenizer in [first, *others]}) == 6


def test_grey_images_and_a_given_scale(tmp_path):
    model, grey = saved(tmp_path), IMAGES[:, :1]
    state = torch.get_rng_state()
    tokenizer = open_tokenizer(str(tmp_path), image_channels=1, scale=3)
    assert torch.equal(torch.get_rng_state(), state)
    mean, _ = tokenizer.encode(grey)
    assert_close(mean, 3 * model.encode(grey.repeat(1, 3, 1, 1)).latent_dist.mean)
    assert_close(tokenizer.decode(mean), model.decode(mean / 3).sample.mean(1, keepdim=True))


def test_pixels_as_a_sequence():
    tokenizer = SequenceTokenizer(open_tokenizer("pixels"), 16)
    mean, std = tokenizer.encode(IMAGES)
    assert torch.equal(mean[:, :, 16:32], IMAGES[:, :, 1]) and not std.any()
    assert torch.equal(tokenizer.decode(mean), IMAGES)


def rename_class(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"_class_name": "UNet2DModel"}))


def pickle_an_object(folder):
    weights = load_file(folder / WEIGHTS)
    torch.save(weights | {"extra": os.path.join}, folder / "diffusion_pytorch_model.bin")
    (folder / WEIGHTS).unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "config.json").unlink(), "no diffusers config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "download the model again"),
        (lambda folder: (folder / WEIGHTS).unlink(), "download the model again"),
        (lambda folder: os.truncate(folder / WEIGHTS, 5000), "download the model again"),
        (lambda folder: save_file({"other": torch.zeros(1)}, folder / WEIGHTS), r"lack \d+ tensors"),
        (pickle_an_object, "download the model again"),
        (rename_class, "UNet2DModel"),
        (lambda folder: saved(folder, config=KL | {"in_channels": 1, "out_channels": 1}), "1-channel"),
    ],
)
def test_unusable_models_are_named(tmp_path, damage, message):
    saved(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(UserError, match=message) as caught:
        open_tokenizer(str(tmp_path / "model"))
    assert str(tmp_path / "model") in str(caught.value) and "\n" not in str(caught.value)


def test_bad_settings():
    with pytest.raises(UserError, match="did you mean 'sdvae'"):
        open_tokenizer("sd-vae")
    with pytest.raises(UserError, match="positive"):
        open_tokenizer("pixels", scale=0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub on this machine, which serves the folder `hub.files` until `hub.down` is set."""
    from huggingface_hub import constants

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests += 1
            path = server.files / self.path.partition("/resolve/")[2].partition("/")[2]
            body = path.read_bytes() if path.is_file() else b""
            self.send_response(503 if server.down else 200 if body else 404)
            headers = {
                "Content-Length": len(body),
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": "a" * 40,
            }
            for name, value in (
                headers | ({} if body or server.down else {"X-Error-Code": "EntryNotFound"})
            ).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.down, server.requests = tmp_path / "served", False, 0
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_pipeline_downloads_and_then_opens_without_the_hub(hub):
    model = saved(hub.files / "vae")
    online = open_tokenizer("owner/pipeline")
    assert_close(online.encode(IMAGES)[0], model.encode(IMAGES).latent_dist.mean * 0.18215)
    hub.down, hub.requests = True, 0
    assert open_tokenizer("owner/pipeline").fingerprint() == online.fingerprint()
    assert hub.requests == 1


@pytest.mark.parametrize("down", [False, True])
def test_a_failed_download_is_explained_without_retries(hub, down):
    hub.down = down
    with pytest.raises(UserError, match="stabilityai/sd-vae-ft-mse.*the network.*hf download"):
        open_tokenizer("sdvae")
    assert 1 <= hub.requests <= 3


@pytest.mark.slow
def test_the_real_sd_vae_matches_diffusers_and_restores_a_photo(unavailable):
    from diffusers import AutoencoderKL
    from sklearn.datasets import load_sample_image

    try:
        tokenizer = open_tokenizer("sdvae")
    except UserError as error:
        unavailable(str(error))
    photo = torch.tensor(load_sample_image("flower.jpg")[100:228, 250:378]).permute(2, 0, 1)[None] / 127.5 - 1
    mean, std = tokenizer.encode(photo)
    with torch.no_grad():
        posterior = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").encode(photo).latent_dist
    assert_close((mean, std), (0.18215 * posterior.mean, 0.18215 * posterior.std), rtol=1e-5, atol=1e-5)
    psnr = 10 * torch.log10(4 / (tokenizer.decode(mean) - photo).square().mean())
    assert mean.shape == (1, 4, 16, 16) and 0.5 < mean.std() < 1.5 and psnr > 22
