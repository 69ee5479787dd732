"""The verbs, as a user runs them."""

import csv
import pickle

import numpy as np
import pytest
import torch
from support import cli, column, losses, spawn, succeed

import researchkit as rk
from researchkit.media.video import Video
from researchkit.motion.gaits import write_gaits
from researchkit.motion.metrics import NOT_ENOUGH, Movements, Summary

PROMPTS = ("--text", "a person walks", "--seconds", 0.5, "--text", "$(sits) <b>", "--seconds", 0.25)


def predict(model, out, *flags):
    succeed(cli("motion", "predict", model, *flags, "--out", out))
    return out


def test_predict_writes_each_format(run, gaits, tmp_path):
    joints = np.load(predict(run, tmp_path / "m.npy", *PROMPTS, "--seed", 1))
    assert joints.shape == (15, 22, 3) and joints.dtype == np.float32
    same = rk.load(run).predict(["a person walks", "$(sits) <b>"], [0.5, 0.25], seed=1)
    np.testing.assert_array_equal(joints, same.joints)
    np.testing.assert_array_equal(
        np.load(predict(run, tmp_path / "f.npy", *PROMPTS, "--seed", 1, "--features")), same.features
    )
    assert not np.array_equal(joints, np.load(predict(run, tmp_path / "n.npy", *PROMPTS, "--seed", 2)))
    assert "Frames: 15" in predict(run, tmp_path / "m.BVH", *PROMPTS).read_text()
    assert np.load(predict(run, tmp_path / "m.npz", *PROMPTS))["poses"].shape == (15, 156)
    video = Video(predict(run, tmp_path / "m.mp4", *PROMPTS, "--beside", gaits / "walk_000.bvh"))
    first, last = video.frames([0, 14]).astype(int)
    assert (len(video), video.fps, first.shape) == (15, 20, (480, 960, 3))
    assert np.abs(first[100, 3] - last[100, 3]).max() > 10, "each prompt has its own tint"


@pytest.mark.parametrize(
    "flags, out, expected",
    [
        ([], "m.npy", "--text"),
        (["--text", "a"], "m.fbx", "no motion format"),
        (["--text", "a", "--text", "b", "--text", "c", "--seconds", 1, "--seconds", 1], "m.npy", "3 texts and 2"),
        (["--text", "a", "--seconds", 0], "m.npy", "at least a frame"),
        (["--text", "a", "--sampling-steps", 3], "m.npy", "multiple of the band"),
        (["--text", "a", "--history", "nowhere.bvh"], "m.npy", "nowhere.bvh"),
    ],
)
def test_predict_refuses(run, tmp_path, flags, out, expected):
    outcome = cli("motion", "predict", run, *flags, "--out", tmp_path / out)
    assert outcome.status == 2 and expected in outcome.err and not list(tmp_path.iterdir())


def evaluate(run, data, *flags):
    return cli("motion", "eval", run, "--data", data, *flags, "--json").json()


def test_eval_without_an_evaluator(run, gaits, tmp_path):
    facts = evaluate(run, gaits, "--per-sample", tmp_path / "s.csv", "--repeats", 2)
    rows = list(csv.DictReader((tmp_path / "s.csv").open()))
    assert facts["extractor"] == "kinematic" and facts["fid"] > 0 and facts["fid_ci95"] > 0
    assert facts["diversity"] == NOT_ENOUGH and 0 <= facts["foot_skate"] <= 1
    trained = rk.learner("motion", config=run / "config.yaml", out=None).recipe.data.splits
    assert [row["clip"] for row in rows] == [entry.clip.name for entry in trained["val"].entries]
    assert np.mean([float(row["jitter"]) for row in rows]) == pytest.approx(evaluate(run, gaits)["jitter"])
    assert evaluate(run, gaits, "--limit", 2)["fid"] == NOT_ENOUGH
    assert "no test samples" in cli("motion", "eval", run, "--data", gaits, "--split", "test").err


def test_eval_writes_clips_beside_another_models(run, gaits, tmp_path):
    evaluate(run, gaits, "--limit", 1, "--clips", tmp_path / "a")
    evaluate(run, gaits, "--limit", 1, "--clips", tmp_path / "b", "--beside", tmp_path / "a")
    assert sorted(path.parent.name for path in (tmp_path / "b").glob("*/*/*")) == ["feature", "text", "video"]
    assert Video(next((tmp_path / "b").rglob("*.mp4"))).frames([0]).shape[2] == 3 * 480


@pytest.fixture
def evaluator(tmp_path):
    torch.manual_seed(0)
    (folder := tmp_path / "t2m" / "glove").mkdir(parents=True)
    networks = {"movement_encoder": Movements(259, 8, 6), "motion_encoder": Summary(6, 5, 4)}
    networks["text_encoder"] = Summary(7, 5, 4, 15)
    torch.save(
        {name: one.state_dict() for name, one in networks.items()} | {"epoch": 3}, folder.parent / "finest.tar"
    )
    words = {word: row for row, word in enumerate("unk sos eos person walks runs someone".split())}
    (folder / "our_vab_idx.pkl").write_bytes(pickle.dumps(words))
    arrays = {"our_vab_data": np.eye(7), "mean": np.zeros(263), "std": np.ones(263)}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder.parent


def test_eval_with_the_t2m_evaluator(run, gaits, evaluator):
    facts = evaluate(
        run, gaits, "--evaluator", evaluator, "--split", "all", "--diversity-pairs", 40, "--repeats", 2
    )
    assert (
        facts["extractor"] == "t2m" and facts["fid"] > 0 and facts["diversity"] > 0 and facts["matching_ci95"] > 0
    )
    assert 0 <= facts["gt_r_precision_1"] <= facts["gt_r_precision_3"] <= 1 and "no word tags" in facts["protocol"]
    assert evaluate(run, gaits, "--evaluator", evaluator)["r_precision_1"] == NOT_ENOUGH


def test_a_vocabulary_with_a_payload_is_refused(run, gaits, evaluator, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (evaluator / "glove" / "our_vab_idx.pkl").write_bytes(pickle.dumps({"unk": Payload()}))
    outcome = cli("motion", "eval", run, "--data", gaits, "--evaluator", evaluator)
    assert outcome.status == 2 and "our_vab_idx.pkl" in outcome.err and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_two_processes_score_as_one(run, gaits):
    flags = ("--split", "all", "--batch-size", 8)
    two, one = (
        spawn("motion", "eval", run, "--data", gaits, *flags, "--json", processes=2).json(),
        evaluate(run, gaits, *flags),
    )
    assert two == {
        name: pytest.approx(value, rel=1e-5) if isinstance(value, float) else value for name, value in one.items()
    }


def test_training_writes_clips_of_each_data_set_and_scores(train, gaits, evaluator, tmp_path):
    other = write_gaits(tmp_path / "my takes", 10, frames=10, seed=1)
    flags = ("--data", other, "--val-share", 0.4, "--preview-clips", 1, "--evaluator", evaluator)
    succeed(train(gaits, tmp_path / "run", *flags))
    names = " ".join(path.name for path in (tmp_path / "run" / "media").iterdir())
    assert "my_takes" in names and gaits.name in names and column(tmp_path / "run", "val/fid")[4] > 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--attention", "full", "--noise-type", "diffusion", "--prediction", "eps"],
        ["--attention", "causal", "--noise-type", "exponential", "--kinematic-loss", "hml263_trace"],
        ["--follow-path", "--kinematic-loss", "hml263_path260", "--prediction", "vel", "--corrected"],
    ],
)
def test_variants_learn_and_score(train, gaits, tmp_path, flags):
    succeed(train(gaits, tmp_path, "--steps", 20, "--eval-every", 5, *flags))
    assert column(tmp_path, "val/loss")[20] < column(tmp_path, "val/loss")[5]
    assert evaluate(tmp_path, gaits, "--split", "all", "--limit", 5)["fid"] > 0


def test_fine_tuning_keeps_the_models_statistics(train, run, tmp_path):
    other = write_gaits(tmp_path / "data", 2, frames=10, seed=5)
    succeed(train(other, tmp_path / "tuned", "--init-from", run))
    succeed(train(other, tmp_path / "fresh"))
    old, tuned, fresh = (rk.load(path) for path in (run, tmp_path / "tuned", tmp_path / "fresh"))
    for name in ("mean", "std", "text_mean", "text_std"):
        assert getattr(tuned, name).equal(getattr(old, name)) and not getattr(fresh, name).equal(getattr(old, name))


def test_pooled_text_is_the_mean_token_at_length_one(train, gaits, tmp_path):
    succeed(train(gaits, tmp_path / "run", "--pool-text", "--no-standardise-text"))
    model = rk.load(tmp_path / "run")
    (pooled,) = model.encode(["a person walks"])
    (tokens,) = model.text_encoder.each(["a person walks"])
    assert len(tokens) > 1
    torch.testing.assert_close(pooled, (tokens.sum(0) / tokens.sum(0).norm())[None])


@pytest.mark.parametrize("variant", [[], ["--follow-path"], ["--attention", "full"]], ids=" ".join)
def test_the_geometric_losses_join_the_loss(train, gaits, tmp_path, variant):
    flags = ["--acceleration-weight", 3, "--contact-weight", 5, "--optimizer", "muon", "--log-every", 1, *variant]
    succeed(train(gaits, tmp_path, *flags))
    loss, denoising, acceleration, contact = (
        column(tmp_path, name)[1] for name in ("loss", "denoising", "acceleration", "contact")
    )
    assert min(acceleration, contact) > 0 and loss == pytest.approx(denoising + 3 * acceleration + 5 * contact)


def test_the_geometric_losses_need_a_predicted_pose(train, gaits, tmp_path):
    assert "--prediction x0" in train(gaits, tmp_path, "--contact-weight", 1, "--prediction", "vel").err


def test_import_round_trips_a_model_with_its_average_and_loss(train, gaits, tmp_path):
    succeed(train(gaits, tmp_path / "run", "--no-standardise-text"))
    raw, ema = (rk.load(tmp_path / "run", weights=kind) for kind in ("raw", "ema"))
    state = {f"model.{key}": value for key, value in raw.network.state_dict().items()}
    state |= {"mean": raw.mean, "std": raw.std, "loss_matrix": 2 * torch.eye(263)}
    shadows = [value.detach() for value in ema.network.parameters()]
    torch.save({"state_dict": state, "ema_state": {"shadow_params": shadows}}, file := tmp_path / "last.ckpt")
    flags = ("--heads", 2, "--band", 2, "--prediction", "x0", "--text-encoder", "words")
    for kind, model in {"raw": raw, "ema": ema}.items():
        succeed(cli("motion", "import", file, *flags, "--weights", kind, "--out", tmp_path / kind))
        imported = rk.load(tmp_path / kind).predict("walk", 0.3, guidance=2)
        np.testing.assert_array_equal(imported.joints, model.predict("walk", 0.3).joints)
    np.testing.assert_array_equal(np.load(tmp_path / "ema" / "loss_matrix.npy"), 3 * np.eye(263))
    succeed(
        train(
            gaits,
            tmp_path / "more",
            "--init-from",
            tmp_path / "ema",
            "--loss-matrix",
            tmp_path / "ema" / "loss_matrix.npy",
        )
    )
    assert losses(tmp_path / "more")[1] > 1.9 * column(tmp_path / "more", "mse")[1]
    for content, expected in [
        ({"state_dict": state, "ema_state": {"shadow_params": shadows[::-1]}}, "line up"),
        ({"a": raw.mean}, "not a checkpoint"),
    ]:
        torch.save(content, file)
        outcome = cli("motion", "import", file, *flags, "--out", tmp_path / "bad")
        assert outcome.status == 2 and expected in outcome.err and "last.ckpt" in outcome.err


@pytest.mark.slow
def test_a_grid_of_tokens_trains_and_is_imported(train, tmp_path):
    for name in ("new_joint_vecs", "texts"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for number in range(4):
        np.save(
            tmp_path / "data" / "new_joint_vecs" / f"{number}.npy",
            np.random.default_rng(number).normal(size=(9, 138)),
        )
        (tmp_path / "data" / "texts" / f"{number}.txt").write_text("walk#walk/VERB#0#0")
    own = ("--spatial-shape", 2, 3, "--rope-split", 2, 1, 1, "--cross-rope", "--prediction", "x0")
    succeed(train(tmp_path / "data", tmp_path / "run", *own, "--no-standardise-text", "--no-band-tail"))
    model = rk.load(tmp_path / "run")
    state = {f"model.{key}": value for key, value in model.network.state_dict().items()}
    assert state["model.patch_embedding.weight"].shape == (16, 23)
    torch.save({"state_dict": state | {"mean": model.mean, "std": model.std}}, file := tmp_path / "last.ckpt")
    succeed(
        cli(
            "motion",
            "import",
            file,
            *own,
            "--heads",
            2,
            "--band",
            2,
            "--text-encoder",
            "words",
            "--out",
            tmp_path / "in",
        )
    )
    np.testing.assert_array_equal(
        rk.load(tmp_path / "in").predict("walk", 0.2).features, model.predict("walk", 0.2).features
    )
    refused = train(tmp_path / "data", tmp_path / "other", "--spatial-shape", 2, 2)
    assert refused.status == 2 and "must divide the 138 channels" in refused.err
