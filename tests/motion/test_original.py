"""FloodDiffusion 2's configs, data and checkpoints, as generated files of their published layout."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from small_models import save_umt5_file
from support import cli, column, succeed

import researchkit as rk
from researchkit.core.config import resolve_config
from researchkit.engine.runtime.distributed import World
from researchkit.motion.config import PRESETS, MotionConfig
from researchkit.motion.data.store import open_data
from researchkit.motion.model.network import Denoiser

CONFIG = """
exp_name: %(name)s
save_dir: ${dirs.outputs}
seed: 1234
train: true
debug: false
resume_ckpt: null
test_ckpt: ${dirs.checkpoints}/%(name)s/model.ckpt
val_repeat: 1
representation: %(representation)s
resume_complete_pending_ema: false
logger:
  wandb:
    wandb_key: ${oc.env:WANDB_API_KEY,null}
    project: flood
    entity: ${oc.env:WANDB_ENTITY,null}
trainer:
  max_steps: %(steps)s
  precision: bf16-mixed
  accelerator: gpu
  devices: 1
  num_nodes: 1
  log_every_n_steps: 100
validation: {validation_steps: 5000, test_steps: 5000, save_every_n_steps: 5000, save_top_k: 100}
test_setting:
  render: true
  %(folder_name)s: {compare_folders: [real], compare_names: [Real]}
metrics:
  t2m:
    evaluate_text: true
    diversity_times: 300
    fid_target: original
    metric_mean_path: ${dirs.deps}/t2m/meta/mean.npy
    textencoder: {ckpt: "${dirs.deps}/t2m/text_encoder.pt", params: {hidden_size: 512}}
data:
  target: datasets.humanml3d.HumanML3DDataset
  val_target: ${data.target}
  test_target: ${data.target}
  collate_fn: datasets.humanml3d.collate_fn
  train_meta_paths:
    - path: ${dirs.raw_data}/%(folder)s/train.txt
      name: %(folder_name)s
  val_meta_paths:
    - path: ${dirs.raw_data}/%(folder)s/%(scored)s
      name: %(folder_name)s
  test_meta_paths:
    - path: ${dirs.raw_data}/%(folder)s/test_min.txt
      name: %(folder_name)s
  train_bs: 128
  val_bs: 32
  test_bs: 16
  num_workers: 8
  feature_path: %(features)s
  text_path: texts
  token_path: null
  min_length: %(shortest)s
  max_length: %(longest)s
  window_length: ${data.max_length}
  feature_fps: %(fps)s
  token_fps: 5
  stream_mode: false
  random_length: 0
model:
  target: %(model)s
  ema_decay: 0.99
  params:
    %(path_keys)s
    input_dim: %(channels)s
    hidden_dim: 1024
    ffn_dim: 2048
    freq_dim: 256
    num_heads: 8
    num_layers: 8
    attn_type: partial
    prediction_type: vel
    time_embedding_scale: 1.0
    rope_channel_split: [1, 0, 0]
    spatial_shape: [1, 1]
    mean_path: ${dirs.raw_data}/%(folder)s/Mean.npy
    std_path: ${dirs.raw_data}/%(folder)s/Std.npy
    input_keys: {feature: feature, text: text}
    loss_W: ${dirs.checkpoints}/%(name)s/assets/W.npy
    loss_w_coefficient: 1.0
    loss_W_require_trace_normalized: false
    schedule_config:
      noise_type: linear
      chunk_size: 30
      steps: 30
      random_epsilon: 0.05
      train_n_windows: 8
      sigma_type: zero
      sigma_scale: 1.0
      content_len: null
      t_max_tail: true
      extra_len: 0
      exp_max: 5.0
      T: 1000
      beta_start: 1e-4
      beta_end: 0.02
    text_config:
      len: 512
      dim: 4096
      t5_size: xxl
      drop_out: 0.1
      cache_encoded: true
      cross_rope: false
      checkpoint_path: ${dirs.deps}/t5_umt5-xxl-enc-bf16/models_t5_umt5-xxl-enc-bf16.pth
      tokenizer_path: ${dirs.deps}/t5_umt5-xxl-enc-bf16/google/umt5-xxl
    cfg_config: {text_scale: %(guidance)s, null_scale: %(null)s}
fk_matrix:
  recipe: %(recipe)s
optimizer:
  target: AdamW
  params: {lr: 2e-4, betas: [0.9, 0.99], eps: 1.0e-8, weight_decay: 0.0}
lr_scheduler:
  target: torch.optim.lr_scheduler.CosineAnnealingLR
  params: {T_max: "${trainer.max_steps}", eta_min: 1e-6}
lr_cycle_restart: {restart_at_step: null, cycle_steps: null, base_lr: null, eta_min: null}
"""
PATH_KEYS = "representation: {representation}\n    root_dim: 3\n    root_mean_path: null\n    root_std_path: null"
HUMANML = {"folder": "HumanML3D", "features": "new_joint_vecs", "scored": "test.txt", "channels": 263, "fps": 20}
HUMANML |= {"representation": "humanml3d263", "steps": 100_000, "shortest": 40, "longest": 200}
SEED = {"folder": "SEED/MEI138", "features": "new_joint_vecs_uni", "scored": "test_content.txt", "channels": 138}
SEED |= {"representation": "mei138", "steps": 300_000, "shortest": 60, "longest": 300, "fps": 30}
RUNS = {
    "humanml3d": HUMANML | {"guidance": 4, "recipe": "hml263_pos64norm_rest1"},
    "humanml3d-path": HUMANML | {"guidance": 3, "recipe": "hml263_path260"},
    "seed": SEED | {"guidance": 2, "recipe": "seed138_mesh"},
    "seed-path": SEED | {"guidance": 2, "recipe": "seed138_path135"},
}
SMALL = shlex.split("--width 16 --mlp-width 16 --heads 2 --depth 1 --batch-size 2 --workers 0 --preview-clips 0")
KEY = "k3y-of-mine"


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """Work in an empty folder, as the original's users work in its checkout."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_API_KEY", "WANDB_ENTITY"):
        monkeypatch.delenv(name, raising=False)


def config_text(name):
    run, follows = RUNS[name], name.endswith("path")
    more = {"name": name, "folder_name": run["folder"].partition("/")[0], "null": 1 - run["guidance"]}
    more["model"] = "models.df_path.PathModel" if follows else "models.df.Model"
    return CONFIG % (run | more | {"path_keys": PATH_KEYS.format(**run) if follows else ""})


def write(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else np.save(path, content)
    return path


def write_data(run, frames=64):
    """Clips 0 to 5 train, 6 to 8 are scored, and two of those are drawn."""
    folder, rng = Path("data", run["folder"]), np.random.default_rng(0)
    for number in range(9):
        write(folder / run["features"] / f"{number}.npy", rng.normal(size=(frames, run["channels"])) / 10)
        write(folder / "texts" / f"{number}.txt", "a person walks#a/DET person/NOUN walk/VERB#0.0#0.0")
    for name, numbers in {"train.txt": "012345", run["scored"]: "678", "test_min.txt": "67"}.items():
        write(folder / name, "\n".join(numbers))
    write(folder / "Mean.npy", np.zeros(run["channels"]))
    write(folder / "Std.npy", np.full(run["channels"], 0.125))
    return folder


def translate(name, *overrides, flags=(), folder="configs"):
    file = write(f"{folder}/{name}.yaml", config_text(name))
    return cli("motion", "translate", "--json", *flags, "--", "--config", file, "--override", *overrides)


@pytest.mark.parametrize("name", RUNS)
def test_each_published_config_is_its_preset(name, tmp_path):
    found, run = translate(name).json()["config"], RUNS[name]
    folder, encoder = tmp_path / "data" / run["folder"], tmp_path / "deps/t5_umt5-xxl-enc-bf16"
    assert (found["data"], found["val_data"]) == ([f"{folder}/train.txt"], [f"{folder}/{run['scored']}"])
    assert found["text_encoder"] == f"{encoder}/models_t5_umt5-xxl-enc-bf16.pth"
    assert found["text_tokenizer"] == f"{encoder}/google/umt5-xxl"
    assert (found["out"], found["wandb"]) == (f"{tmp_path}/outputs/{name}", False)
    assert (found["batch_size"], found["lr"], found["steps"]) == (128, 2e-4, run["steps"])
    theirs, preset = (resolve_config(MotionConfig, PRESETS, None, one) for one in (found, {"preset": name}))
    differing = {change.split()[0] for change in theirs.differences(preset.to_dict())}
    found_unasked = {"representation", "fps", "captions", "feature_folder", "schedule_steps"}
    own_files = {"text_encoder", "text_tokenizer", *["loss_matrix"] * name.startswith("seed")}
    assert differing - found_unasked == own_files
    assert (theirs.guidance, preset.text_encoder) == (preset.guidance, "google/umt5-xxl")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_each_published_config_trains_and_exports_with_its_text_encoder(name):
    run = RUNS[name]
    write_data(run)
    save_umt5_file(Path("deps/t5_umt5-xxl-enc-bf16"))
    if name.startswith("seed"):
        write(f"checkpoints/{name}/assets/W.npy", np.eye(135 if name.endswith("path") else 138))
    found = translate(name, flags=["--reference"]).json()
    file = write("ours.yaml", yaml.safe_dump(found["config"]))
    succeed(cli("motion", "train", "--config", file, *SMALL, "--steps", 2, "--log-every", 1, "--precision", "fp32"))
    out = Path("outputs", name)
    assert len(column(out, "loss")) == 2 and np.isfinite(column(out, "val/loss")[2])
    path = np.zeros((2, run["channels"])) if name.endswith("path") else None
    expected = rk.load(out).predict("a person walks", 2 / run["fps"], path).features
    succeed(cli("motion", "export", out, "--out", "shared"))
    shutil.rmtree("deps")
    succeed(cli("motion", "export", "shared", "--out", "again"))
    np.testing.assert_array_equal(
        rk.load("again").predict("a person walks", 2 / run["fps"], path).features, expected
    )


def test_the_roots_come_from_one_paths_file(tmp_path):
    def roots(*overrides):
        found = translate("seed", *overrides, folder="mine").json()["config"]
        return found["out"].removesuffix("/seed"), found["data"][0].removesuffix("/SEED/MEI138/train.txt")

    write("mine/paths_default.yaml", "dirs: {outputs: /beside, raw_data: /beside}")
    assert roots() == ("/beside", "/beside")
    write("configs/paths_default.yaml", "dirs: {outputs: /default, raw_data: /default}")
    assert roots() == ("/default", "/default")
    write("configs/paths.yaml", "dirs: {outputs: /own}")
    assert roots() == ("/own", f"{tmp_path}/data")
    assert roots("dirs.outputs=/flag")[0] == "/flag"


def test_the_representations_must_agree():
    refused = translate("seed-path", "representation=humanml3d263")
    assert refused.status == 2 and "model.params.representation in configs/seed-path.yaml is mei138" in refused.err


def test_the_wandb_key_is_never_shown(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    outcomes = [translate("seed")]
    assert {"wandb": True, "wandb_entity": "lab"}.items() <= outcomes[0].json()["config"].items()
    typed = f"logger.wandb.wandb_key={KEY}"
    for words in (["seed=${oc.env:WANDB_API_KEY}"], [typed, "seed=${logger.wandb.wandb_key}"], [typed + "${no}"]):
        outcomes.append(translate("seed", *words))
    for words in ([typed], [f"--{typed}"], ["--config", "configs/seed.yaml", typed], ["--seed", 1, typed]):
        outcomes.append(cli("motion", "translate", "--", *words))
    assert [outcome.status for outcome in outcomes] == [0] + [2] * 7
    assert not any(KEY in outcome.out + outcome.err for outcome in outcomes)


def test_reference_restores_the_originals_clips_and_names_the_rest():
    folder = write_data(HUMANML)
    write(folder / "new_joint_vecs/0.npy", np.ones((201, 263)))
    write(folder / "texts/1.txt", "sits#sit/VERB#0.5#3.0")

    def spans(*flags):
        found = translate("humanml3d", flags=flags).json()
        split = open_data(resolve_config(MotionConfig, PRESETS, None, found["config"]), World()).splits["train"]
        named = [subject for subject in found["notes"] if subject.startswith("--reference cannot")]
        return [(entry.spans[0].start, entry.spans[0].frames) for entry in split.entries], " ".join(named)

    assert spans() == ([(0, 201), (10, 50), *[(0, 64)] * 4], "")
    clips, named = spans("--reference")
    assert clips == [(0, 64)] * 5 and "frame rate" in named and "statistics" not in named
    (folder / "Std.npy").unlink()
    assert "statistics" in spans("--reference")[1]


@pytest.mark.slow
def test_named_statistics_beat_the_folders(train):
    folder = write_data(SEED, 9)
    files = ("--mean-path", write("m.npy", np.full(138, 2.0)), "--std-path", write("s.npy", np.full(138, 3.0)))
    succeed(train(folder, "run", *files, "--steps", 0))
    assert rk.load("run").mean.eq(2).all() and rk.load("run").std.eq(3).all()
    assert "both" in train(folder, "other", *files[:2]).err


def test_seed_opens_as_it_is_unpacked():
    folder = write_data(SEED)

    def sizes(*flags):
        facts = cli("motion", "inspect", "--preset", "seed", "--val-share", 0, *flags, "--json").json()
        assert not facts["skipped"]
        return [facts[split] for split in ("train", "val", "test")]

    assert sizes("--data", "data/SEED") == [6, 0, 3]
    assert sizes("--data", folder / "train.txt", folder / "test_content.txt") == [6, 0, 3]
    write(folder / "val.txt", "5")
    lists = (folder / "test_min.txt", folder / "val.txt")
    assert sizes("--data", folder / "train.txt", "--val-data", *lists) == [5, 3, 0]
    refused = cli("motion", "inspect", "--data", write("elsewhere/train.txt", "0"))
    assert refused.status == 2 and "no new_joint_vecs/ beside it" in refused.err


def write_snapshot(name):
    """A published checkpoint as the hub's cache holds it: links to blobs that have no telling names."""
    channels, path = RUNS[name]["channels"], 3 * name.endswith("path")
    sizes = {"width": 16, "mlp_width": 8, "heads": 2, "depth": 1, "time_width": 4, "text_width": 8}
    network = Denoiser(channels=channels, path_channels=path, **sizes)
    state = {f"model.{key}": torch.randn_like(value) / 10 for key, value in network.state_dict().items()}
    state["model.patch_embedding.weight"] = state["model.patch_embedding.weight"][..., None, None, None]
    shadows = [value / 2 for value in state.values()]
    arrays = {"Mean": torch.rand(channels), "Std": torch.rand(channels) + 0.5, "W": 5 * torch.eye(channels - path)}
    for key in ("Mean", "Std"):
        state[key.lower()] = arrays[key][path:]
        state |= {f"position_{key.lower()}": arrays[key][:3]} if path else {}
    state["loss_matrix"] = (torch.eye(channels - path) + 3 * arrays["W"]) / 4

    config = yaml.safe_load(config_text(name))
    config["data"] |= {"min_length": 4, "max_length": 9}
    params = config["model"]["params"]
    params |= {"hidden_dim": 16, "ffn_dim": 8, "num_heads": 2, "num_layers": 1, "freq_dim": 4}
    params |= {"prediction_type": "x0", "loss_w_coefficient": 3, "cfg_config": {"text_scale": 5, "null_scale": -2}}
    params["schedule_config"] |= {"chunk_size": 2, "steps": 4}
    blobs = {"config.yaml": write("blobs/0", yaml.safe_dump(config)), "model.ckpt": Path("blobs/1")}
    torch.save({"state_dict": state, "ema_state": {"shadow_params": shadows}}, blobs["model.ckpt"])
    for number, (key, array) in enumerate(arrays.items(), start=2):
        blobs[f"assets/{key}.npy"] = write("blobs/new.npy", array.numpy()).rename(f"blobs/{number}")
    (folder := Path("snapshots/main/checkpoints", name)).joinpath("assets").mkdir(parents=True)
    for file, blob in blobs.items():
        (folder / file).symlink_to(blob.absolute())
    return folder / "model.ckpt", arrays


def imported(file, out, *flags):
    notes = cli("motion", "import", file, "--out", out, *flags, "--json").json()["notes"]
    return json.loads(Path(out, "config.json").read_text())["model"], "\n".join(notes)


@pytest.mark.parametrize("name", [pytest.param("humanml3d", marks=pytest.mark.slow), "seed-path"])
def test_import_reads_the_files_beside_a_checkpoint(name):
    file, arrays = write_snapshot(name)
    model, notes = imported(file, "a")
    stated = {"heads": 2, "band": 2, "sampling_steps": 4, "prediction": "x0", "guidance": 5, "window_length": 9}
    assert stated.items() <= model.items() and model["text_encoder"] == "google/umt5-xxl"
    assert "--null-scale -2" in notes and "taken as" not in notes and "differs" not in notes
    assert rk.load("a").mean.equal(arrays["Mean"]) and rk.load("a").std.equal(arrays["Std"])

    shutil.rmtree(file.parent / "assets")
    assert imported(file, "b", "--heads", 4, "--band", 3)[0].items() >= {"heads": 4, "band": 3}.items()
    for out in "ab":
        np.testing.assert_allclose(np.load(f"{out}/loss_matrix.npy"), arrays["W"])

    config = file.parent / "config.yaml"
    config.write_text(config.read_text().replace("hidden_dim: 16", "hidden_dim: 32"))
    refused = cli("motion", "import", file, "--out", "c")
    assert refused.status == 2 and "config.yaml gives width 32, but model.ckpt has 16" in refused.err
    config.unlink()
    assert "taken as: heads 8, band 30" in imported(file, "c")[1]


def test_an_imported_model_is_scored_on_seeds_test_list_and_keeps_its_text_layer():
    file, _ = write_snapshot("seed")
    folder = write_data(SEED, 5)
    encoder, _ = save_umt5_file(Path("deps/t5_umt5-xxl-enc-bf16"))
    assert "copy of models_t5" in imported(file, "model")[1]
    for data, split, samples in [("", "test", 3), ("test_content.txt", "test", 3), ("test_min.txt", "val", 2)]:
        facts = cli("motion", "eval", "model", "--data", folder / data, "--json").json()
        assert (facts["split"], facts["samples"]) == (split, samples)
        assert "not comparable with SEED's official scores" in facts["protocol"]
    assert "--max-length is 4" in cli("motion", "eval", "model", "--data", folder, "--max-length", 4).err

    imported(file, "by_name", "--text-encoder", "google/umt5-xxl")
    flags = ("--init-from", "by_name", "--text-encoder", encoder, "--steps", 0, "--preview-clips", 0)
    succeed(cli("motion", "train", "--data", folder, "--out", "tuned", *flags))
    before, after = (rk.load(path).network.text_embedding[0].weight for path in ("model", "tuned"))
    assert before.equal(after)


@pytest.mark.slow
def test_the_guides_two_commands_on_a_stand_in_hub(hub):
    folder = write_snapshot("humanml3d")[0].parent
    own = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
    names = ("humanml3d_fk_60k", "seed_fk_300k")
    hub.files["them/flood"] = {f"checkpoints/{name}/{file}": own[file] for name in names for file in own}
    assert "seed_fk_300k" in cli("motion", "import", "them/flood", "--out", "models/flood").err
    assert imported("them/flood/checkpoints/humanml3d_fk_60k", "models/flood")[0]["heads"] == 2
    encoder = ("--text-encoder", save_umt5_file(Path("t5"))[0])
    succeed(
        cli("motion", "predict", "models/flood", "--text", "a", "--seconds", 0.2, *encoder, "--out", "walk.mp4")
    )
    assert Path("walk.mp4").exists() and any(file.endswith("assets/W.npy") for file in hub.fetched)
    start = ("--init-from", "them/flood/checkpoints/humanml3d_fk_60k", "--steps", 0, "--preview-clips", 0)
    succeed(cli("motion", "train", "--data", write_data(HUMANML, 5), "--out", "tuned", *start, *encoder))
    assert rk.load("tuned").mean.equal(rk.load("models/flood").mean)
