"""An exported model gives our features in transformers 4.57 and 5, in LLaVA, and in timm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import cli, succeed
from torch.testing import assert_close

import researchkit as rk
from researchkit.encoder.model.network import ViT, ViTConfig
from researchkit.encoder.model.transformers_model import OVEncoderConfig, OVEncoderModel
from researchkit.encoder.timm_models import load_timm_model

IMAGES = torch.randn(2, 3, 28, 42, generator=torch.Generator().manual_seed(0))
PINNED = "transformers==4.57.3", "huggingface-hub==0.36.2", "tokenizers==0.22.2"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model in which every setting that its weights cannot show is unusual, and matters."""
    folder = tmp_path_factory.mktemp("exported")
    flags = "--synthetic image --batch-size 8 --eval-every 0 --steps 2 --lr 0.05 --warmup-steps 0"
    flags += " --grey --rope reference --rope-theta 50"
    succeed(cli("encoder", "train", *flags.split(), "--out", folder / "run"))
    succeed(cli("encoder", "export", folder / "run", "--out", folder / "onevision"))
    return folder / "onevision"


@pytest.fixture(scope="module")
def old_transformers(tmp_path_factory, unavailable):
    """A folder with the original's transformers, to put ahead of ours. All else, torch included, is shared."""
    folder = tmp_path_factory.mktemp("packages")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *PINNED]
    done = subprocess.run([*command, "--retries", "1"], capture_output=True, text=True, timeout=600)
    if done.returncode:
        unavailable(f"cannot install {PINNED[0]}: {done.stderr[-300:]}")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("version", ["4.57.3", "5."])
def test_an_export_is_a_vision_tower(exported, version, request, tmp_path):
    torch.manual_seed(0)
    given = {"pixel_values": IMAGES, "patch_positions": torch.randint(16, (2, 6, 3))}
    picture = torch.randint(256, (28, 28, 3), dtype=torch.uint8)
    save_file(given | {"picture": picture}, inputs := tmp_path / "inputs")
    ahead = request.getfixturevalue("old_transformers") if version == "4.57.3" else ""
    env = os.environ | {"PYTHONPATH": str(ahead), "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    env["HF_MODULES_CACHE"] = str(tmp_path / "modules")
    command = [sys.executable, Path(__file__).with_name("load_export.py"), exported, inputs, "out", version]
    subprocess.run(command, check=True, env=env, cwd=tmp_path, timeout=600)

    found, ours, maps = load_file(tmp_path / "out"), rk.load(exported), []
    expected = ours.network(**given, output_hidden_states=True)
    expected.pooler_output.square().sum().backward()
    ours.network(**given, maps=maps)
    assert found["sizes"].tolist() == [64, 28, 14] and found["calls"] == 2
    assert_close(found["states"], torch.stack(expected.hidden_states))
    assert_close([found["pooled"], found["saved again"]], [expected.pooler_output] * 2)
    assert_close([found["maps"], found["maps by config"]], [torch.stack(maps)] * 2)
    assert_close(found["gradients"], torch.cat([parameter.grad.ravel() for parameter in ours.parameters()]))
    assert torch.cosine_similarity(found["half"], expected.pooler_output).min() > 0.999
    assert torch.cosine_similarity(found["picture"], torch.tensor(ours.predict(picture.numpy()))) > 0.9999


def test_the_entry_file_imports_all_exported_code_itself(exported):
    imported = re.findall(r"^from \.(\w+) import", (exported / "transformers_model.py").read_text(), re.M)
    assert {*imported, "transformers_model"} == {path.stem for path in exported.glob("*.py")}


def test_attention_maps_are_those_of_torchs_own_attention():
    """At position 0 nothing is rotated, so a block's attention is `MultiheadAttention` with its weights."""
    torch.manual_seed(0)
    settings = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    model = OVEncoderModel(OVEncoderConfig(**settings, attn_implementation="flash_attention_2"))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    output = model(IMAGES, None, torch.zeros(2, 6, 3), output_hidden_states=True, output_attentions=True)
    blocks = model.network.encoder["layers"]
    for block, state, found in zip(blocks, output.hidden_states[:-1], output.attentions, strict=True):
        judge, own = torch.nn.MultiheadAttention(64, 2, batch_first=True), block.self_attn
        judge.in_proj_weight.data = torch.cat([own.q_proj.weight, own.k_proj.weight, own.v_proj.weight])
        judge.in_proj_bias.data = torch.cat([own.q_proj.bias, own.k_proj.bias, own.v_proj.bias])
        assert_close(found, judge(*[block.layer_norm1(state)] * 3, average_attn_weights=False)[1])
    plain, mapped = (model(IMAGES, output_attentions=asked).last_hidden_state for asked in (False, True))
    assert_close(mapped, plain, atol=1e-4, rtol=1e-4)


def create(file, **settings):
    return timm.create_model("ov_encoder_tiny", checkpoint_path=str(file), **settings)


def test_timm_obeys_the_folder_and_then_its_own_checkpoint(exported, tmp_path):
    expected = rk.load(exported).network(IMAGES).pooler_output
    torch.save({"state_dict": load_timm_model(exported).state_dict()}, tuned := tmp_path / "last.pth.tar")
    for file in (exported / "model.safetensors", exported.parent / "run/model/model.safetensors", tuned):
        assert_close(create(file)(IMAGES), expected)
        with pytest.raises(rk.UserError, match="trained with rope='reference', not 'rotation'"):
            create(file, rope="rotation")
        with pytest.raises(rk.UserError, match="trained with num_attention_heads=2, not 1"):
            create(file, num_attention_heads=1)


def test_timm_refuses_weights_without_their_folder_until_it_is_told(exported, tmp_path):
    file = shutil.copy(exported / "model.safetensors", tmp_path)
    for settings in ({}, {"rope": "reference"}):
        with pytest.raises(rk.UserError, match="which rotary layout"):
            create(file, **settings)
    with pytest.raises(rk.UserError, match="which rotary layout"):
        timm.create_model("ov_encoder_tiny", pretrained=True, pretrained_cfg_overlay={"file": file})
    told = create(file, rope="reference", grey=True, rope_theta=50)
    assert_close(told(IMAGES), rk.load(exported).network(IMAGES).pooler_output)


def test_timm_gives_an_imported_model_its_layout_and_its_size(tmp_path):
    theirs = ViT(ViTConfig(64, 3, 2, 256, rope="reference"))
    torch.save(theirs.state_dict(), tmp_path / "backbone.pt")
    flags = "--num-attention-heads", 2, "--image-size", 56, "--out", tmp_path / "model"
    succeed(cli("encoder", "import", tmp_path / "backbone.pt", *flags))
    model = create(tmp_path / "model/model.safetensors")
    assert torch.equal(model(IMAGES), theirs(IMAGES).pooler_output)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 56, 56)
    assert timm.create_model("ov_encoder_tiny").pretrained_cfg["input_size"] == (3, 28, 28)
