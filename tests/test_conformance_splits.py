"""What every recipe promises of its scores: nothing that was trained on is called validation data."""

import csv
import json
import random
import re
import shutil
from collections import defaultdict
from importlib.metadata import entry_points

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import save_image_encoder
from support import cli, contents, sources_in, succeed
from test_conformance import Case

from researchkit.engine.recipe import find_recipe
from researchkit.groupdiff.metrics import Reference

RUN = {"preset": "tiny", "steps": 0, "eval_every": 0, "device": "cpu"}
QUICK = {"encoder": ("--probe-epochs", 0), "grasp": ("--pasted", 0), "views": ("--lpips", "never")}


class Sources:
    """The sources of a recipe's example, to be laid out anew. A copy's name holds its source's number."""

    def __init__(self, example):
        self.paths = sources_in(example.data)
        self.paths = [path for path in self.paths if path.suffix == self.paths[-1].suffix]  # one kind is enough
        self.numbers = set(range(len(self.paths)))
        self.table, self.rows = next(example.data.glob("*.csv"), None), defaultdict(list)
        for row in csv.DictReader(self.table.read_text().splitlines()) if self.table else ():
            self.column = next(iter(row))
            files = {name: example.data / row[name] for name in ("mask", "depth") if name in row}
            self.rows[example.data / row[self.column]].append(row | files)
        self.has_classes = self.paths[0].parent != example.data

    def lay_out(self, root, numbers, tag="", inner=""):
        """Copy those sources to root/[class]/inner, and add them to the table if the recipe has one."""
        for number in sorted(numbers):
            source = self.paths[number]
            folder = root / source.parent.name if self.has_classes else root
            copy = folder / inner / f"{tag}source{number}x{source.suffix}"
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copytree(source, copy) if source.is_dir() else shutil.copy(source, copy)
            for row in self.rows[source]:
                with (root / self.table.name).open("a", newline="") as file:
                    writer = csv.DictWriter(file, row)
                    if not file.tell():
                        writer.writeheader()
                    writer.writerow(row | {self.column: copy.relative_to(root)})
        return root


def numbers_in(names):
    return {int(number) for name in names for number in re.findall(r"source(\d+)x", str(name))}


@pytest.fixture(scope="module", params=sorted(entry_points(group="researchkit.recipes").names))
def case(request, tmp_path_factory):
    folder, recipe = tmp_path_factory.mktemp(request.param), find_recipe(request.param)
    example = recipe.example(folder / "example")
    share = {"val_share": 0.3} if "val_share" in recipe.config_class.hints() else {}
    (folder / "settings.yaml").write_text(yaml.safe_dump(example.settings | RUN | share))
    case = Case(request.param, example, folder / "settings.yaml", folder / "reference")
    case.sources, case.flags = Sources(example), QUICK.get(case.name, ())
    if case.name == "groupdiff":
        case.flags = ("--extractor", save_image_encoder(folder / "extractor"), "--count", 2)
    case.data = case.sources.lay_out(folder / "data", case.sources.numbers)
    case.trained, case.held = trained_and_held(train(case, case.reference, case.data))
    assert len(case.held) > 1 and case.trained | case.held == case.sources.numbers
    return case


def train(case, out, data, **settings):
    learn = case.learner(out, data=data, **settings)
    return learn.run() if out else learn


def trained_and_held(learn):
    splits = learn.recipe.sample_splits()
    assert [len(splits.rows[name]) for name in ("train", "val")] == [
        len(learn.dls.train_ds),
        len(learn.dls.valid_ds),
    ]
    return [numbers_in(map(splits.index.where, splits.rows[name].tolist())) for name in ("train", "val")]


def evaluate(case, model, data, *flags):
    """The result, and the sources that were really scored."""
    table, real, of_files = case.config.with_name("rows.csv"), [], Reference.of_files
    with pytest.MonkeyPatch.context() as patch:  # groupdiff's table lists generated images, and not real ones
        patch.setattr(
            Reference, "of_files", lambda files, *rest: real.extend(files.paths) or of_files(files, *rest)
        )
        outcome = cli(
            case.name, "eval", model, "--data", data, "--per-sample", table, "--json", *case.flags, *flags
        )
    facts = outcome.json()
    assert {"split", "samples", "protocol", "skipped", "left_out"} <= facts.keys()
    return facts, numbers_in(real or [line.partition(",")[0] for line in table.read_text().splitlines()])


def inspect(case, data, *flags):
    return cli(case.name, "inspect", "--config", case.config, "--data", data, *flags, "--json").json()


def test_the_runs_own_data_gives_its_own_split_under_any_names(case, tmp_path):
    facts, scored = evaluate(case, case.reference, case.data)
    assert (facts["split"], facts["left_out"], facts["notes"], scored) == ("val", 0, [], case.held)
    renamed = case.sources.lay_out(tmp_path / "renamed", case.sources.numbers, "new ")
    checkpoint = shutil.copytree(case.reference / "checkpoints" / "step_00000000", tmp_path / "checkpoint")
    for model in (checkpoint, shutil.copytree(case.reference / "model", tmp_path / "moved")):
        facts, scored = evaluate(case, model, renamed)
        assert (facts["split"], facts["trained_on"], scored) == ("val", 0, case.held) and facts["left_out"] > 0


@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_no_score_of_val_includes_a_trained_sample(case, tmp_path_factory, seed):
    rng, root, sources = random.Random(seed), tmp_path_factory.mktemp("arranged"), case.sources
    kept = {number for number in sources.numbers if rng.random() < 0.8} | case.held
    data = sources.lay_out(root / "wrapper" / "data", kept, f"{seed} ", rng.choice(["", "a/b"]))
    sources.lay_out(data, rng.sample(sorted(kept), len(kept) // 3), "copy of ", rng.choice(["", "backup"]))
    if case.name == "encoder" and rng.random() < 0.5:
        rows = [
            f"{path.relative_to(root)},{path.relative_to(data).parts[0]}" for path in sorted(data.rglob("*.png"))
        ]
        (data := root / "listed.csv").write_text("\n".join(["path,label", *rows]))
    elif rng.random() < 0.5:
        data = root
    facts, scored = evaluate(case, case.reference / "model", data)
    assert facts["split"] == "val" and scored and not scored & case.trained


def test_a_named_test_split_loses_what_was_trained_on(case, tmp_path):
    known = set(sorted(case.trained)[::4])
    case.sources.lay_out(tmp_path / "train", case.trained - known)
    case.sources.lay_out(tmp_path / "test", case.held | known)
    facts, scored = evaluate(case, case.reference / "model", tmp_path, "--split", "test")
    assert (facts["split"], scored) == ("test", case.held) and facts["left_out"] >= len(known)


def test_copies_lie_on_one_side_and_are_reported(case, tmp_path):
    data = shutil.copytree(case.data, tmp_path / "twice")
    case.sources.lay_out(data, case.sources.numbers, "copy of ")
    assert trained_and_held(train(case, None, data)) == [case.trained, case.held]
    facts = inspect(case, data)
    assert len(facts["duplicates"]) == len(case.sources.numbers) and facts["leaks"] == []
    assert all(len(numbers_in(pair.values())) == 1 and "copy of" in pair["path"] for pair in facts["duplicates"])


@pytest.mark.parametrize("inside", [True, False], ids=["inside the data", "copied out of it"])
def test_validation_files_are_never_trained_on(case, tmp_path, inside):
    apart = set(sorted(case.sources.numbers)[::5])
    data = case.sources.lay_out(tmp_path / "data", case.sources.numbers - apart if inside else case.sources.numbers)
    val = case.sources.lay_out((data if inside else tmp_path) / "holdout", apart, "held ")
    if inside and case.sources.table:  # the outer table lists them too
        shutil.rmtree(val)
        case.sources.lay_out(data, apart, "held ", "holdout")
        for file in val.iterdir():
            file.unlink()
        case.sources.lay_out(val, apart, "held ")
    learn = train(case, None, data, val_data=val)
    assert trained_and_held(learn) == [case.sources.numbers - apart, apart]
    assert "holdout" not in json.dumps(learn.recipe.describe_model())
    assert numbers_in(leak["path"] for leak in inspect(case, data, "--val-data", val)["leaks"]) == apart


def test_data_that_is_all_validation_data_is_refused(case, tmp_path):
    refused = cli(*case.train(tmp_path / "run", "--val-data", case.data, data=case.data))
    assert refused.status == 2 and "also held out" in refused.err and not (tmp_path / "run").exists()


def test_a_training_score_is_called_so_wherever_it_goes(case, tmp_path):
    run = shutil.copytree(case.reference, tmp_path / "run", ignore=shutil.ignore_patterns("scores"))
    facts, scored = evaluate(case, run, case.sources.lay_out(tmp_path / "known", case.trained))
    assert facts["split"] == "train" and scored <= case.trained and facts["trained_on"] >= len(scored) > 0
    succeed(cli(case.name, "export", run, "--out", tmp_path / "exported"))
    texts = [facts["protocol"], succeed(cli("compare", run, "--latex", tmp_path / "t.tex")).out]
    texts += [succeed(cli("compare", run, "--json")).out, (tmp_path / "t.tex").read_text()]
    texts.append((tmp_path / "exported" / "README.md").read_text())
    assert all("training scores" in " ".join(text.split()) for text in texts)
    assert "includes training data" in evaluate(case, run, case.data, "--split", "all")[0]["protocol"]


def test_scores_of_other_files_in_the_same_place_are_not_averaged(case, tmp_path):
    for seed in (0, 1):
        train(case, tmp_path / "runs" / str(seed), case.data, seed=seed)
        shutil.rmtree(tmp_path / "scored", ignore_errors=True)
        data = case.sources.lay_out(tmp_path / "scored", case.sources.numbers - {min(case.trained) + seed})
        evaluate(case, tmp_path / "runs" / str(seed), data, "--split", "all")
    (row,) = cli("compare", tmp_path / "runs", "--json").json()["rows"]
    assert row["metrics"] and all(score["std"] is None for score in row["metrics"].values())


def test_an_export_forgets_the_data_and_says_that_overlap_was_not_checked(case, tmp_path):
    record = (case.reference / "model" / "trained.safetensors").read_bytes()
    assert b"source" not in record and len(record) < 600 + 8 * len(list(case.data.rglob("*")))
    succeed(cli(case.name, "export", case.reference / "model", "--out", tmp_path))
    assert not any(b"trained/" in data or record[-17:-1] in data for data in contents(tmp_path).values())
    facts, scored = evaluate(case, tmp_path, case.data)
    assert "was not checked" in facts["notes"][0] and scored == case.held


@pytest.mark.parametrize("how", ["init_from", "fork_from"])
def test_what_the_parent_trained_on_never_validates(case, tmp_path, how):
    parent = shutil.copytree(case.reference, tmp_path / "parent")
    renamed = case.sources.lay_out(tmp_path / "renamed", case.sources.numbers, "new ")
    trained, held = trained_and_held(train(case, tmp_path / "run", renamed, steps=1, **{how: parent}))
    assert held <= case.held and trained >= case.trained
    shutil.rmtree(parent)
    assert trained_and_held(train(case, None, renamed)) != [trained, held]
    assert trained_and_held(train(case, tmp_path / "run", renamed, steps=1, **{how: parent})) == [trained, held]


def test_no_verb_replaces_a_file_that_the_data_lists(case, tmp_path):
    data = case.sources.lay_out(tmp_path / "data", case.sources.numbers)
    if case.name == "encoder":
        rows = [f"{path},{path.parent.name}" for path in sorted(data.rglob("*.png"))]
        (data / "listed.csv").write_text("\n".join(["path,label", *rows]))
    given, before = next(data.glob("*.csv"), data), contents(data)
    victim = next(path for path in sorted(data.rglob("*")) if path.suffix in (".png", ".bvh"))
    commands = [("eval", case.reference, "--data", given, *case.flags, "--per-sample", victim)]
    commands.append(("eval", case.reference, "--data", given, "--per-sample", case.reference / "model/config.json"))
    if victim.suffix == ".png":
        commands.append(("inspect", "--config", case.config, "--data", given, "--out", victim))
    for command in commands:
        refused = cli(case.name, *command)
        assert refused.status == 2 and re.search("also an input|inside the data", refused.err), refused.err
    assert contents(data) == before


def test_inspect_spares_a_picture_that_was_not_named(case, tmp_path):
    (tmp_path / "inspect.png").write_text("mine")
    refused = cli(case.name, "inspect", "--config", case.config, "--data", case.data, "--out", tmp_path)
    assert refused.status == 2 and contents(tmp_path) == {"inspect.png": b"mine"}


def test_training_says_what_it_leaves_out(case, tmp_path):
    data = shutil.copytree(case.data, tmp_path / "data")
    for source in sorted(data.rglob("source1?x*"))[:3]:
        file = min(source.iterdir()) if source.is_dir() else source
        file.rename(file.with_suffix(".cr2"))
    said = succeed(cli(*case.train(tmp_path / "run", data=data))).err
    assert re.search(r"left out: [1-9].*\n.*source1\dx", said)
    assert case.sources.table or "and 2 more: .cr2 files are not read" in said
