"""What every recipe promises to a request: it takes effect or is refused, and what was kept on purpose stays."""

import shutil

import own_parts
import pytest
import torch
import yaml
from jobs import on_ranks
from support import assert_agree, assert_identical, cli, column, contents, records, saved_steps, succeed
from test_conformance import trained_cases

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runs.models import open_model
from researchkit.engine.runs.opening import _nearest_preset
from researchkit.engine.runs.scores import direction_of

RUN = {"steps": 4, "log_every": 1, "eval_every": 4, "save_every": 1, "device": "cpu"}
RUN |= {"schedule": "cosine", "warmup_steps": 0, "min_lr": 0, "keep_every": 2}


case = trained_cases(RUN)


def differ(ours, theirs):
    return any(not torch.equal(ours[name], theirs[name]) for name in ours)


def test_more_steps_learn_and_milestones_stay(case, tmp_path):
    run = shutil.copytree(case.reference, tmp_path / "run")
    succeed(cli(case.name, "train", "--out", run, "--steps", 7, "--keep-every", 0, "--eval-every", 0))
    rates = column(run, "lr")
    assert rates[5] == rates[1] > rates[6] > rates[7] > 0
    assert differ(open_model(run, weights="raw").tensors, open_model(run, 4, "raw").tensors)
    assert saved_steps(run) == [2, 4, 6, 7]


@pytest.mark.slow
def test_a_new_cycle_resumes_exactly(case, tmp_path):
    whole, broken = (shutil.copytree(case.reference, tmp_path / name) for name in ("whole", "broken"))
    case.learner(whole, steps=8).run()
    with pytest.raises(ConnectionError):
        case.learner(broken, steps=8, cbs=own_parts.Fail(7)).run()
    succeed(cli(case.name, "train", "--out", broken, "--device", "cpu"))
    assert_identical(broken, whole)


DESCRIPTIVE = {"val/focal_length_mean", "val/translation_norm"}  # neither more nor less is better


def test_each_score_knows_its_direction(case):
    learn = case.learner(None)
    scores = learn.validate().keys() - DESCRIPTIVE
    weights = {name: weight for name, (_, weight) in learn.validation.kinds.items()}
    for name in scores:
        more_is_better = name.endswith(("accuracy", "psnr", "j1", "j5", "mask_iou")) or name.startswith("val/pr")
        assert direction_of(name, learn.recipe.directions, weights) == ("max" if more_is_better else "min"), name
    case.learner(None, keep_best=sorted(scores))


@pytest.mark.slow
def test_the_best_checkpoint_has_the_best_score(case, tmp_path):
    names = [name for name in records(case.reference)[-1] if name.startswith("val/") and name not in DESCRIPTIVE]
    case.learner(tmp_path, eval_every=1, keep_best=names).run()
    for name in names:
        scores = column(tmp_path, name)
        best = max if direction_of(name, find_recipe(case.name).directions, {}) == "max" else min
        assert scores[open_model(tmp_path, f"best:{name}").step] == best(scores.values())


def test_a_best_that_cannot_be_kept_is_refused(case, tmp_path):
    for flags, expected in [(["val/lsos"], "val/loss"), (["val/loss", "--eval-every", 0], "eval_every is 0")]:
        refused = cli(*case.train(tmp_path / "run", "--keep-best", *flags))
        assert refused.status == 2 and expected in refused.err and not (tmp_path / "run").exists()
    scores = case.learner(None, metrics=own_parts.quarter).validate()
    own = next(name for name in scores if name.endswith("/quarter"))
    with pytest.raises(rk.UserError, match=f"{own}:max"):
        case.learner(None, metrics=own_parts.quarter, keep_best=own)
    case.learner(None, metrics=own_parts.quarter, keep_best=f"{own}:max")


def test_run_saves_what_fit_learned(case, tmp_path):
    learn = case.learner(tmp_path)
    learn.fit(1, cbs=own_parts.Stop(2))
    fitted = {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}
    learn.run()
    torch.testing.assert_close(rk.load(tmp_path / "fitted").state_dict(), fitted, rtol=0, atol=0)
    assert str(tmp_path / "fitted") in (tmp_path / "log.txt").read_text()
    assert_identical(tmp_path, case.reference)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_requests_hold_on_two_processes(case, tmp_path, parallel):
    def train():
        learn = case.learner(tmp_path, parallel=parallel, keep_best="val/loss")
        learn.fit(1, cbs=own_parts.Stop(2))
        learn.run()

    on_ranks(2, train)
    assert_agree(tmp_path, case.reference)
    assert open_model(tmp_path / "fitted").step == 2 and open_model(tmp_path, "best").step == 4


def test_assignments_take_effect_or_are_refused(case, tmp_path):
    learn = case.learner(tmp_path, steps=1, eval_every=0)
    for name, advice in {"loss_func": "loss=", "model": "model=", "opt_func": "opt=", "dls": "data="}.items():
        with pytest.raises(rk.UserError, match=advice):
            setattr(learn, name, torch.nn.Identity())
    with pytest.raises(rk.UserError, match="betas="):
        learn.moms = (0.9, 0.8, 0.9)
    with pytest.raises(rk.UserError, match="batch_size="):
        learn.dls.train.bs = 2
    learn.dls.bs = 2
    with pytest.raises(rk.UserError, match="batch_size="):
        learn.run()
    del learn.dls.bs
    learn.lr = 0.05
    learn.run()
    assert (
        column(tmp_path, "lr") == {1: 0.05} and yaml.safe_load((tmp_path / "config.yaml").read_text())["lr"] == 0.05
    )


INPUT_SIZES = ("image_size", "video_size", "num_frames", "window_length")


@pytest.mark.parametrize(
    "source", ["model folder", *(pytest.param(one, marks=pytest.mark.slow) for one in ("run", "export"))]
)
def test_fine_tuning_keeps_the_preset_and_the_input_size(case, tmp_path, monkeypatch, source):
    kind = find_recipe(case.name)
    monkeypatch.setattr(kind, "presets", {**kind.presets, "other": {**kind.presets["tiny"], "lr": 0.0123}})
    settings = {name: value for name, value in case.example.settings.items() if name != "lr"}
    settings |= {"data": case.example.data, "steps": 0}
    first = rk.learner(case.name, preset="other", out=tmp_path / "run", **settings).run()
    assert "preset other" in (tmp_path / "run" / "log.txt").read_text().splitlines()[0]
    start = tmp_path / "run"
    if source == "model folder":
        start = shutil.copytree(start / "model", tmp_path / "copy")
    if source == "export":
        succeed(cli(case.name, "export", start, "--out", tmp_path / "export"))
        start = tmp_path / "export"
    settings = {name: value for name, value in settings.items() if name not in INPUT_SIZES}
    tuned = rk.learner(case.name, init_from=start, **settings).config
    assert (tuned.preset, tuned.lr) == ("other", 0.0123)
    for name in INPUT_SIZES:
        assert getattr(tuned, name, None) == getattr(first.config, name, None)


SIZES = {
    "batch_size",
    "count",
    "pasted",
    "fid_samples",
    "repeats",
    "seconds",
    "sampling_steps",
    "rounds",
    "context",
}
SIZES |= {*INPUT_SIZES, "clip_frames"}


def test_a_size_past_its_limit_is_refused(case, tmp_path):
    kind, huge = find_recipe(case.name), 32 * 10**7
    for settings in (kind.config_class, kind.eval_options, kind.import_options):
        for name in sorted(SIZES & settings.hints().keys()):
            if name != "sampling_steps" and (name != "batch_size" or settings is kind.config_class):
                with pytest.raises(rk.UserError, match="over the limit"):
                    settings().updated({name: huge})
    out = tmp_path / case.example.predict_out
    for name in sorted((SIZES - {"batch_size"} | {"steps"}) & kind.predict_options.hints().keys()):
        flags = list(case.example.predict_flags)
        if (flag := f"--{name.replace('_', '-')}") in flags:
            del flags[flags.index(flag) : flags.index(flag) + 2]
        refused = cli(case.name, "predict", case.reference, *flags, flag, huge, "--out", out)
        assert refused.status == 2 and "over the limit" in refused.err and not out.exists(), name


def test_a_model_that_records_no_preset_gets_the_one_of_its_shape(case):
    kind = find_recipe(case.name)
    taken = kind.settings_of(open_model(case.reference).description).keys()
    for name, preset in kind.presets.items():
        values = kind.config_class().updated(preset).to_dict()
        shape = {setting: values[setting] for setting in taken}
        found = kind.config_class().updated(kind.presets[_nearest_preset(kind, shape)]).to_dict()
        assert shape.items() <= found.items(), name


@pytest.mark.slow
def test_a_resumed_run_refuses_what_would_change_it(case):
    before = contents(case.reference)
    for flags in (["--seed", 5], ["--no-nesterov"]):
        refused = cli(case.name, "train", "--out", case.reference, *flags)
        assert refused.status == 2 and "cannot resume" in refused.err
    assert contents(case.reference) == before
