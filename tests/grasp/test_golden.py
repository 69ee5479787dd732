"""Against arrays made by CROG, LGD and the training script."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from researchkit.grasp.config import GraspConfig, ImportOptions
from researchkit.grasp.data.formats import from_anything_rows
from researchkit.grasp.data.index import LabelIndex, bucket, training_data
from researchkit.grasp.data.readers import Entries, Entry, Source, from_ocid_corners, parse_cornell, parse_jacquard
from researchkit.grasp.data.shards import sample_id
from researchkit.grasp.labels import checked_label
from researchkit.grasp.metrics import PROTOCOLS, angles_agree, hits, mask_scores, thickened
from researchkit.grasp.model.encoders import Words, tokenize
from researchkit.grasp.model.geometry import Scene, Target, angle_error, iou, to_corners
from researchkit.grasp.model.maps import (
    TargetCoder,
    box_points,
    crog_iou,
    find_peaks,
    grasps_at,
    lgd_iou,
    raster_maps,
    reference_maps,
)
from researchkit.grasp.model.network import GraspNetwork
from researchkit.grasp.objective import reference_losses
from researchkit.grasp.original.weights import import_model

pytestmark = pytest.mark.golden
close = np.testing.assert_allclose


@pytest.fixture(scope="module")
def golden(shared):
    def read(name):
        path = shared / "golden" / "grasp" / name
        return {".json": lambda: json.loads(path.read_text()), ".npz": lambda: dict(np.load(path))}.get(
            path.suffix, lambda: load_file(path)
        )()

    return read


def cases(arrays, suffix):
    found = [name.removesuffix(suffix) for name in arrays if name.endswith(suffix)]
    assert found
    return found


def same_rectangles(ours, theirs, place=1e-3, size=1e-3, angle=1e-3):
    ours, theirs = np.asarray(ours)[:, :5], np.reshape(theirs, (-1, 5))
    assert len(ours) == len(theirs)
    close(ours[:, :2], theirs[:, :2], atol=place, rtol=0)
    close(ours[:, 2:4], theirs[:, 2:4], atol=size, rtol=0)
    assert (angle_error(ours[:, 4], theirs[:, 4]) <= angle).all()


def same_corners(ours, theirs, tolerance):
    distances = np.abs(np.asarray(ours)[:, :, None] - np.asarray(theirs)[:, None]).max(-1)
    assert distances.min(1).max() <= tolerance


def test_target_maps(golden):
    arrays = golden("target_maps.npz")
    for case in cases(arrays, ".rects"):
        height, width, factor = arrays[f"{case}.hwf"]
        maps = raster_maps(arrays[f"{case}.rects"], (int(width), int(height)), factor).astype(int)
        for ours, name, tolerance in zip(maps, ("pos", "qua", "ang", "wid"), (0, 1, 0, 1), strict=True):
            close(ours, arrays[f"{case}.{name}"], atol=tolerance, rtol=0, err_msg=f"{case}.{name}")


def test_letterbox(golden):
    arrays = golden("target_maps.npz")
    box = {name.removeprefix("letterbox."): value for name, value in arrays.items()}
    image, coder = Image.fromarray(box["image_in"]), TargetCoder(box["image"].shape[-1], reference=True)
    frame = coder.frame(image.size)
    close(frame.matrix[:2], box["matrix"], atol=1e-6)
    close(np.linalg.inv(frame.matrix)[:2], box["inverse"], atol=1e-6)
    with torch.device("cpu"):
        mean, std = GraspNetwork(
            GraspConfig(outputs="both", **GraspConfig.small_network).to_dict()
        ).pixel_range.numpy()
    close((coder.inputs(Scene(image), frame)["image"] - mean) / std, box["image"], atol=0.05)
    maps = reference_maps(arrays["overlap.rects"], image.size, frame.canvas, arrays["overlap.hwf"][2])
    close(maps[[0, 3]], [box["qua"], box["wid"]], atol=2 / 255 + 1e-6)
    assert np.mean(np.abs(maps[1:3] - [box["sin"], box["cos"]]) > 0.04) < 0.01  # only on the rectangles' edges
    mask = Image.fromarray(np.uint8(box["mask_in"] > 0) * 255)
    close(coder.targets(Target("", arrays["overlap.rects"], mask), frame)[0], box["mask"][::4, ::4], atol=2 / 255)


def test_decoding(golden):
    arrays, rules = golden("decode.npz"), PROTOCOLS["crog"].peaks
    for case in cases(arrays, ".maps"):
        maps = arrays[f"{case}.maps"] * np.array([1, 1, 1, rules.widest])[:, None, None]
        for count in (1, 5):
            peaks = find_peaks(arrays[f"{case}.maps"][0], count, rules.distance, rules.threshold, rules.distance)
            same_rectangles(grasps_at(maps, peaks, rules.jaw), arrays[f"{case}.top{count}"], 0, 1e-4, 1e-4)


def test_the_whole_test_loop(golden):
    arrays, protocol = golden("decode.npz"), PROTOCOLS["crog"]
    coder = TargetCoder(arrays["pipeline.true_mask"].shape[-1], reference=True)
    frame = coder.frame((160, 120))  # the README's size; no array records it
    found, scores = [], []
    for raw, mask, true, top5 in zip(
        *(arrays[f"pipeline.{name}"] for name in ("raw", "true_mask", "true_grasps", "top5")), strict=True
    ):
        grasps = coder.grasps(raw, frame, 5, protocol.peaks)
        same_rectangles(grasps, top5, 1, 1, 2)
        hit = hits(grasps, true.astype(float), protocol)
        found.append([hit[0], hit.any()])
        scores.append(list(mask_scores(coder.mask(raw, frame), thickened(mask, frame)).values()))
    close(np.mean(found, 0), arrays["pipeline.j"], atol=1e-6)
    close(np.mean(scores, 0)[0], arrays["pipeline.mask_iou"], atol=0.01)
    close(np.mean(scores, 0)[1:], arrays["pipeline.pr"], atol=1e-6)


def test_overlaps(golden):
    arrays = golden("iou_pairs.npz")
    pred, true = arrays["pred"], arrays["true"]
    close(iou(pred, true), arrays["exact"], atol=1e-6)
    close(angle_error(pred[:, 4], true[:, 4]), arrays["angle_error"], atol=1e-6)
    crog, lgd = (np.array(list(map(measure, pred, true))) for measure in (crog_iou, lgd_iou))
    close(crog, arrays["reference_no_gate"], atol=1e-6)
    close(crog * angles_agree(pred[:, 4], true[:, 4], mirrors_pass=True), arrays["reference"], atol=1e-6)
    close(lgd * angles_agree(pred[:, 4], true[:, 4]), arrays["lgd"], atol=1e-6)


def test_verdicts(golden):
    exact = PROTOCOLS["exact"]
    protocols = {
        "reference": PROTOCOLS["crog"],
        "exact": exact,
        "exact_resized": replace(exact, resizes_labels=True),
    }
    for sample in golden("j_index.json"):
        pred, true = np.reshape(sample["pred"], (-1, 5)), np.array(sample["true"])
        for name, protocol in protocols.items():
            hit = hits(pred, true, protocol)
            assert [hit[:1].any(), hit.any()] == sample[name], (name, sample["kind"])
        assert true.tolist() == sample["true"]


def test_conventions(golden):
    given = golden("conventions.json")
    ocid = from_ocid_corners(np.array(given["ocid_vlg"]["corners_xy"]))
    same_rectangles(ocid, given["ocid_vlg"]["rect"])
    same_corners([box_points(rectangle) for rectangle in ocid], given["ocid_vlg"]["drawn_corners_xy"], 1.001)
    rounded = "\n".join(
        " ".join(str(np.round(float(cell))) for cell in line.split())
        for line in given["cornell"]["text"].split("\n")
    )
    read = {
        "grasp_anything": from_anything_rows(np.array(given["grasp_anything"]["rows"]), "rows"),
        "jacquard": parse_jacquard(given["jacquard"]["text"]),
        "cornell": parse_cornell(rounded),
    }
    for name, rectangles in read.items():
        grasps, parsed = checked_label(name, "it", rectangles, None).grasps, given[name]["parsed"]
        same_rectangles(grasps, [one["rect"] for one in parsed])
        if name != "cornell":  # whose rounded corners make no exact rectangle
            same_corners(to_corners(grasps), [one["corners_xy"] for one in parsed], 1e-3)


def test_the_originals_split(golden):
    given = golden("md5_split.json")
    assert [bucket(one["sample_id"]) for one in given["ids"]] == [one["bucket"] for one in given["ids"]]
    assert all(bucket(sample_id(one["sample"])) == one["bucket"] for one in given["without_id"])
    entries = Entries([Entry(one["sample_id"], one["sample_id"].split("_")[0]) for one in given["ids"]])
    splits = training_data(
        LabelIndex([Source("ids", entries, None)], []), None, GraspConfig(split_by="reference")
    ).splits
    assert splits["val"].tolist() == [row for row, one in enumerate(given["ids"]) if one["val_at_10"]]


def test_the_originals_split_leaks_as_much_and_ours_never(golden):
    """The official objects are not at hand, so photos of one or two objects are made up to fit the first row.

    A photo with k samples is validated with chance 1 - 0.9^k, and is also trained on unless all k are.
    """
    given = golden("md5_split.json")["leak_by_parts_per_object"]
    pairs = round(given["1"]["also_in_train"] / 0.18)
    objects = [2] * pairs + [1] * round((given["1"]["val_images"] - 0.19 * pairs) / 0.1)
    for parts, counts in given.items():
        ids = [
            (scene, o, p) for scene, count in enumerate(objects) for o in range(count) for p in range(int(parts))
        ]
        entries = Entries([Entry(f"{scene:064x}_{o}_{p}", f"{scene:064x}") for scene, o, p in ids])
        catalogue, scenes = LabelIndex([Source("ids", entries, None)], []), np.array(ids)[:, 0]
        for rule, leak in {"scene": 0, "reference": counts["also_in_train"] / counts["val_images"]}.items():
            splits = training_data(catalogue, None, GraspConfig(split_by=rule)).splits
            train, val = (set(scenes[splits[name]]) for name in ("train", "val"))
            assert len(train & val) / len(val) == pytest.approx(leak, abs=4 * (leak * (1 - leak) / len(val)) ** 0.5)
        assert len(val) == pytest.approx(counts["val_images"], rel=0.1)


def test_tokens(golden):
    for one in golden("tokens.json"):
        assert tokenize([one["text"]], len(one["ids"]))[0].tolist() == one["ids"]


def test_the_full_model_has_the_published_keys(golden):
    with torch.device("meta"):
        network = GraspNetwork(GraspConfig(outputs="both").to_dict())
    assert {name: list(value.shape) for name, value in network.state_dict().items()} == golden(
        "state_dict_rn50.json"
    )
    assert sum(parameter.numel() for parameter in network.parameters()) == 147_112_290


@pytest.fixture
def tiny(golden, tmp_path):
    """The golden network, by way of a checkpoint as CROG saves it, and a function that runs it."""
    config, arrays = golden("tiny_config.json"), golden("tiny_model.npz")
    weights = {f"module.{name}": value for name, value in golden("tiny_weights.safetensors").items()}
    torch.save({"epoch": 1, "state_dict": weights}, tmp_path / "last_model.pth")
    found = import_model(
        tmp_path / "last_model.pth", ImportOptions(heads=config["num_head"], max_tokens=config["word_len"])
    )
    network = GraspNetwork(found.description["architecture"] | {"dropout": config["dropout"]})
    network.load_state_dict(found.tensors)
    assert sum(parameter.numel() for parameter in network.parameters()) == config["parameters"]
    arrays = {name: torch.from_numpy(value) for name, value in arrays.items()}
    tokens, (mean, std) = arrays["tokens"].long(), network.pixel_range

    def run():
        words, sentence = network.backbone(tokens)
        text = Words(words, tokens == 0, sentence)
        return network(arrays["image"].float() * std + mean, text, torch.arange(len(tokens))), text

    return network, run, arrays


def test_the_tiny_network_in_evaluation(tiny):
    network, run, arrays = tiny
    seen = {}
    for name, part in {"visual": network.backbone.visual, "neck": network.neck, "decoder": network.decoder}.items():
        part.register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    network.eval()
    with torch.no_grad():
        maps, text = run()
    seen |= dict(zip(("c3", "c4", "c5"), seen.pop("visual"), strict=True))
    for name, value in (seen | {"words": text.words, "sentence": text.sentence, "maps": maps}).items():
        close(value, arrays[name], atol=2e-4, err_msg=name)


def test_the_tiny_network_in_training(tiny):
    network, run, arrays = tiny
    maps, targets = run()[0], arrays["targets"].float()[..., ::4, ::4]
    close(targets, arrays["train_targets"], atol=0)
    close(maps.detach(), arrays["train_maps"], atol=1e-3)
    terms = torch.stack([term.mean() for term in reference_losses(maps, targets, None).values()])
    close(terms.detach(), arrays["loss_terms"], atol=1e-4)
    close(terms.sum().detach(), arrays["loss"], atol=1e-4)
    terms.sum().backward()
    assert (names := [name for name in arrays if name.startswith("grad.")])
    for name in names:
        assert (network.get_parameter(name[5:]).grad - arrays[name]).norm() <= 0.02 * arrays[name].norm(), name
