"""The explorers without a browser: what they draw, save and say."""

import json
import re
import shutil
import threading
import time

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image
from support import cli, contents, succeed

import researchkit as rk
from researchkit.engine.verbs.explore import Explorer
from researchkit.media.video import Video
from researchkit.motion.data.bvh import read_bvh
from researchkit.motion.gaits import write_gaits
from researchkit.show.grids import figure_picture, tile
from researchkit.show.panels import Controls, Space, Still, note
from researchkit.show.stage import sent
from researchkit.show.window import Window


@pytest.fixture(autouse=True)
def no_figures_left():
    yield
    plt.close("all")


def drawn(rows):
    return [[sent(panel) for panel in row] for row in rows]


def test_every_view_draws_at_both_ends_of_its_controls(example_run, recipe):
    run, data = example_run(recipe)
    before, explorer = (contents(run), contents(data)), rk.explore(run)
    assert len(explorer.views) > 3
    for view in explorer.views:
        rows, ui = explorer.panels(view=view)
        ends = {name: control.options for name, control in ui.asked.items() if control.kind in ("slider", "player")}
        for end in (0, 1) if ends else ():
            values = {name: options[end] for name, options in ends.items() if name != "seconds"}
            assert drawn(explorer.run(type(ui)({"view": view, **values})))
        assert np.ptp(figure_picture(explorer.figure(view=view))) > 100, view
    assert (contents(run), contents(data)) == before


def test_data_alone_and_a_model_alone(example_run, recipe, tmp_path):
    run, data = example_run(recipe)
    explorer = rk.explore(data, recipe=recipe)
    assert all(drawn(explorer.panels(view=view)[0]) for view in explorer.views)
    model = shutil.copytree(run / "model", tmp_path / "model")
    assert set(rk.explore(model, data=data).views) == set(rk.explore(run).views) - {
        "curves",
        "previews",
        "settings",
    }


def test_the_python_call_makes_the_same_view(example_run, recipe):
    explorer = rk.explore(example_run(recipe)[0])
    name, control = next((name, one) for name, one in explorer.panels()[1].asked.items() if one.kind == "slider")
    shown = figure_picture(explorer.set(**{name: control.options[0]}).figure())
    assert f"{name}=" in explorer.code()
    np.testing.assert_array_equal(figure_picture(eval(explorer.code())), shown)


def test_groups_are_the_models_own_samples(example_run):
    run, _ = example_run("groupdiff")
    ((group,),), _ = rk.explore(run).panels(label="1", seed=3, guidance=2.0)
    np.testing.assert_array_equal(group.pixels, tile(rk.load(run).predict("1", 4, 3, guidance=2.0), 4))
    explorer = rk.explore(run, view="attention")
    images, heats, _ = explorer.panels()[0]
    assert sum(int(still.title.partition("%")[0]) for still in heats) == pytest.approx(100, abs=2)
    assert images[2].click(0.99, 0) == {"image": 2, "row": 0, "column": rk.load(run).denoiser.side - 1}


def test_the_budget_decides_how_many_patches_stay(example_run):
    explorer = rk.explore(example_run("encoder")[0], view="patches")
    frames = explorer.panels()[1].asked["frame"].options[1] + 1
    for budget in (1, 7):
        titles = [explorer.panels(frame=frame, tokens=budget)[0][0][0].title for frame in range(frames)]
        assert sum(int(title.split()[0]) for title in titles) == budget


@pytest.mark.parametrize("view", ["codec", "patches", "inputs"])
def test_an_image_is_shown_as_it_is_fed_and_not_as_a_clip(tmp_path, view):
    pixels = np.random.default_rng(0).integers(0, 256, (42, 42, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    explorer = rk.explore(tmp_path, recipe="encoder", settings={"image_size": 42, "patch_size": 14})
    (fed,), _ = explorer.panels(view=view)[0]
    assert fed.title == "image: 9 patches"
    np.testing.assert_array_equal(fed.pixels, pixels)


def test_failures_run_from_the_worst_to_the_best(example_run):
    explorer = rk.explore(example_run("grasp")[0], view="failures")
    count = explorer.panels()[1].asked["rank"].options[1] + 1
    notes = [explorer.panels(rank=rank)[0][-1][0].rows[0][0] for rank in range(count)]
    hits = [text.startswith("A hit") for text in notes]
    assert hits == sorted(hits) and f"{hits.count(False)} of {count} validation samples miss" in notes[0]


def test_an_unmoved_camera_paints_the_fly_through(example_run):
    run, data = example_run("views")
    still, _ = rk.explore(run).panels(along=3)[0][0]
    expected = list(rk.load(run).predict(data / "00000").fly_through(8))[3]
    assert np.abs(still.pixels.astype(int) - expected).max() <= 1


def test_saving_in_each_format(example_run, tmp_path):
    explorer = rk.explore(example_run("motion")[0], seconds=1.0, prompt="costs $5 & $x^")
    assert explorer.save(tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert "costs $5 &amp; $x^" in explorer.save(tmp_path / "a.svg").read_text()
    assert (
        len(read_bvh(explorer.save(tmp_path / "a.bvh")).values)
        == len(Video(explorer.save(tmp_path / "a.mp4")))
        == 20
    )
    for name, view, expected in [("a.txt", "generate", ".bvh"), ("b.mp4", "curves", "nothing moves")]:
        with pytest.raises(rk.UserError, match=expected):
            explorer.save(tmp_path / name, view=view)
    film = Video(rk.explore(example_run("groupdiff")[0]).save(tmp_path / "c.mp4", view="denoising"))
    assert len(film) == 3


def test_runs_side_by_side_share_the_seed(example_run, tmp_path):
    run, _ = example_run("groupdiff")
    copies = [shutil.copytree(run, tmp_path / name) for name in ("$a_", "b")]
    explorer = rk.explore(copies, view="side by side", seed=5)
    _, (first,), _, (second,), _ = explorer.panels()[0]
    assert first.title.startswith("$a_: ") and np.array_equal(first.pixels, second.pixels)
    assert explorer.figure(view="curves").axes[0].get_legend() and explorer.save(tmp_path / "a.png", view="curves")


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ({}, "name its recipe"),
        ({"recipe": "motion", "view": "clip"}, "did you mean 'clips'"),
        ({"recipe": "moton"}, "motion"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, expected):
    with pytest.raises(rk.UserError, match=expected):
        rk.explore(tmp_path, **arguments)


@pytest.fixture
def shown():
    windows = []

    def show(explorer):
        windows.append(Window(explorer))
        assert windows[-1].idle.wait(120)
        return windows[-1]

    yield show
    for window in windows:
        window.close()


def test_a_broken_clip_is_an_error_in_the_widget_only(shown, tmp_path):
    (write_gaits(tmp_path, 2, frames=8) / "run_000.bvh").write_text("HIERARCHY")
    window = shown(rk.explore(tmp_path, recipe="motion"))
    assert window.stage.failed and "run_000.bvh: line 1" in window.stage.message and not window.stage.rows
    window.built["clip"][2].value = 1
    assert window.idle.wait(60) and not window.stage.failed and window.stage.rows[0][0]["frames"] == 7


def test_showing_never_waits_and_only_the_newest_value_is_drawn():
    gate, seen = threading.Event(), []

    def slow(ui):
        seen.append(ui.slider("x", 0, 99))
        assert gate.wait(60)
        return [[note("done")]]

    window = Window(Explorer({"slow": slow}))
    for value in range(1, 50):
        window.change("x", value)
    gate.set()
    assert window.idle.wait(60) and seen[-1] == 49 and len(seen) <= 2
    window.close()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_curves_follow_a_run_that_is_being_written(example_run, shown, tmp_path):
    run = shutil.copytree(example_run("motion")[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    window = shown(rk.explore(run, view="curves"))
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 9, "loss": 0.1}) + '\n{"step": 10, "lo')
    until(lambda: "to step 9" in window.stage.rows[0][0]["title"])


def test_a_streamed_motion_can_be_made_again(example_run, shown):
    run, _ = example_run("motion")
    window = shown(explorer := rk.explore(run, view="stream", streaming=True, prompt="walk"))
    window.built["prompt"][2].value = "wave"
    until(lambda: "wave" in window.rows[0][0].captions if window.rows else False)
    window.built["streaming"][2].value = False
    assert window.idle.wait(60)
    again = eval(explorer.code(window.last).replace(".figure(", ".panels("))[0][0][0]
    assert isinstance(again, Space) and set(again.captions) == {"walk", "wave"}
    np.testing.assert_allclose(again.points, window.rows[0][0].points, atol=1e-4)


def test_saving_from_the_widget_never_overwrites(shown, tmp_path):
    window = shown(Explorer({"dot": lambda ui: [[Still("", np.zeros((2, 2, 1), np.uint8))]]}))
    (tmp_path / "mine.png").write_text("precious")
    window.path.value = str(tmp_path / "mine.png")
    window.box.children[-1].children[1].click()
    assert window.idle.wait(60) and "mine-2.png" in window.stage.notice
    assert (tmp_path / "mine.png").read_text() == "precious" and (tmp_path / "mine-2.png").exists()


def test_a_pretrained_start_is_explored_before_any_training(example_run):
    run, data = example_run("groupdiff")
    rows, ui = rk.explore(data, "groupdiff", settings={"init_from": run / "model"}).panels(view="samples")
    assert "before any training" in ui.title and drawn(rows) == drawn(rk.explore(run).panels()[0])


def test_another_projects_weights_are_explored_by_their_hub_name(hub, example_run):
    import timm
    from safetensors.torch import save

    sizes = {"embed_dim": 32, "depth": 1, "num_heads": 1, "img_size": 32, "num_classes": 0}
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": sizes,
        "pretrained_cfg": {"input_size": [3, 32, 32]},
    }
    weights = save(timm.create_model("vit_tiny_patch16_224", **sizes).state_dict())
    hub.files["them/vit"] = {"config.json": json.dumps(config).encode(), "model.safetensors": weights}
    rows, ui = rk.explore("them/vit", "encoder", data=example_run("groupdiff")[1]).panels(view="features")
    assert ui.title.startswith("vit; ") and np.ptp(rows[0][1].pixels) > 100


def test_the_nearest_files_are_those_that_predict_finds(example_run, tmp_path):
    run, data = example_run("encoder")[0], example_run("groupdiff")[1]
    rows, ui = rk.explore(run, data=data).panels(view="nearest", sample=7)
    succeed(
        cli(
            "encoder",
            "predict",
            run,
            data / ui.titles[-1],
            "--among",
            data,
            "--nearest",
            5,
            "--out",
            tmp_path / "a.csv",
        )
    )
    found = [line.split(",")[2] for line in (tmp_path / "a.csv").read_text().splitlines()[1:]]
    assert [str(data / name) for _, name, _ in rows[2][0].rows[1:]] == found


@pytest.mark.parametrize("name", ["grasp", "motion"])
def test_a_sample_is_shown_before_the_data_is_listed(example_run, name):
    early = []
    explorer = rk.explore(example_run(name)[1], name)
    for _ in range(2):
        explorer.run(Controls(explorer.state, live=True, meanwhile=early.append))
    (rows,) = early
    assert re.search(r"\.(png|bvh)", rows[0][0].title) and "being listed" in rows[-1][0].rows[0][0]
