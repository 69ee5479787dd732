"""CROG's own config files, and CLIP's real weights."""

import json
import shutil

import pytest
import torch
import yaml
from support import cli, column, spawn, succeed
from torch.testing import assert_close

import researchkit as rk
from researchkit.core.errors import UserError
from researchkit.grasp.model.encoders import tokenize
from researchkit.grasp.original.weights import CLIP_FILE, CLIP_WEIGHTS
from researchkit.grasp.tabletop import write_tabletops
from researchkit.layers.pretrained import fetch_weights

CONFIG = """
DATA:
  dataset: OCID-VLG
  root_path: ./datasets/OCID-VLG
  train_split: train
  val_split: val
  val_lmdb: datasets/refcoco/val.lmdb
  mask_root: datasets/refcoco/masks
TRAIN:
  version: {version}
  clip_pretrain: pretrain/RN50.pt
  input_size: 416
  word_len: 20
  word_dim: 1024
  vis_dim: 512
  fpn_in: [512, 1024, 1024]
  fpn_out: [256, 512, 1024]
  sync_bn: True
  num_layers: 3
  num_head: 8
  dim_ffn: 2048
  dropout: 0.1
  intermediate: False
  workers: 2
  workers_val: 2
  epochs: 50
  milestones: [35]
  start_epoch: 0
  batch_size: 24  # for the machine
  batch_size_val: 24
  base_lr: 0.0001
  lr_decay: 0.1
  lr_multi: 0.1
  weight_decay: 0.
  max_norm: 0.
  manual_seed: 0
  print_freq: 100
  exp_name: CROG_R50
  output_folder: exp/{version}
  save_freq: 1
  weight:
  resume: {resume}
  evaluate: True
  use_contrastive: {decoder}
  use_pretrained_clip: {clip}
  use_grasp_masks: {grasps}
Distributed:
  dist_url: tcp://localhost:3681
  dist_backend: 'nccl'
  multiprocessing_distributed: True
  world_size: 1
  rank: 0
TEST:
  test_split: val-test
  test_lmdb: datasets/refcoco/test.lmdb
  visualize: False
"""
USUAL = {"version": "multiple", "resume": "", "decoder": True, "clip": True, "grasps": True}
VARIANTS = [
    ({}, {"ocid_version": "multiple", "batch_size": 24, "epochs": 50, "max_tokens": 20, "decoder_layers": 3}),
    ({"version": "unique"}, {"ocid_version": "unique"}),
    ({"version": "novel-instances"}, {"ocid_version": "novel-instances"}),
    ({"decoder": False}, {"decoder_layers": 0}),
    ({"clip": False}, {"pretrained": False}),
    ({"grasps": False}, {"outputs": "mask"}),
]


@pytest.fixture
def translated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def translate(changes, *before, after=()):
        (tmp_path / "crog.yaml").write_text(CONFIG.format(**USUAL | changes))
        return cli("grasp", "translate", *before, "--", "--config", "crog.yaml", *after)

    return translate


@pytest.mark.parametrize(("changes", "expected"), VARIANTS)
def test_a_published_config_translates_unedited(translated, tmp_path, changes, expected):
    found = translated(changes, "--json").json()
    assert expected.items() <= found["config"].items() and "init_from" not in found["config"]
    assert found["config"]["data"] == [str(tmp_path / "datasets/OCID-VLG")] and "root_path" not in found["notes"]
    assert {"dataset", "weight", "save_freq", "test_split", "visualize"} <= set(found["no_effect"])


def test_a_missing_checkpoint_names_the_way_to_start_afresh(translated):
    resumed = {"resume": "exp/multiple/CROG_R50/last_model.pth"}
    found = translated(resumed, "--json").json()
    assert "--opts TRAIN.resume none" in found["notes"]["resume"] and "last_model.pth" in found["commands"][0]
    assert (
        "init_from" not in translated(resumed, "--json", after=("--opts", "TRAIN.resume", "none")).json()["config"]
    )


def test_the_config_of_another_network_is_refused_in_one_sentence(tmp_path):
    (file := tmp_path / "ssg.yaml").write_text("MODEL: {num_protos: 32, anchor_strides: [8, 16], backbone: resnet}")
    done = cli("grasp", "translate", "--", "--config", file)
    assert done.status == 2 and "SSG" in done.err and done.err.count("\n") == 1


@pytest.fixture(scope="module")
def clip_file(unavailable):
    try:
        return fetch_weights(f"{CLIP_WEIGHTS}/{CLIP_FILE}").file
    except UserError as error:
        unavailable(str(error))


def write_ocid_vlg(root, version, scratch):
    """Generated tabletops in OCID-VLG's layout."""
    from PIL import Image

    photos = sorted(write_tabletops(scratch, scenes=6, objects=1, size=(64, 64)).glob("????.png"))
    for folder in ("seq/rgb", "seq/seg_mask_instances_combi", f"refer/{version}"):
        (root / folder).mkdir(parents=True)
    for split, some in {"train": photos[:4], "val": photos[4:5], "test": photos[5:]}.items():
        for photo in some:
            shutil.copy(photo, root / "seq/rgb")
            mask = Image.new("L", (64, 64))
            mask.paste(3, (20, 20, 44, 44))
            mask.save(root / "seq/seg_mask_instances_combi" / photo.name)
        common = {"question": "the tool", "target": "tool", "answer": 3, "box": [20, 20, 24, 24], "program": []}
        common["grasps"] = [[[20, 28], [20, 36], [44, 36], [44, 28]]]
        rows = [common | {"image_filename": f"seq,{one.name}", "question_index": int(one.stem)} for one in some]
        (root / f"refer/{version}/{split}_expressions.json").write_text(json.dumps({"data": rows}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "flags"), [(changes, ()) for changes, _ in VARIANTS] + [({}, ("--reference",))]
)
def test_a_published_config_trains(translated, clip_file, tmp_path, changes, flags):
    write_ocid_vlg(tmp_path / "datasets/OCID-VLG", (USUAL | changes)["version"], tmp_path / "made")
    (tmp_path / "new.yaml").write_text(printed := succeed(translated(changes, *flags)).out)
    brief = ("--steps", 2, "--batch-size", 2, "--image-size", 64, "--log-every", 1, "--workers", 0)
    succeed(cli("grasp", "train", "--config", "new.yaml", *brief))
    assert list(column(run := yaml.safe_load(printed)["out"], "loss")) == [1, 2]
    shutil.rmtree(run)  # two gigabytes


@pytest.mark.slow
@pytest.mark.parametrize("way", ["preset", "import", "init-from"])
def test_clips_real_weights_match_open_clip(clip_file, tmp_path, way):
    import open_clip

    data = write_tabletops(tmp_path / "data", scenes=12, objects=1, size=(64, 64))
    if way == "import":
        command = ("import", CLIP_WEIGHTS)
    else:
        start = ("--init-from", CLIP_WEIGHTS) if way == "init-from" else ("--preset", "crog")
        command = ("train", *start, "--data", data, "--steps", 0, "--batch-size", 2, "--max-val-batches", 0)
    succeed(cli("grasp", *command, "--out", tmp_path / "model"))
    ours = rk.load(tmp_path / "model").backbone
    theirs = open_clip.create_model("RN50-quickgelu", pretrained=str(clip_file)).eval()

    sentences = ["Grab the RED screwdriver!", "the mug's handle, left of the café bowl"]
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    stages = {}
    for name in ("layer2", "layer3", "layer4"):
        getattr(theirs.visual, name).register_forward_hook(lambda _, __, out, name=name: stages.update({name: out}))
    with torch.no_grad():
        expected = theirs.encode_text(open_clip.get_tokenizer("RN50")(sentences))
        assert_close(ours(tokenize(sentences, 17))[1], expected, rtol=1e-5, atol=1e-5)
        theirs.encode_image(images)
        c3, c4, _ = ours.visual(images)
        found = {"layer2": c3, "layer3": c4, "layer4": ours.visual.layer4(c4)}
    assert_close(found, stages, rtol=1e-5, atol=1e-5)
    pooling = theirs.visual.attnpool.state_dict()  # CROG uses these weights on the whole grid
    assert_close({key: ours.visual.attnpool.state_dict()[key] for key in pooling}, dict(pooling), rtol=0, atol=0)
    shutil.rmtree(tmp_path / "model")


@pytest.mark.slow
def test_twenty_steps_from_clip_lower_the_loss(clip_file, shared, tmp_path):
    flags = ("--preset", "crog", "--data", shared / "data/grasp/grasp_tools", "--out", tmp_path, "--steps", 20)
    flags += ("--batch-size", 4, "--log-every", 1, "--max-val-batches", 0)
    succeed(spawn("grasp", "train", *flags, timeout=3600))  # in a process of its own, since malloc keeps its 11 GB
    losses = list(column(tmp_path, "loss").values())
    print(f"losses: {[round(loss, 2) for loss in losses]}")
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
