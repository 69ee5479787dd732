"""What every recipe promises about files: nothing of the user's is lost, nothing secret leaks, nothing is mixed."""

import importlib
import shutil
import sys
import uuid
from pathlib import Path

import own_parts
import pytest
from support import cli, contents, succeed
from test_conformance import trained_cases

import researchkit as rk
from researchkit.engine.recipe import find_recipe

RUN = {"preset": "tiny", "steps": 1, "log_every": 1, "eval_every": 0, "device": "cpu"}


case = trained_cases(RUN)


def put(folder, *names):
    """Write files of the user's, and return their contents."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")
    return {name: (folder / name).read_bytes() for name in names}


def assert_refused(folder, message, *command):
    before = contents(folder)
    outcome = cli(*command)
    assert outcome.status == 2 and message in outcome.err, outcome.err
    assert contents(folder) == before


def test_export_leaves_the_rest_of_a_clone(case, tmp_path):
    mine = put(tmp_path, ".git/HEAD", ".notes", ".gitattributes", "LICENSE", "code/notes.py")
    for _ in range(2):
        succeed(cli(case.name, "export", case.reference, "--out", tmp_path))
        assert mine.items() <= contents(tmp_path).items()
    assert not list(tmp_path.glob(".partial-*"))
    rk.load(tmp_path)
    assert_refused(tmp_path, "also an input", case.name, "export", tmp_path, "--out", tmp_path)
    put(tmp_path, "README.md")
    assert_refused(tmp_path, "would be lost", case.name, "export", case.reference, "--out", tmp_path)


@pytest.mark.slow
def test_a_run_leaves_what_the_user_put_in_its_model_and_code(case, tmp_path):
    run = shutil.copytree(case.reference, tmp_path / "run")
    mine = put(run, "model/.git/HEAD", "model/README.md", "code/notes.txt")
    case.learner(run, steps=2).run()
    assert mine.items() <= contents(run).items()


def test_predict_spares_its_inputs_and_the_model(case, tmp_path):
    predict = (case.name, "predict", case.reference, *case.example.predict_flags, "--out")
    for name in ("model/config.json", "run.json", "checkpoints/step_00000001/checkpoint.json"):
        assert_refused(case.reference, "also an input", *predict, case.reference / name)
    for file in filter(Path.is_file, map(Path, case.example.predict_flags)):
        assert_refused(case.example.data, "also an input", *predict, file)


def test_predict_replaces_its_own_files_and_no_others(case, tmp_path):
    out = tmp_path / case.example.predict_out
    case.predict(case.reference, tmp_path)
    first = contents(tmp_path)
    case.predict(case.reference, tmp_path)
    assert contents(tmp_path) == first
    for name in first:
        if tmp_path / name != out and not Path(name).name.startswith("."):
            mine = put(tmp_path, name)
            cli(case.name, "predict", case.reference, *case.example.predict_flags, "--out", out)
            assert mine.items() <= contents(tmp_path).items()
            (tmp_path / name).write_bytes(first[name])


@pytest.mark.slow
def test_generated_data_replaces_nothing_of_the_users(case, tmp_path):
    if not find_recipe(case.name).__module__.startswith("researchkit."):
        pytest.skip("only this suite calls the example of a user's recipe, and in an empty folder")
    names = [name for name in contents(case.example.data) if not Path(name).name.startswith(".")]
    mine = put(tmp_path, ".git/HEAD", *{Path(name).suffix: name for name in names[::-1]}.values())
    try:
        find_recipe(case.name).example(tmp_path)
    except rk.UserError as error:
        assert "would be lost" in str(error)
    assert mine.items() <= contents(tmp_path).items()


@pytest.mark.slow
def test_tables_and_figures_spare_the_run_and_its_data(case, tmp_path):
    table = next(case.example.data.glob("*.csv"), case.reference / "metrics.jsonl")
    for flag, file in [("--csv", table), ("--latex", case.reference / "config.yaml")]:
        assert_refused(file.parent, "also an input", "compare", case.reference, flag, file)
    with pytest.raises(rk.UserError, match="inside the data"):
        rk.explore(case.reference).save(case.example.data / "figure.png")


TOKEN = "hf_" + "abcdefghijklmnopq" * 2
NETWORK = """
import own_parts
from {name}_helpers.marks import MARK

POOL_KEY = "mean_of_all_patch_tokens"  # {comment}

def network(description, recipe, token=None, cache=None):
    assert {{"mean_of_all_" + "patch_tokens": MARK}}[POOL_KEY]
    return own_parts.network(description, recipe)
"""


@pytest.fixture
def project(case, tmp_path, monkeypatch):
    """`project(comment)` writes a network's module and a package that it imports, and returns the module."""
    name = f"net_{uuid.uuid4().hex}"
    monkeypatch.syspath_prepend(tmp_path / "project")

    def write(comment=""):
        (tmp_path / "project" / f"{name}_helpers").mkdir(parents=True)
        (tmp_path / "project" / f"{name}_helpers" / "__init__.py").touch()
        (tmp_path / "project" / f"{name}_helpers" / "marks.py").write_bytes(b"MARK = 1\r\n")
        (tmp_path / "project" / f"{name}.py").write_text(NETWORK.format(name=name, comment=comment))
        importlib.invalidate_caches()
        return name

    return write


def holding(text, folder):
    return [name for name, content in contents(folder).items() if text.encode() in content]


def test_source_travels_unchanged_and_arguments_without_secrets(case, project, tmp_path):
    name, run, exported = project(), tmp_path / "run", tmp_path / "exported"
    source = contents(tmp_path / "project")
    model = f"{name}:network(recipe={case.name!r}, token={TOKEN!r}, cache='{Path.home()}/weights')"
    succeed(cli(*case.train(run, "--model", model, "--steps", 0)))
    succeed(cli(case.name, "export", run, "--out", exported))
    assert source.items() <= contents(run / "code").items() & contents(exported / "code").items()
    assert holding(TOKEN, exported) == holding(f"{Path.home()}/", exported) == []
    shutil.rmtree(tmp_path / "project")
    for module in [module for module in sys.modules if module.startswith(name)]:
        del sys.modules[module]
    assert case.predict(exported, tmp_path / "predicted", "--trust-code")


@pytest.mark.slow
def test_a_token_reaches_no_record_and_the_run_still_resumes(case, project, tmp_path):
    run, model = tmp_path / "run", f"{project()}:network(recipe={case.name!r}, token={TOKEN!r})"
    succeed(cli(*case.train(run, "--model", model)))
    assert "resuming from step 1" in succeed(cli(*case.train(run, "--model", model, "--steps", 2))).err
    assert rk.learner(case.name, config=run / "config.yaml").step == 2
    assert holding(TOKEN, run) == []


@pytest.mark.slow
@pytest.mark.parametrize("private", ["ghp_" + "x" * 36, "/home/" + "ada/weights"])
def test_export_names_the_line_that_it_cannot_ship(case, project, tmp_path, private):
    name, run = project(private), tmp_path / "run"
    case.learner(run, model=f"{name}:network(recipe={case.name!r})", steps=0).run()
    export = (case.name, "export", run, "--out", tmp_path / "exported")
    assert_refused(tmp_path, f"{name}.py, line 5", *export)
    assert private.startswith("/") or not holding(private, run)
    (run / "code" / f"{name}.py").write_text(NETWORK.format(name=name, comment=""))
    succeed(cli(*export))


@pytest.mark.slow
def test_compare_parts_runs_whose_loss_was_edited(case, tmp_path):
    def level(value):
        return lambda *arguments: own_parts.level(
            *arguments, value=value, axes=own_parts.LOSS_AXES.get(case.name, 1)
        )

    for seed, value in enumerate([1.0, 1.0, 100.0]):
        case.learner(tmp_path / str(seed), loss=level(value), seed=seed).run()
    assert rk.compare(tmp_path)["runs"].tolist() == ["0, 1", "2"]
