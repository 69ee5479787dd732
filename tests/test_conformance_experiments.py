"""What every recipe promises to an experiment: swapping, fine-tuning, freezing, forking, scoring and sharing."""

import csv
import json
import math
import shutil

import own_parts
import pytest
import torch
import yaml
from safetensors.torch import load_file
from small_models import save_autoencoder, save_image_encoder, save_text_encoder
from support import assert_identical, cli, column, contents, final_tensors, losses, succeed
from test_conformance import trained_cases

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runs.opening import Shifted

RUN = {"preset": "tiny", "steps": 6, "log_every": 1, "eval_every": 6, "save_every": 3, "device": "cpu"}
RUN |= {"ema_decay": 0.5, "schedule": "cosine", "keep_best": ["val/loss"]}
BRIEF = {"steps": 2, "eval_every": 0}


case = trained_cases(RUN)


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def level(case, value):
    return {"name": "own_parts:level", "args": {"value": value, "axes": own_parts.LOSS_AXES.get(case.name, 1)}}


def test_a_file_names_every_kind_of_part(case, tmp_path):
    named = {
        "model": f"own_parts:network(recipe={case.name!r})",
        "loss": level(case, 3.0),
        "cbs": "own_parts:Plans",
    }
    named |= {"opt": "torch.optim:RMSprop(alpha=0.9)", "steps": 2}
    named["metrics"] = ["own_parts:quarter", "own_parts:batch_mean", "own_parts:row_means"]
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(yaml.safe_load(case.config.read_text()) | named))
    run, flags = tmp_path / "run", ("--config", tmp_path / "own.yaml", "--data", case.example.data)
    scores = cli(case.name, "train", *flags, "--out", run, "--json").json()
    terms = [name for name in scores if name.endswith("/quarter")]
    assert terms and [scores[name] for name in terms] == pytest.approx([0.25] * len(terms))
    assert [*losses(run).values(), scores["val/loss"]] == pytest.approx([3.0 * len(terms)] * 3, rel=1e-5)
    means = [scores[terms[0].replace("quarter", name)] for name in ("batch_mean", "row_means")]
    assert means[0] == pytest.approx(means[1], abs=1e-5)
    assert any(name.endswith("/square_avg") for name in final_tensors(run))
    assert (run / "code" / "own_parts.py").exists()

    learn = rk.learner(case.name, config=run / "config.yaml")
    assert learn.step == 2 and learn.optimizer.defaults["alpha"] == 0.9 and isinstance(learn.plans, own_parts.Plans)
    other = cli(case.name, "train", *flags, "--out", run, "--opt", "torch.optim:RMSprop(alpha=0.8)")
    assert other.status == 2 and "alpha=0.9" in other.err
    refused = cli(
        case.name, "predict", run, *case.example.predict_flags, "--out", tmp_path / case.example.predict_out
    )
    assert refused.status == 2 and "own_parts:network" in refused.err and "--trust-code" in refused.err
    assert case.predict(run, tmp_path / "trusted", "--trust-code")
    assert any(name.endswith("mark") for name in rk.load(run, trust_code=True).state_dict())


@pytest.mark.slow
def test_a_sampler_decides_the_batches(case, tmp_path):
    ahead, plans = Shifted(case.learner(None).dls.train_ds.sampler, 5), own_parts.Plans()
    case.learner(tmp_path, sampler=ahead, cbs=plans, **BRIEF).run()
    assert plans.seen[1] == [index for rows in ahead.sampler(6).values() for index in rows.indices]


MISFITS = {
    "a model's signature": lambda case: {"model": torch.nn.Linear(2, 2)},
    "a model's shape": lambda case: {"model": f"own_parts:Narrow(recipe={case.name!r})"},
    "a loss's signature": lambda case: {"loss": lambda only: only},
    "a loss's shape": lambda case: {"loss": own_parts.batch_mean},
    "a metric's shape": lambda case: {"metrics": lambda *_: torch.zeros(101)},
    "no data set": lambda case: {"dataset": 42},
    "a data set's items": lambda case: {"dataset": [object()] * 40},
    "an iterator for a sampler": lambda case: {"sampler": torch.utils.data.RandomSampler(range(9))},
    "a transform's shape": lambda case: {"transform": lambda sample: sample[None]},
    "no optimiser": lambda case: {"opt": lambda groups, lr: None},
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_part_that_does_not_fit_is_refused_before_training(case, tmp_path, misfit):
    (kind,) = parts = MISFITS[misfit](case)
    data = {} if kind == "dataset" else {"data": case.example.data}
    with pytest.raises(rk.UserError, match=f"(?s)cannot use your {kind}: .*expected:\n  {kind}: "):
        rk.learner(case.name, config=case.config, out=tmp_path / "run", **data, **parts)
    assert not (tmp_path / "run").exists()


def test_fine_tuning_reports_and_freezing_holds(case, tmp_path):
    before, learn = weights(case.reference), case.learner(None, init_from=case.reference)
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)
    trainable = [name for name, parameter in learn.model.named_parameters() if parameter.requires_grad]
    layer = [name for name in trainable if name.endswith(".weight")][-1].removesuffix(".weight")
    flags = ("--init-from", case.reference, "--steps", 3, "--eval-every", 0, "--weight-decay", 0.1)
    said = succeed(cli(*case.train(tmp_path, *flags, "--freeze", layer, "--freeze", "*.bias"))).err
    assert f"loaded {len(before)} of the model's {len(before)} tensors" in said and "made anew: " in said
    held = {name for name in trainable if name.startswith(f"{layer}.") or name.endswith(".bias")}
    moved = {name for name in trainable if not torch.equal(weights(tmp_path)[name], before[name])}
    assert not moved & held and len(moved) > len(set(trainable) - held) / 2
    assert not any(f"optimizer/model.{layer}." in name for name in final_tensors(tmp_path))
    refused = cli(*case.train(tmp_path / "typo", "--freeze", "no_such_layer"))
    assert refused.status == 2 and "matches nothing" in refused.err and not (tmp_path / "typo").exists()


def test_each_named_term_of_a_loss_is_logged_and_their_sum_is_minimised(case):
    scores = case.learner(
        None, loss=f"own_parts:two_levels(axes={own_parts.LOSS_AXES.get(case.name, 1)})"
    ).validate()
    seconds = [name for name in scores if name.endswith("/second")]
    assert seconds and scores["val/loss"] == pytest.approx(3.0 * len(seconds))
    for name in seconds:
        assert (scores[name.replace("second", "mse")], scores[name]) == pytest.approx((1, 2))


def test_a_random_transform_changes_training_alone_and_is_keyed(case):
    plain, learn = case.learner(None), case.learner(None, transform=own_parts.speckled)
    torch.manual_seed(0)
    first, again, untouched = (tensors_of(one.dls.train.one_batch()) for one in (learn, learn, plain))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not all(map(torch.equal, first, untouched))
    torch.testing.assert_close(*(tensors_of(one.dls.valid.one_batch()) for one in (learn, plain)), rtol=0, atol=0)


def tensors_of(batch):
    parts = [part for micro_batch in batch.micro_batches for part in micro_batch.values()]
    return [value for part in parts for value in part.values() if isinstance(value, torch.Tensor)]


@pytest.mark.slow
def test_a_run_with_a_random_transform_resumes_exactly(case, tmp_path):
    case.learner(tmp_path / "whole", transform="own_parts:speckled").run()
    with pytest.raises(ConnectionError):
        case.learner(tmp_path / "broken", transform="own_parts:speckled", cbs=own_parts.Fail(5)).run()
    assert cli(*case.train(tmp_path / "broken")).status == 2
    succeed(cli(*case.train(tmp_path / "broken", "--transform", "own_parts:speckled", "--workers", 1)))
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert losses(tmp_path / "whole") != losses(case.reference)


DEPTHS = {"encoder": "num_hidden_layers", "grasp": "decoder_layers", "motion": "depth"}
DEPTHS |= {"groupdiff": "depth", "views": "depth"}


def test_a_deeper_network_starts_as_the_stored_one_and_a_shallower_names_the_rest(case, tmp_path):
    if not (setting := DEPTHS.get(case.name)):
        pytest.skip("no setting is known for this recipe's depth")
    start = {"init_from": case.reference, "ema_decay": 0, "keep_best": [], "steps": 0}
    same = case.learner(None, **start)
    depth = getattr(same.config, setting)
    deeper = case.learner(tmp_path, **start, **{setting: depth + 1})
    assert any("new layers" in note and note.endswith(f".{depth}") for note in deeper.notes)
    assert deeper.validate()["val/loss"] == pytest.approx(same.validate()["val/loss"], rel=1e-5)
    deeper.run()
    shallower = case.learner(None, **start | {"init_from": tmp_path}, **{setting: depth})
    assert any("left out" in note and note.endswith(f".{depth}") for note in shallower.notes)
    torch.testing.assert_close(shallower.model.state_dict(), same.model.state_dict(), rtol=0, atol=0)


OTHER_RESOLUTION = {
    "encoder": {"image_size": 28},
    "grasp": {"image_size": 96},
    "groupdiff": {"image_size": 16},
    "motion": {"window_length": 24},
    "views": {"image_size": 16},
}


@pytest.mark.slow
def test_fine_tuning_takes_another_resolution(case, tmp_path):
    if not (other := OTHER_RESOLUTION.get(case.name)):
        pytest.skip("no setting is known for this recipe's resolution")
    learn = case.learner(tmp_path, init_from=case.reference / "model", **other, **BRIEF)
    before, now = weights(case.reference), learn.model.state_dict()
    new = [name for name in now if not torch.equal(now[name], before[name])]
    assert len(new) <= 1 and all(name in "".join(learn.notes) for name in new)
    assert math.isfinite(losses(learn.run().folder.path)[2])


def test_a_fork_with_no_change_is_its_parents_continuation(case, tmp_path):
    parent = shutil.copytree(case.reference, tmp_path / "parent")
    flags = ("--fork-from", parent / "checkpoints" / "step_00000003", "--out", fork := tmp_path / "fork")
    with pytest.raises(ConnectionError):
        rk.learner(case.name, fork_from=flags[1], out=fork, cbs=own_parts.Fail(5)).run()
    shutil.rmtree(parent)
    succeed(cli(case.name, "train", *flags))
    torch.testing.assert_close(final_tensors(fork), final_tensors(case.reference), rtol=0, atol=0)
    for key in ("loss", "lr", "grad_norm", "samples_seen", "val/loss"):
        assert column(fork, key) == {step: value for step, value in column(case.reference, key).items() if step > 3}
    recorded = json.loads((fork / "checkpoints" / "step_00000006" / "checkpoint.json").read_text())["parent"]
    assert (recorded["step"], recorded["run"]) == (3, json.loads((case.reference / "run.json").read_text())["id"])
    assert yaml.safe_load((fork / "config.yaml").read_text())["fork_from"] == str(flags[1])


@pytest.mark.slow
def test_a_fork_changes_only_what_it_is_told(case, tmp_path):
    start, rates = case.reference / "checkpoints" / "step_00000003", column(case.reference, "lr")
    lr = 2 * case.learner(None).config.peak_lr
    rk.learner(case.name, fork_from=start, out=tmp_path, lr=lr, min_lr=0, eval_every=0).run()
    ours, theirs = losses(tmp_path), losses(case.reference)
    assert (
        ours[4] == theirs[4] and ours[5] != theirs[5]
    )  # the same weights, samples and noise; then a longer stride
    assert column(tmp_path, "lr")[5] == pytest.approx(2 * rates[5], rel=0.05)
    counters = {float(value.max()) for name, value in final_tensors(tmp_path).items() if name.endswith("/step")}
    assert max(counters) == 6


@pytest.fixture(scope="module")
def evaluate(case, tmp_path_factory):
    quick = {"encoder": ("--probe-epochs", 1), "grasp": ("--pasted", 0), "views": ("--lpips", "never")}
    if case.name == "groupdiff":
        quick["groupdiff"] = ("--extractor", save_image_encoder(tmp_path_factory.mktemp("extractor")))

    def run(model, *flags, data=case.example.data):
        return cli(case.name, "eval", model, "--data", data, "--json", *quick.get(case.name, ()), *flags)

    return run


def scores_in(facts):
    return {name: value for name, value in facts.items() if isinstance(value, float)}


def test_eval_chooses_weights_and_its_scores_reach_table_and_card(case, evaluate, tmp_path):
    run = shutil.copytree(case.reference, tmp_path / "run")

    def scored(model, *flags):
        facts = evaluate(model, "--per-sample", tmp_path / "rows.csv", *flags).json()
        return facts, (tmp_path / "rows.csv").read_text()

    (last, rows), (raw, _) = scored(run), scored(run, "--weights", "raw", "--checkpoint", 3)
    assert [(facts["step"], facts["weights"]) for facts in (last, raw)] == [(6, "ema"), (3, "raw")]
    assert last["protocol"] and scores_in(last) and rows.count("\n") > 1
    assert scored(run, "--checkpoint", "best") == (last, rows)
    succeed(cli(case.name, "export", run, "--out", tmp_path / "early", "--weights", "raw", "--checkpoint", 3))
    before = contents(tmp_path / "early")
    assert scored(tmp_path / "early")[0] | {"notes": []} == raw and contents(tmp_path / "early") == before

    (name, value), table = next(iter(scores_in(last).items())), cli("compare", run, "--json").json()
    columns = {protocol: heading for heading, protocol in table["protocols"].items() if f"eval/{name} [" in heading}
    assert len(columns) == 3
    for protocol, heading in columns.items():
        expected = raw[name] if "checkpoint 3; raw weights" in protocol else value
        assert table["rows"][0]["metrics"][heading] == {"mean": expected, "std": None}
    card = (tmp_path / "early" / "README.md").read_text()
    assert card.count(f"| eval/{name} |") == 1 and f"| eval/{name} | {raw[name]:.4g} |" in card
    assert "ema_decay: 0.5" in card and "| val/loss |" not in card and str(tmp_path.parent) not in card
    for flags, expected in [(("--checkpoint", 4), "no checkpoint of step 4"), (("--split", "tset"), "tset")]:
        assert (outcome := evaluate(run, *flags)).status == 2 and expected in outcome.err


@pytest.mark.slow
def test_eval_scores_the_split_that_is_asked_for(case, evaluate, tmp_path):
    def rows(split, data):
        succeed(evaluate(model, "--split", split, "--per-sample", tmp_path / "rows.csv", data=data))
        with (tmp_path / "rows.csv").open() as file:
            return len(list(csv.DictReader(file)))

    model, data = shutil.copytree(case.reference / "model", tmp_path / "copy"), case.example.data
    assert 0 < rows("val", data) < rows("all", data) / 2
    assert (refused := evaluate(model, "--split", "test")).status == 2 and "test" in refused.err


COMPANIONS = {"tokenizer": save_autoencoder, "text_encoder": save_text_encoder}


def companion_of(case):
    return next((name for name in COMPANIONS if name in find_recipe(case.name).config_class.hints()), None)


def test_an_export_predicts_the_same_elsewhere_with_all_else_deleted(case, tmp_path):
    home, setting = tmp_path / "home", companion_of(case)
    local = {setting: COMPANIONS[setting](home / "frozen")} if setting else {}
    local |= {"patch_size": 2} if setting == "tokenizer" else {"freeze_text": True} if case.name == "grasp" else {}
    case.learner(home / "run", cache_dir=home / "cache", **local, **BRIEF).run()
    expected = case.predict(home / "run", tmp_path / "here")
    succeed(cli(case.name, "export", home / "run", "--out", home / "exported"))
    moved = (home / "exported").rename(tmp_path / "another disk")
    shutil.rmtree(home)
    assert case.predict(moved, tmp_path / "there") == expected
    assert not any(str(home).encode() in (moved / name).read_bytes() for name in ("config.json", "README.md"))
    succeed(cli(case.name, "export", moved, "--out", tmp_path / "again"))
    assert contents(tmp_path / "again") == contents(moved)


@pytest.mark.slow
def test_fine_tuning_takes_another_text_encoder(case, tmp_path):
    if companion_of(case) != "text_encoder":
        pytest.skip("this recipe reads no text")
    start = case.reference
    for number, width in enumerate([8, 8, 12]):  # from the example's own; to another of that shape; to a wider one
        encoder = save_text_encoder(tmp_path / f"encoder{number}", width, seed=number)
        learn = case.learner(tmp_path / f"run{number}", init_from=start, text_encoder=encoder, **BRIEF)
        before, now = weights(start), learn.model.state_dict()
        kept = {name for name in now if name in before and torch.equal(now[name], before[name])}
        assert len(kept) > len(now) / 2 and f"encoder{number}" in "".join(learn.notes)
        for name, tensor in load_file(encoder / "model.safetensors").items():
            assert all(torch.equal(now[own], tensor) for own in now if own.endswith(f"network.{name}"))
        start = learn.run().folder.path


@pytest.mark.slow
def test_the_stored_config_repeats_a_fork(case, tmp_path):
    start = case.reference / "checkpoints" / "step_00000003"
    reset = ("optimizer", "schedule", "data")
    rk.learner(case.name, fork_from=start, fork_reset=reset, out=tmp_path / "a", steps=5, eval_every=0).run()
    succeed(cli(case.name, "train", "--config", tmp_path / "a" / "config.yaml", "--out", tmp_path / "b"))
    assert_identical(tmp_path / "a", tmp_path / "b")
