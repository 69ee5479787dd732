"""The original's commands, video lists and checkpoints, as generated files of their published layout."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save, save_file
from support import cli, column, succeed

import researchkit as rk
from researchkit.core.config import resolve_config
from researchkit.encoder.config import PRESETS, EncoderConfig
from researchkit.encoder.data.listings import ReadOptions, list_data
from researchkit.encoder.data.prepare import index_file_for
from researchkit.encoder.model.network import ViT, ViTConfig
from researchkit.engine.feeds import Row

SECOND = "--image_size 448 --image_size_video 224 --lr 5e-5 --backward_passes_per_step 4 --num_frames 8"
THREE = "--list_datasets photos text clips --list_init_partial_fc_paths NULL NULL NULL --warmup_ratio 0.0001"
SCRIPTS = {
    "base": (8, "--model_name ov_encoder_base --list_batch_sizes 128 --lr 1e-3 --num_sampled_data 13000000000"),
    "large": (
        128,
        f"--model_name ov_encoder_large --embedding_size 1024 {SECOND} {THREE} --list_batch_sizes 16 8 16"
        " --num_sampled_data 320000000 --residual_ratio 0.5 --frame_sampling_ratio 0.4",
    ),
    "large on one machine": (
        8,
        f"--model_name ov_encoder_large {SECOND} --list_datasets photos clips --list_batch_sizes 10 10"
        " --warmup_ratio 0.001 --num_sampled_data 1280000000 --residual_ratio 0.1 --frame_sampling_ratio 0.8",
    ),
    "huge": (
        128,
        f"--model_name ov_encoder_huge --embedding_size 1280 {SECOND} {THREE} --list_batch_sizes 16 8 8"
        " --list_loss_weights 10 1 1 --num_sampled_data 1280000000",
    ),
}
SMALLER = "--hidden-size 32 --num-attention-heads 1 --num-hidden-layers 1 --intermediate-size 8"
SMALLER += " --image-size 28 --video-size 28 --tokens 8 --steps 2 --log-every 1 --workers 0"


def translated(command, *flags):
    return cli("encoder", "translate", "--json", *flags, "--", *command.split()).json()


@pytest.mark.parametrize("preset", ["base", "large", "huge"])
def test_a_preset_is_its_script(preset):
    processes, command = SCRIPTS[preset]
    script = resolve_config(EncoderConfig, PRESETS, None, translated(command, "--processes", processes)["config"])
    ours = resolve_config(EncoderConfig, PRESETS, None, {"preset": preset})
    assert ours.differences(script.to_dict()) == ["tokens was 2048 and is now None"] and ours.budget() == 2048
    assert (ours.samples, ours.batch_size) == (
        script.samples,
        {"base": 1024, "large": 20480, "huge": 16384}[preset],
    )


def test_reference_restores_or_says_that_it_cannot():
    command = "--must_num 128 --input_gray 1 --multi_frame_list 4 8 --finetune_backbone 0 --dali_is_training 0"
    found, corrected = translated(command, "--reference"), translated(command)
    config = resolve_config(EncoderConfig, PRESETS, None, found["config"])
    assert (config.schedule, config.leading_patches, config.frame_counts) == ("linear", 0, ())
    assert (config.grey, config.freeze_backbone, config.flip) == (False, False, True)
    assert (
        set(found["no_effect"]) == {word[2:] for word in command.split() if "--" in word}
        and not corrected["no_effect"]
    )
    assert "8 times" in str(found["notes"]) and "8 times" not in str(corrected["notes"])
    assert "takes effect" not in str(found["notes"]) and corrected["config"]["leading_patches"] == 128


def write_parts(folder, example):
    """Two lists of clips with ten labels and a pair of index files each. Returns their folder."""
    (folder / "lists").mkdir()
    clips = sorted(example.data.glob("train/*/*.mp4"))[::2]
    lines = []
    for number, clip in enumerate(clips):
        np.save(folder / f"{number}.k4096.visidx.npy", np.arange(16, dtype=np.int32))
        np.save(folder / f"{number}.k2048.visidx.npy", np.arange(1, 16, 2, dtype=np.int32))
        labels = " ".join(map(str, range(number, number + 10)))
        lines.append(f"{clip} {labels} {folder}/{number}.k4096.visidx.npy\n")
    for rank in range(2):
        (folder / f"lists/part_{rank:03d}").write_text("".join(lines[rank::2]))
    return folder / "lists", len(clips)


@pytest.mark.slow
@pytest.mark.parametrize("reference", [(), ("--reference",)], ids=["corrected", "reference"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_published_command_trains(script, reference, example, tmp_path):
    settings = translated(f"{SCRIPTS[script][1]} --output {tmp_path}/run", *reference)["config"]
    images = {"data": str(example.data / "train/*/*.png")}
    files = {
        "photos": images,
        "text": images | {"kind": "ocr"},
        "clips": {"data": str(write_parts(tmp_path, example)[0])},
    }
    for entry in settings.get("datasets", []):
        entry |= files[entry["name"]]
    (file := tmp_path / "new.yaml").write_text(
        yaml.safe_dump(settings | ({} if "datasets" in settings else images))
    )
    succeed(cli("encoder", "train", "--config", file, *SMALLER.split()))
    losses = column(tmp_path / "run", "loss")
    assert list(losses) == [1, 2] and np.isfinite(list(losses.values())).all()


def test_lists_without_a_suffix_are_read_named_globbed_or_as_their_folder(example, tmp_path):
    lists, count = write_parts(tmp_path, example)
    (lists / "README").write_text("Each line names a clip,\nsuch as a.mp4\nand then its labels.\n")
    for data in ([lists], [lists / "part_*"], [lists / "*"], sorted(lists.iterdir()), [lists, lists / "part_000"]):
        (listing,) = list_data(data, ReadOptions())
        assert sorted(listing.labels[:, 0]) == list(range(count)) and listing.labels.shape[1] == 10
    assert len(list_data([example.data / "val/*/*.png", lists / "part_*"], ReadOptions())) == 2
    (lists / "part_002").write_bytes(b"\0" * 9)
    refused = cli("encoder", "inspect", "--data", lists)
    assert refused.status == 2 and "part_002: the file is not plain text" in refused.err


def test_a_file_without_a_suffix_among_media_is_not_followed(example, tmp_path):
    shutil.copytree(example.data / "val", tmp_path, dirs_exist_ok=True)
    (tmp_path / "files").write_text("up/000.png\n")
    (tmp_path / "MD5SUMS").write_text(f"{'0' * 32}  up/000.png\n")
    for data in ([tmp_path], [tmp_path / "*"], [path for path in tmp_path.iterdir() if path.name != "files"]):
        assert [listing.index_files for listing in list_data(data, ReadOptions())] == [None]


def test_the_smaller_index_file_is_read_but_not_by_a_run_that_began_without(example, small, tmp_path):
    lists, _ = write_parts(tmp_path, example)

    def chosen(learn):
        return (learn.dls.train_ds.load(Row("videos/codec", 0))["positions"] @ [4, 2, 1]).tolist()

    same = {"config": small[1], "data": lists, "val_share": 0, "leading_patches": 0}
    assert chosen(rk.learner("encoder", **same)) == list(range(1, 16, 2))
    same["data"] = (lists / "part_000").rename(tmp_path / "clips.txt")
    before = chosen(rk.learner("encoder", out=tmp_path / "run", steps=1, reader_version=1, **same).run())
    assert chosen(rk.learner("encoder", out=tmp_path / "run", steps=2, **same).run()) == before
    assert before != list(range(1, 16, 2))


def test_the_larger_index_file_stays_where_it_is_needed(tmp_path):
    larger, smaller = (str(tmp_path / f"a_k{count}.visidx.npy") for count in (4096, 2048))
    assert index_file_for(larger, 2048) == larger
    Path(smaller).touch()
    assert index_file_for(larger, 4096) == smaller
    Path(larger).touch()
    assert [index_file_for(larger, budget) for budget in (2048, 2049)] == [smaller, larger]


@pytest.fixture
def step(tmp_path):
    """A step of the original's run, with its Hugging Face folder beside it."""
    weights = ViT(ViTConfig(64, 1, 2, 32)).state_dict()
    for folder in (step := tmp_path / "output/00000010", beside := tmp_path / "output/00000010_hf"):
        folder.mkdir(parents=True)
    torch.save(weights, step / "backbone.pt")
    save_file(weights, beside / "model.safetensors")
    (beside / "config.json").write_text(json.dumps({"image_size": 224, "num_attention_heads": 2}))
    (beside / "preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 56, "width": 56}}))
    return step


def imported(source, out, *flags):
    notes = cli("encoder", "import", source, "--out", out, *flags, "--json").json()["notes"]
    model = rk.load(out)
    return model.inputs.image_shape, model.network.config.num_attention_heads, " ".join(notes)


def test_import_finds_the_image_size_or_says_what_it_assumed(step, tmp_path, monkeypatch):
    out, processor = tmp_path / "model", Path(f"{step}_hf/preprocessor_config.json")
    monkeypatch.chdir(step)
    for source in (step.parent, step, "..", "backbone.pt", processor.parent):
        size, heads, notes = imported(source, out)
        assert (size, heads) == ((56, 56), 2) and "assumed" not in notes
    assert json.loads((out / "preprocessor_config.json").read_text())["crop_size"]["height"] == 56
    assert imported(step, out, "--image-size", 28, 42) == ((28, 42), 2, "")
    processor.write_text('{"crop_size": 112}')
    assert imported(step, out)[0] == (112, 112)
    for content in ('{"crop_size": 100}', '{"crop_size": "big"}', '{"crop_size": {"height": 56}}', "[]", "{"):
        processor.write_text(content)
        refused = cli("encoder", "import", step, "--out", out)
        assert refused.status == 2 and str(processor) in refused.err
    processor.unlink()
    size, _, notes = imported(step, out)
    assert size == (448, 448) and "assumed images of 448 pixels" in notes


def test_translate_passes_the_image_size_to_import(step, tmp_path):
    command = translated(f"--init_backbone {step}/backbone.pt --image_size 112 --output {tmp_path}/run")[
        "commands"
    ][0]
    succeed(cli(*shlex.split(command)[1:]))
    assert rk.load(tmp_path / "run-start").inputs.image_shape == (112, 112)


@pytest.mark.parametrize("sharded", [False, True])
def test_published_weights_come_from_the_hub_with_their_settings(hub, step, example, sharded):
    weights = torch.load(step / "backbone.pt")
    files = {file.name: file.read_bytes() for file in Path(f"{step}_hf").iterdir()}
    if sharded:
        where = {key: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, key in enumerate(weights)}
        files |= {
            shard: save({key: weights[key] for key in where if where[key] == shard}) for shard in where.values()
        }
        files["model.safetensors.index.json"] = json.dumps({"weight_map": where}).encode()
        del files["model.safetensors"]
    hub.files["them/onevision"] = files | {"modeling_onevision_encoder.py": b"raise SystemExit"}
    assert imported("them/onevision", "model")[:2] == ((56, 56), 2)
    torch.testing.assert_close(rk.load("model").network.state_dict(), weights, rtol=0, atol=0)
    succeed(cli("encoder", "predict", "model", example.data / "val/up/000.png", "--out", "features.png"))
    config = rk.learner("encoder", data=example.data, kind="image", init_from="them/onevision").config
    assert (config.image_shape, config.rope) == ((56, 56), "reference")
    if sharded:
        shard = next(Path("downloads").rglob("model-00002-*"))
        assert shard.is_symlink() and imported(shard, "model")[:2] == ((56, 56), 2)


def test_a_first_picture_shows_the_input_and_tells_its_halves_apart(step, example, tmp_path):
    imported(step, model := tmp_path / "model")
    photo = np.zeros((56, 56, 3), np.uint8)
    photo[:, :28, 0] = photo[:, 28:, 2] = 255
    Image.fromarray(photo).save(file := tmp_path / "photo.png")
    succeed(cli("encoder", "predict", model, file, "--out", out := tmp_path / "features.png"))
    fed, colours = np.split(np.asarray(Image.open(out)).astype(int), 2, 1)
    assert np.array_equal(fed, photo) and abs(colours[:, :28, 0].mean() - colours[:, 28:, 0].mean()) > 200
    clip = example.data / "val/up/000.mp4"
    succeed(cli("encoder", "predict", model, clip, "--video-size", 28, "--num-frames", 4, "--out", out))
    assert "one image or video, not 2" in cli("encoder", "predict", model, file, clip, "--out", out).err
    assert "input" in cli("encoder", "predict", model, file, "--out", file).err
