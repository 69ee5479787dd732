import csv
import json
import shutil
import time
import warnings
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_agree, cli, column, contents, spawn, succeed
from torch import nn

import researchkit as rk
from researchkit.core.errors import UserError
from researchkit.engine.feeds import Row
from researchkit.grasp.config import GraspConfig
from researchkit.grasp.labels import Label
from researchkit.grasp.model.encoders import ClipImage, ClipText
from researchkit.grasp.model.geometry import to_corners
from researchkit.grasp.model.maps import TargetCoder
from researchkit.grasp.model.network import GraspNetwork
from researchkit.grasp.recipe import Grasp
from researchkit.grasp.tabletop import tabletop, write_tabletops
from researchkit.media.video import Video, write_video
from researchkit.media.weights import read_weights

QUIET = {"steps": 2, "eval_every": 0, "log_every": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return Grasp.example(tmp_path_factory.mktemp("grasp") / "data")


@pytest.fixture(scope="module")
def make(example):
    return lambda out=None, **settings: rk.learner(
        "grasp", out=out, **{"data": example.data} | example.settings | QUIET | settings
    )


@pytest.fixture(scope="module")
def run(make, tmp_path_factory):
    return make(tmp_path_factory.mktemp("run"), steps=4, eval_every=2).run().config.out


def predict(run, image, out, *flags, text="the red hammer"):
    return cli("grasp", "predict", run, image, "--text", text, "--out", out, *flags)


def test_a_video_gets_a_line_and_an_overlay_for_each_frame(run, example, tmp_path, monkeypatch):
    frames = [np.asarray(Image.open(example.data / f"000{number}.png")) for number in (1, 2, 3)]
    write_video(clip := tmp_path / "clip.mp4", frames, 10)
    expected = [rk.load(run).predict(frame, "the red hammer").grasps for frame in Video(clip).frames(range(3))]
    calls, forward = [], ClipText.forward
    monkeypatch.setattr(ClipText, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    for out in (tmp_path / "clip.jsonl", tmp_path):  # the second replaces the first
        succeed(predict(run, clip, out))
    lines = [json.loads(line) for line in (tmp_path / "clip.jsonl").read_text().splitlines()]
    assert [(line["time"], line["grasps"]) for line in lines] == list(zip([0, 0.1, 0.2], expected, strict=True))
    assert len(calls) == 2 and Video(tmp_path / "clip.overlay.mp4").frames([2]).shape == (1, 32, 64, 3)
    (tmp_path / "mine.overlay.mp4").write_text("mine")
    assert "would be lost" in predict(run, clip, tmp_path / "mine.jsonl").err
    assert (
        "3 frames, and there are 1 depth" in predict(run, clip, tmp_path, "--depth", example.data / "0001.png").err
    )


@pytest.mark.parametrize(
    "intrinsics, message",
    [
        ((0, 50, 32, 16), "above 0"),
        ((50, float("nan"), 32, 16), "above 0"),
        ((50, 50, 16, 40), "centre lies outside"),
        ((0.8, 1.6, 0.5, 0.5), "more than 157"),
    ],
)
def test_intrinsics_must_belong_to_the_photo(run, example, intrinsics, message):
    with pytest.raises(UserError, match=f"0001.png, of 64 × 32.*{message}"):
        rk.load(run).predict(example.data / "0001.png", "it", depth=np.ones((32, 64)), intrinsics=intrinsics)


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (2000, 9), (90, 160)])
def test_photos_of_any_size(run, tmp_path, size):
    Image.effect_noise(size, 60).save(tmp_path / "photo.jpg")
    succeed(predict(run, tmp_path / "photo.jpg", tmp_path / "g.json"))
    grasps = json.loads((tmp_path / "g.json").read_text())["grasps"]
    assert grasps and Image.open(tmp_path / "g.png").size == size
    assert [one["score"] for one in grasps] == sorted((one["score"] for one in grasps), reverse=True)
    for one in grasps:
        assert (
            0 <= one["x"] < size[0] and 0 <= one["y"] < size[1] and -90 <= one["angle"] <= 90 and one["width"] > 0
        )
        np.testing.assert_allclose(one["corners"], to_corners(list(one.values())[:5]), atol=1e-3)


def test_a_photo_is_turned_upright(run, example, tmp_path):
    model, upright = rk.load(run), Image.open(example.data / "0001.png")
    (exif := Image.Exif())[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    forms = (tmp_path / "turned.png", Image.open(tmp_path / "turned.png"), np.array(upright))
    assert all(model.predict(form, "a block").grasps == model.predict(upright, "a block").grasps for form in forms)


def test_odd_sentences_and_flags(run, example, tmp_path):
    photo, out = example.data / "0001.png", tmp_path / "g.json"
    succeed(predict(run, photo, out, text="红色的 $x^$ \udcff"))
    for outcome, expected in [
        (predict(run, photo, out, text="the very " * 5000 + "red one"), "--max-tokens"),
        (predict(run, photo, out, text=" "), "sentence is empty"),
        (predict(run, photo, tmp_path / "g.png"), "give a .json file or a folder"),
        (predict(run, example.data / "grasps.csv", out), "not an image"),
        (predict(run, photo, out, "--intrinsics", 1, 1, 1, 1), "needs --depth"),
        (predict(run, photo, out, "--depth", photo), "colour picture"),
        (cli("grasp", "predict", run, "--text", "it", "--out", out), "IMAGE is missing"),
    ]:
        assert outcome.status == 2 and expected in outcome.err


def test_a_pose_from_depth(run, example, tmp_path):
    Image.fromarray(np.full((16, 32), 500, np.uint16)).save(tmp_path / "depth.png")
    flags = ("--depth", tmp_path / "depth.png", "--intrinsics", 100, 100, 32, 16, "--jaw", 7, "--count", 1)
    succeed(predict(run, example.data / "0001.png", tmp_path / "g.json", *flags))
    (grasp,) = json.loads((tmp_path / "g.json").read_text())["grasps"]
    assert grasp["pose"]["position"] == pytest.approx(
        [(grasp["x"] - 32) / 200, (grasp["y"] - 16) / 200, 0.5], abs=1e-5
    )
    assert grasp["pose"]["opening"] == pytest.approx(grasp["width"] / 200, abs=1e-5) and grasp["height"] == 7


def test_many_photos(run, example, tmp_path):
    for number, name in enumerate(["a/x.png", "b/x.png", "y.png"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(example.data / f"000{number}.png", tmp_path / "in" / name)
    (tmp_path / "in/broken.jpg").write_bytes(b"no")
    facts = predict(run, tmp_path / "in", tmp_path / "out", "--json").json()
    assert (facts["images"], len(facts["skipped"]), len(list((tmp_path / "out").iterdir()))) == (3, 1, 6)
    succeed(predict(run, tmp_path / "in", tmp_path / "all.json"))
    assert (
        json.loads((tmp_path / "out/y.json").read_text())
        in json.loads((tmp_path / "all.json").read_text())["images"]
    )


def test_depth_maps_meet_their_photos_and_labels_are_not_overwritten(run, example, tmp_path):
    photos, depths = tmp_path / "photos", tmp_path / "depths"
    photos.mkdir(), depths.mkdir()
    for number in (1, 2, 10):
        Image.open(example.data / "0001.png").save(photos / f"{number}.jpg")
        Image.fromarray(np.full((32, 64), 100 * number, np.uint16)).save(depths / f"{number}_depth.png")
    (photos / "1.json").write_text(label := '{"image": "1.jpg", "objects": []}')
    for _ in range(2):
        succeed(predict(run, photos, photos, "--depth", depths, "--intrinsics", 9, 9, 32, 16))
    assert (photos / "1.json").read_text() == label and len(list(photos.iterdir())) == 3 + 1 + 6
    for name, metres in {"1.overlay": 0.1, "2": 0.2, "10": 1.0}.items():
        assert json.loads((photos / f"{name}.json").read_text())["grasps"][0]["pose"]["position"][2] == metres


@pytest.mark.parametrize("depth", [np.full((32, 64), 200.0), np.full((32, 64), 200, np.uint8)])
def test_a_pose_needs_a_clear_unit(run, example, depth):
    ask = partial(rk.load(run).predict, example.data / "0001.png", "it", depth=depth, intrinsics=(9, 9, 32, 16))
    with pytest.raises(UserError, match="give --depth-scale"):
        ask()
    assert ask(depth_scale=0.001).poses[0]["position"][2] == 0.2


def test_eval_knows_what_the_run_held_out(make, run, example, tmp_path):
    def score(model, data):
        return cli("grasp", "eval", model, "--data", data, "--pasted", 0, "--json").json()

    usual, data = score(run, example.data), shutil.copytree(example.data, tmp_path / "val")
    make(tmp_path / "lone", data=data, steps=0).run()
    assert score(tmp_path / "lone", data)["samples"] == usual["samples"] < 26 and not usual["notes"]
    other = write_tabletops(tmp_path / "other", scenes=5, objects=1, size=(48, 32))
    make(tmp_path / "apart", val_data=other, steps=0).run()
    trained_on, own = score(tmp_path / "apart", example.data), score(tmp_path / "apart", other)
    assert "training scores" in trained_on["notes"][0] and not own["notes"]
    assert [(scores["split"], scores["samples"]) for scores in (trained_on, own)] == [("train", 26), ("val", 5)]


def test_the_originals_leaky_split_is_scored_and_called_so(make, tmp_path):
    data = write_tabletops(tmp_path / "data", scenes=20, objects=2, size=(96, 64))
    make(tmp_path / "run", data=data, steps=1, eval_every=1, split_by="reference").run()
    scores = cli("grasp", "eval", tmp_path / "run", "--data", data, "--pasted", 0, "--json").json()
    assert scores["trained_on"] and not scores["left_out"] and "the model was trained on" in scores["protocol"]
    assert "the model was trained on" in cli("compare", tmp_path / "run", "--json").json()["protocols"]["val/loss"]


def test_shards_do_not_outlive_an_edited_photo(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(300):
        Image.new("RGB", (16, 16), (number % 256, number // 256, 0)).save(data / f"{number:03}.bmp")
    rows = "".join(f"{number:03}.bmp,the block,8,8,6,3,0\n" for number in range(300))
    (data / "grasps.csv").write_text(f"image,text,x,y,width,height,angle\n{rows}")
    command = ("grasp", "prepare", "--data", data, "--json")
    cached = cli(*command).json()["folder"]
    succeed(cli(*command, "--out", tmp_path / "shards"))
    before = contents(tmp_path / "shards")
    Image.new("RGB", (16, 16), "white").save(data / "001.bmp")
    refused = cli(*command, "--out", tmp_path / "shards")
    assert refused.status == 2 and "as it is now" in refused.err and contents(tmp_path / "shards") == before
    assert (anew := cli(*command).json()["folder"]) != cached
    assert any((data / "001.bmp").read_bytes() in shard for shard in contents(anew).values())


@pytest.mark.parametrize("reference", [False, True])
def test_the_guide_is_the_predicted_mask(reference):
    settings = GraspConfig(outputs="both", mask_guided=True, reference=reference, **GraspConfig.small_network)
    network, coder = (
        GraspNetwork(settings.to_dict()).eval().requires_grad_(False),
        TargetCoder(64, reference=reference),
    )
    network.proj.txt.weight[-1] = 0
    for bias in range(-6, 7):
        network.proj.txt.bias[-1] = bias
        raw = network(torch.full((1, 3, 64, 64), 99.0), ["it"], torch.tensor([0]))[0].numpy()
        inside = coder.activated(raw)[0] > 0.35
        assert inside.any() == (raw[1] != bias).any()


def test_eval_agrees_with_validation_and_with_its_table(run, example, tmp_path):
    flags = ("--data", example.data, "--pasted", 12, "--per-sample", tmp_path / "s.csv", "--json")
    scores = cli("grasp", "eval", run, *flags).json()
    for name in ("j1", "j5", "mask_iou"):
        assert scores[name] == pytest.approx(column(run, f"val/{name}")[4], abs=1e-6)
    rows = list(csv.DictReader((tmp_path / "s.csv").open()))
    assert len(rows) == scores["samples"] + scores["pasted"]["questions"] and scores["protocol"] == "exact"
    assert all(row["text"] != row["swapped_text"] != "" for row in rows)
    assert rk.load(run, "best:val/j1") and rk.load(run, "best:val/mask_iou")
    assert "has no test samples" in cli("grasp", "eval", run, *flags, "--split", "test").err


def test_seen_and_unseen(run, example, tmp_path):
    for name in ("seen", "unseen"):
        shutil.copytree(example.data, tmp_path / name)
    flags = ("--data", tmp_path, "--split", "test", "--pasted", 0, "--limit", 8, "--protocol", "lgd", "--json")
    scores = cli("grasp", "eval", run, *flags).json()
    seen, unseen = scores["seen"]["mask_iou"], scores["unseen"]["mask_iou"]
    assert scores["seen"]["questions"] + scores["unseen"]["questions"] == 8
    assert scores["harmonic"]["mask_iou"] == pytest.approx(2 * seen * unseen / (seen + unseen or 1))


def test_pasted_scenes_depend_on_the_row_alone(make):
    first, second = (make(paste=2, image_size=96, workers=workers).dls.train for workers in (0, 1))
    later = list(second.between(0, 4))[3].micro_batches[0]["samples"]  # from a worker whose caches are warm
    alone = first.one_batch(3).micro_batches[0]["samples"]
    assert len(alone["sentences"]) > len(alone["image"]) and alone.pop("sentences") == later.pop("sentences")
    torch.testing.assert_close(alone, later, rtol=0, atol=0, check_stride=True)


def test_two_stages_end_in_a_guided_model(make, example, tmp_path):
    first = make(tmp_path / "mask", outputs="mask").run()
    assert list(first.validate())[:3] == ["val/loss", "val/mask", "val/mask_iou"]
    second = make(tmp_path / "both", init_from=tmp_path / "mask", mask_guided=True, use_depth=True)
    photo, depth = example.data / "0001.png", example.data / "0001_depth.png"
    before = first.model.eval()(*(inputs := (255 * torch.rand(1, 3, 32, 64), ["it"], torch.tensor([0]))))
    after = second.model.eval()(*inputs, torch.ones(1, 32, 64))
    torch.testing.assert_close(after[:, :1], before)
    with torch.no_grad():
        second.model.proj.txt.bias[-1] = -50  # nothing is inside the mask, so every grasp map is flat
    assert second.model(*inputs, torch.ones(1, 32, 64))[:, 1:].unique().numel() == 1
    assert first.predict(photo, "it").grasps == [] and second.predict(photo, "it", depth=depth).grasps
    with pytest.raises(UserError, match="trained with depth"):
        second.predict(photo, "it")


def test_depth_alone_can_find_the_object(make, tmp_path):
    scenes = [tabletop(np.random.default_rng(seed), 1, (64, 32)) for seed in range(40)]
    blind = [
        Label("it", s.targets[0].grasps, Image.new("RGB", (64, 32)), s.targets[0].mask, s.depth) for s in scenes
    ]
    settings = {"dataset": blind, "data": (), "outputs": "mask", "steps": 120, "lr": 1e-2, "log_every": 0}
    learn = make(tmp_path, use_depth=True, val_share=0.2, decoder_layers=0, **settings).run()
    assert learn.validate()["val/mask_iou"] > 0.3  # a fixed guess on these black photos gets about 0.1


def test_the_reference_recipe_trains_on_batches_of_one(example, tmp_path):
    settings = GraspConfig.small_network | {"epochs": 0.1, "batch_size": 1, "device": "cpu"}
    learn = rk.learner("grasp", preset="crog-reference", data=example.data, out=tmp_path, **settings).run()
    assert learn.config.decay_at == (35 * len(learn.dls.train),)
    assert learn.model.backbone.visual.bn1.num_batches_tracked == learn.step
    assert {grasp["height"] for grasp in rk.load(tmp_path).predict(example.data / "0001.png", "it").grasps} == {20}
    learn.dls.show_batch()


def test_frozen_parts_stay_as_they_were(make, tmp_path):
    learn = make(tmp_path, freeze_text=True, head_norm="frozen", image_encoder="clip")
    before = {name: value.clone() for name, value in learn.model.state_dict().items()}
    changed = {name for name, value in learn.run().model.state_dict().items() if not value.equal(before[name])}
    assert "neck.aggr.0.weight" in changed and not [name for name in changed if "running" in name]
    assert all(".connect." in name for name in changed if name.startswith("backbone."))


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_timm_encoders(name):
    network = GraspNetwork(
        GraspConfig(outputs="grasps", **GraspConfig.small_network | {"image_encoder": name}).to_dict()
    )
    maps = network.eval().backbone.visual(torch.zeros(1, 3, 64, 96))
    assert [level.shape[1:] for level in maps] == [
        (c, 64 // s, 96 // s) for c, s in zip(network.backbone.visual.channels, (8, 16, 32), strict=True)
    ]
    with pytest.raises(UserError, match="resnet81"):
        GraspNetwork(GraspConfig(image_encoder="resnet81").to_dict())


def test_own_network_and_loss(make, example, tmp_path):
    class Plain(nn.Conv2d):
        def forward(self, images, sentences, owners, depth):
            return super().forward(images / 255)[owners]

    def squared(raw, targets, focus):
        return (raw - targets).square().mean((1, 2, 3))

    make(tmp_path, model=Plain(3, 5, 4, 4), loss=squared, steps=8, lr=0.05).run()
    assert column(tmp_path, "own")[8] < column(tmp_path, "own")[1]
    assert rk.load(tmp_path, model=Plain(3, 5, 4, 4)).predict(example.data / "0001.png", "it").grasps


def test_clip_from_torchscript_starts_a_run(make, tmp_path):
    class Holder(nn.Module):
        def forward(self, x):
            return x

    towers = ClipText(500, 8, 16, 1, 1, 24).state_dict() | {"input_resolution": torch.tensor(224)}
    towers |= {
        f"visual.{k}": v for k, v in ClipImage(4, (1, 2, 1, 1), 2, 2, 24).state_dict().items() if "connect" not in k
    }
    clip = Holder()
    for name, value in towers.items():
        *path, leaf = name.split(".")
        owner = clip
        for part in path:
            owner = owner._modules.setdefault(part, Holder())
        owner.register_buffer(leaf, value.half() if value.is_floating_point() else value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(clip, torch.zeros(1)).save(tmp_path / "RN50.pt")
    succeed(cli("grasp", "import", tmp_path / "RN50.pt", "--out", tmp_path / "clip"))
    learn = rk.learner(
        "grasp", data=make().config.data, init_from=tmp_path / "clip", max_tokens=8, width=8, image_size=64
    )
    for name in ("visual.layer2.1.conv2.weight", "text_projection"):
        assert learn.model.backbone.get_parameter(name).equal(towers[name].half().float())

    with zipfile.ZipFile(tmp_path / "odd.pt", "w") as archive:
        archive.writestr("odd/constants.pkl", b"")
        archive.writestr("odd/data.pkl", f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    with pytest.raises(UserError, match="could run code"):
        read_weights(tmp_path / "odd.pt")
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pt")
    assert "neither a CROG" in cli("grasp", "import", tmp_path / "other.pt", "--out", tmp_path / "no").err
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_one_shard_serves_two_processes_and_their_scores_are_exact(run, example, tmp_path):
    shards, flags = tmp_path / "shards", ("--config", run / "config.yaml", "--data", tmp_path / "shards")
    assert (
        spawn("grasp", "prepare", "--data", example.data, "--out", shards, "--json", processes=2).json()["shards"]
        == 1
    )
    succeed(cli("grasp", "train", *flags, "--out", tmp_path / "one"))
    succeed(spawn("grasp", "train", *flags, "--out", tmp_path / "two", processes=2))
    assert_agree(tmp_path / "two", tmp_path / "one")
    command = ("grasp", "eval", run, "--data", shards, "--split", "all", "--pasted", 5, "--json")
    assert spawn(*command, processes=2).json() == cli(*command).json()


@pytest.mark.slow
def test_the_full_model_takes_a_step(example):
    learn = rk.learner("grasp", preset="crog", data=example.data, limit=2, batch_size=2, max_val_batches=0)
    before = {name: value.flatten()[-8:].clone() for name, value in learn.model.named_parameters()}
    assert sum(parameter.numel() for parameter in learn.model.parameters()) == 147_112_290
    assert learn.dls.train.one_batch().micro_batches[0]["samples"]["image"].shape == (2, 3, 416, 416)
    learn.fit(1)
    for name in ("backbone.visual.conv1.weight", "backbone.ln_final.weight", "decoder.norm.bias", "proj.txt.bias"):
        after = learn.model.get_parameter(name).flatten()[-8:]
        assert after.isfinite().all() and not after.equal(before[name])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_batch_norm_is_synchronised_on_gpus(run, tmp_path):
    flags = (
        "grasp",
        "train",
        "--config",
        run / "config.yaml",
        "--device",
        "cuda",
        "--precision",
        "fp32",
        "--no-tf32",
    )
    flags += ("--encoder-norm", "batch", "--head-norm", "batch")
    succeed(cli(*flags, "--out", tmp_path / "one"))
    succeed(spawn(*flags, "--out", tmp_path / "two", processes=2))
    assert_agree(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_tiny_learns_real_tools(shared, tmp_path):
    data, started = shared / "data/grasp/grasp_tools", time.process_time()
    succeed(cli("grasp", "train", "--preset", "tiny", "--data", data, "--out", tmp_path))
    seconds, scores = time.process_time() - started, cli("grasp", "eval", tmp_path, "--data", data, "--json").json()
    print(f"{seconds:.0f} CPU seconds; photos {scores['j1']:.2f}; pasted {scores['pasted']}")
    assert scores["j1"] >= 0.7 and scores["pasted"]["j1"] >= 0.65 and scores["pasted"]["j1_swapped"] <= 0.15


@pytest.mark.slow
def test_small_follows_new_wordings(shared, tmp_path):
    source, data, run = shared / "data/grasp/grasp_tools", tmp_path / "tools", tmp_path / "run"
    for file in [*source.glob("graspall/*"), *source.glob("backgrounds/*")]:
        folder = "backgrounds" if file.stem.startswith("bg") else "val" if int(file.stem) % 5 == 3 else "train"
        (data / folder).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, data / folder / file.name)
    flags = ["--unseen-categories", "stapler", "scissors", "ruler", "--seed", 3]
    succeed(cli("grasp", "train", "--preset", "small", "--data", data, "--out", run, *flags))
    asked = {"seen": [], "reworded": ["--reword"], "unseen": ["--split", "unseen"]}
    scores = {
        name: cli("grasp", "eval", run, "--data", data, *more, "--json").json() for name, more in asked.items()
    }
    print(*scores.items(), sep="\n")
    assert scores["seen"]["pasted"]["j1"] >= 0.8 and scores["seen"]["pasted"]["j1_swapped"] <= 0.15
    assert scores["reworded"]["pasted"]["j1"] >= 0.7 and scores["unseen"]["samples"] == 10


def test_fine_tuning_takes_another_image_encoder(make, tmp_path):
    before = make(tmp_path, steps=0, seed=1).run().model.state_dict()
    learn = make(None, init_from=tmp_path, image_encoder="test_efficientnet")
    now = learn.model.state_dict()
    assert all(torch.equal(now[name], before[name]) for name in now if name.startswith("decoder."))
    assert "the image encoder was test_resnet and is now test_efficientnet" in learn.notes
    assert learn.validate()["val/loss"] > 0


@pytest.mark.slow
def test_a_step_schedule_can_count_epochs(make, tmp_path):
    make(tmp_path, limit=8, steps=5, lr=1e-4, schedule="step", warmup_steps=0, decay_every_epochs=2).run()
    assert list(column(tmp_path, "lr").values()) == pytest.approx([1e-4] * 4 + [1e-5])


@pytest.fixture(scope="module")
def categorised(example, tmp_path_factory):
    """The example, with each tool's name as its category."""
    folder = shutil.copytree(example.data, tmp_path_factory.mktemp("categorised") / "data")
    header, *rows = csv.reader((folder / "grasps.csv").read_text("utf-8-sig").splitlines())
    with (folder / "grasps.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*header, "category"], *([*row, row[1].split()[-1]] for row in rows)])
    return folder


def asked(run, data, tmp_path, *flags):
    table = tmp_path / "asked.csv"
    facts = cli("grasp", "eval", run, "--data", data, "--pasted", 3, "--per-sample", table, *flags, "--json").json()
    return facts, list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))


def test_an_unseen_category_is_never_trained_on_or_pasted_and_is_scored_alone(make, categorised, tmp_path):
    learn = make(tmp_path / "run", data=categorised, unseen_categories="hammer", paste=2, steps=0).run()
    feed = learn.dls.train_ds
    said = [text for index in range(len(feed)) for text in feed.load(Row("samples", index))["sentences"]]
    assert len(said) > len(feed) and not any("hammer" in text for text in said)
    facts, rows = asked(tmp_path / "run", categorised, tmp_path, "--split", "unseen")
    photos = {
        line.split(",")[0] for line in (categorised / "grasps.csv").read_text().split("\n") if "hammer" in line
    }
    assert facts["samples"] == len(photos) and all("hammer" in row["text"] for row in rows)
    assert facts["trained_on"] == 0 and "never trained on hammer" in facts["protocol"]
    with pytest.raises(UserError, match="did you mean 'hammer'"):
        make(data=categorised, unseen_categories="hamer")


def test_other_wordings_are_none_of_the_datas(run, categorised, tmp_path):
    facts, rows = asked(run, categorised, tmp_path, "--wordings", "The red {}!", "{0} this {}")
    assert (
        facts["wordings"] == ["{0} this {}"] and "1 wordings" in facts["protocol"] and facts["pasted"]["questions"]
    )
    assert all(row[column].startswith("{0} this ") for row in rows for column in ("text", "swapped_text"))
    done = cli("grasp", "eval", run, "--data", categorised, "--wordings", "the thing")
    assert done.status == 2 and "needs one {}" in done.err


def test_an_odd_wording_is_asked_in_the_same_pasted_scenes(run, categorised, tmp_path):
    plain, odd = (asked(run, categorised, tmp_path, *flags)[1] for flags in ([], ["--wordings", "{}, bitte"]))
    assert sum(row["group"] == "pasted" for row in plain) > 3
    assert [row["text"] for row in odd] == [f"{row['text'].split()[-1]}, bitte" for row in plain]


def test_a_transform_that_would_move_objects_from_their_labels_is_refused(make):
    from torchvision import transforms

    make(transform=transforms.ColorJitter(0.4, 0.4, 0.4, 0.1))
    for moving in (transforms.RandomHorizontalFlip(0.2), transforms.RandomAffine(0, translate=(0.1, 0.1))):
        with pytest.raises(UserError, match="away from their grasps"):
            make(transform=moving)
    with pytest.raises(UserError, match="normalises by itself"):
        make(transform=lambda photo: photo / 127.5 - 1.5)
