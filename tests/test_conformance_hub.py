"""From the authors' published weights to a first picture, on a stand-in hub with small files of their layout."""

import io
import json
import shutil
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file, save
from support import cli, succeed

import researchkit as rk
from researchkit.engine.recipe import find_recipe


def pickled(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def groupdiff_files():
    from researchkit.groupdiff.model.network import GroupDiT

    sizes = dict(input_size=8, patch_size=4, channels=3, width=16, depth=1, heads=2, num_classes=3, num_slots=4)
    files = {}
    for name, variance in {"dit-xl-2": True, "sit-xl-2-repa": False}.items():
        state = GroupDiT(**sizes, learn_variance=variance).state_dict()
        content = {"model_ema": {f"denoiser.{key}": value for key, value in state.items()}}
        files[f"gdiff-l-4-{name}-resume.pth"] = pickled(content | {"args": Namespace(num_heads=2)})
    return files, "gdiff-l-4-dit-xl-2-resume.pth", ("--sampling-steps", 2), ()


def views_files():
    from researchkit.views.model.network import ViewNetwork

    networks = {name: ViewNetwork(64, 1, [(64, 1, 4)], middle_patch=2, state_width=4) for name in ("l", "l_576")}
    files = {f"rayder_{name}.pt": pickled(network.state_dict()) for name, network in networks.items()}
    return files, "rayder_l_576.pt", ("--image-size", 16), ("--image-size", 16, "--num-frames", 2)


def grasp_files():
    from researchkit.grasp.config import GraspConfig
    from researchkit.grasp.inference import Detector

    small = GraspConfig(outputs="both").updated(GraspConfig.small_network | {"image_heads": 2})
    state = {
        f"module.{key}": value for key, value in Detector({"architecture": small.to_dict()}).state_dict().items()
    }
    files = {f"best_{score}_model.pth": pickled({"state_dict": state}) for score in ("iou", "jindex")}
    return files, "best_jindex_model.pth", (), ("--preset", "crog-reference", "--batch-size", 2)


LAYOUTS = {"groupdiff": groupdiff_files, "views": views_files, "grasp": grasp_files}


@pytest.mark.parametrize("recipe", LAYOUTS)
def test_published_weights_are_listed_imported_and_trained_on(hub, tmp_path, recipe):
    files, chosen, small_prediction, small_run = LAYOUTS[recipe]()
    hub.files["them/nets"] = files | {"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"}
    example, name = find_recipe(recipe).example(tmp_path / "data"), f"them/nets/{chosen}"
    train = (recipe, "train", "--data", example.data, "--out", "run", "--steps", 0, "--max-val-batches", 0)
    for command in [(recipe, "import", "them/nets", "--out", "model"), (*train, "--init-from", "them/nets")]:
        asked = cli(*command)
        assert asked.status == 2 and "several models" in asked.err and f"\n  {name}" in asked.err
    assert hub.fetched == [] and not (tmp_path / "run").exists()

    imported = cli(recipe, "import", name, "--out", "model", "--json")
    assert imported.json()["licence"] == "cc-by-nc-4.0" and f"downloading {name}" in imported.err
    assert sum(file.endswith(chosen.rpartition(".")[2]) for file in hub.fetched) == 1
    succeed(
        cli(recipe, "predict", "model", *example.predict_flags, *small_prediction, "--out", example.predict_out)
    )
    assert (tmp_path / example.predict_out).exists()

    hub.down = True  # what was downloaded once serves without a network
    succeed(cli(*train, "--init-from", name, *small_run))
    theirs, ours = (load_file(f"{folder}/model.safetensors") for folder in ("model", "run/model"))
    largest = max(theirs, key=lambda key: theirs[key].numel() * bool(theirs[key].any()))
    assert torch.equal(ours[largest], theirs[largest])
    lineage = json.loads((tmp_path / "run/model/config.json").read_text())["lineage"]
    assert lineage[0] == {"how": "imported", "source": name, "licence": "cc-by-nc-4.0"}
    shutil.rmtree(tmp_path / "downloads")
    succeed(cli(*train, "--init-from", name, *small_run))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("them/nest", "them/nest does not exist here, and cannot be had"),
        ("them/nets/b.pt", "has no weights at b.pt; give one of\n  them/nets/a.pt"),
        ("them/paper", "holds no weights"),
        ("pretrain/a.pt", "cannot read pretrain/a.pt"),
    ],
)
def test_a_wrong_name_gets_one_message(hub, name, message):
    hub.files |= {"them/nets": {"a.pt": b"large"}, "them/paper": {"README.md": b"Coming soon"}}
    done = cli("views", "import", name, "--out", "model")
    assert done.status == 2 and message in done.err and hub.fetched == []


def test_a_model_of_ours_starts_a_run_by_name_and_is_not_imported(hub, tmp_path):
    example = find_recipe("views").example(tmp_path / "data")
    settings = example.settings | {"data": example.data, "steps": 0}
    rk.learner("views", out="first", **settings).run()
    weights = {key: value + 1 for key, value in load_file("first/model/model.safetensors").items()}
    config = (tmp_path / "first/model/config.json").read_bytes()
    hub.files["me/mine"] = {"config.json": config, "model.safetensors": save(weights)}
    torch.testing.assert_close(
        dict(rk.learner("views", init_from="me/mine", **settings).model.state_dict()), weights
    )


def test_a_run_resumes_after_the_folder_of_its_start_is_deleted(hub, tmp_path):
    example = find_recipe("views").example(tmp_path / "data")
    settings = example.settings | {"data": example.data}
    rk.learner("views", out="models/first", **settings | {"steps": 0}).run()
    rk.learner("views", out="run", init_from="models/first", **settings | {"steps": 1}).run()
    shutil.rmtree("models")
    assert rk.learner("views", out="run", init_from="models/first", **settings | {"steps": 2}).run().step == 2


@pytest.mark.slow
def test_without_a_network_a_published_preset_names_the_file_to_bring(hub, tmp_path):
    hub.down = True
    data = find_recipe("grasp").example(tmp_path / "data").data
    text_alone = (
        "--image-encoder",
        "clip",
        "--image-width",
        4,
        "--width",
        16,
        "--mlp-width",
        16,
        "--batch-size",
        2,
    )
    done = cli("grasp", "train", "--preset", "crog", "--data", data, "--out", "run", *text_alone)
    assert done.status == 2 and "the Hub does not answer; download open_clip_model.safetensors" in done.err
    assert "--init-from" in done.err and "--no-pretrained" in done.err and not (tmp_path / "run").exists()
