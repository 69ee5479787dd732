"""In a real JupyterLab: what an explorer shows is true, labelled and repeatable, and it stops when nobody looks."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from lab import eventually, run_cell
from PIL import Image
from playwright.sync_api import expect
from support import losses

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.groupdiff.demo import write_digits
from researchkit.media.video import Video
from researchkit.motion.data.bvh import read_bvh
from researchkit.motion.gaits import write_gaits
from researchkit.show.grids import figure_picture

pytestmark = pytest.mark.slow


def short_run(recipe, out, data, **settings):
    example = find_recipe(recipe).example(out.with_name("example"))
    settings = example.settings | {"steps": 2, "eval_every": 0, "device": "cpu"} | settings
    rk.learner(recipe, data=data or example.data, out=out, **settings).run()
    return out


@pytest.fixture(scope="module")
def path_run(tmp_path_factory):
    return short_run("motion", tmp_path_factory.mktemp("path") / "run", None, follow_path=True)


def counting(owner, method, file):
    """Code for the kernel, which then adds a character to `file` at each call of that method."""
    return (
        f"from researchkit.{owner.rpartition('.')[0]} import {owner.rpartition('.')[2]} as Owner\n"
        f"def counted(*given, plain=Owner.{method}):\n"
        f"    open({str(file)!r}, 'ab', 0).write(b'.')\n    return plain(*given)\nOwner.{method} = counted"
    )


def comes_to_rest(page, file):
    sizes = []
    for _ in range(8):
        sizes.append(file.stat().st_size)
        page.wait_for_timeout(2000)
        if sizes[-2:] == [file.stat().st_size] * 2:
            return True
    return False


def pasted(explorer, call="figure"):
    return eval(explorer.press("Show Python", ".figure(").replace(".figure(", f".{call}("))


def test_a_stream_stops_when_its_output_is_cleared_or_its_tab_closed(explore, example_run, page, tmp_path):
    for command in ("notebook:clear-all-cell-outputs", "application:close"):
        count = counting("motion.inference.Stream", "push", file := tmp_path / command[:5])
        explore(str(example_run("motion")[0]), "view='stream', streaming=True", count)
        eventually(lambda file=file: file.stat().st_size > 8)
        page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        page.evaluate(f"void jupyterapp.commands.execute({command!r})")
        rested = comes_to_rest(page, file)
        page.evaluate("jupyterapp.commands.execute('docmanager:open', {path: 'a.ipynb'}).then(() => 0)")
        page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
        assert rested, command


def test_a_stream_waits_while_its_view_is_off_the_page(explore, example_run, page, tmp_path):
    """JupyterLab leaves such a view behind when an output is cleared just as it is being drawn."""
    count = counting("motion.inference.Stream", "push", file := tmp_path / "pushed")
    stream = explore(str(example_run("motion")[0]), "view='stream', streaming=True", count)
    eventually(lambda: file.stat().st_size > 8)
    stream.root.evaluate("(root) => { window.place = [root.parentNode, root]; root.remove(); }")
    rested, pushed = comes_to_rest(page, file), file.stat().st_size
    page.evaluate("place[0].append(place[1])")
    assert rested
    eventually(lambda: file.stat().st_size > pushed + 5)


@pytest.mark.parametrize(
    "recipe_name, first, second", [("motion", "noise band", "clips"), ("encoder", "codec", "inputs")]
)
def test_a_player_stops_with_its_view(explore, example_run, page, tmp_path, recipe_name, first, second):
    count = counting("engine.verbs.explore.Views", "run", tmp_path / "drawn")
    shown = explore(str(example_run(recipe_name)[0]), f"view={first!r}", count)
    shown.root.locator(".widget-play button").first.click()
    eventually(lambda: (tmp_path / "drawn").stat().st_size > 5)
    shown.tab(second, moving=True)
    assert comes_to_rest(page, tmp_path / "drawn")


def test_a_photo_of_over_ten_megabytes_is_answered(explore, example_run, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "phone.jpg", quality=98)
    assert (tmp_path / "phone.jpg").stat().st_size > 12e6
    grasps = explore(str(example_run("grasp")[0]))
    assert 0 in grasps.changes(lambda: grasps.upload(tmp_path / "phone.jpg"))
    stored = pasted(grasps, "panels")[1].values["photo"]
    assert Path(stored).read_bytes() == (tmp_path / "phone.jpg").read_bytes()
    expect(grasps.root).to_contain_text("phone.jpg")


def test_long_curves_keep_their_last_step_and_their_spikes(explore, example_run, tmp_path):
    run = shutil.copytree(example_run("motion")[0], tmp_path / "run")
    records = ({"step": step, "loss": 50.0 if step == 2345 else 1.0} for step in range(1, 5001))
    (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    curves = explore(str(run), "view='curves'")
    expect(curves.root).to_contain_text("loss, to step 5,000")
    assert [2345, 50] in pasted(curves).axes[0].lines[0].get_xydata().tolist()
    curves.shoot("curves")


def test_side_by_side_says_what_each_picture_shows(explore, tmp_path):
    digits, names = write_digits(tmp_path / "digits", 60, 3), tmp_path / "names"
    for digit, name in zip("012", ("nought", "one", "two"), strict=True):
        shutil.copytree(digits / digit, names / name)
    runs = [
        short_run("groupdiff", tmp_path / "a", digits),
        short_run("groupdiff", tmp_path / "b", names, guidance=3.0),
    ]
    both = explore([str(run) for run in runs], "view='side by side', label='2'")
    expect(both.root).to_contain_text("a, step 2: label 2, guidance 2.0")
    expect(both.root).to_contain_text(re.compile("b, step 2: label nought, guidance 3.0.* It has no label 2."))
    both.choose("label", "two")
    expect(both.root).to_contain_text(re.compile("a, step 2: label 0.* It has no label two.*b, step 2: label two"))
    both.shoot("both")


def test_show_python_outlives_the_checkpoint(explore, tmp_path):
    run = short_run("groupdiff", tmp_path / "run", None, steps=3, lr=0.05)
    groups = explore(str(run))
    call = groups.press("Show Python", ".figure(")
    before = figure_picture(eval(call))
    short_run("groupdiff", run, None, steps=9, lr=0.05, save_every=1)
    assert not list(run.glob("checkpoints/*3"))
    later = eval(call)
    np.testing.assert_array_equal(figure_picture(later), before)
    assert "step 3" in later.get_suptitle() and "run, step 3" in groups.root.inner_text()


def test_a_run_and_a_model_folder_are_both_shown(explore, example_run, tmp_path):
    run = shutil.copytree(example_run("groupdiff")[0], tmp_path / "run")
    shutil.copytree(run / "model", tmp_path / "exported")
    (tmp_path / "notes.txt").touch()
    both = explore([str(tmp_path / name) for name in ("run", "exported", "notes.txt")])
    expect(both.root).to_contain_text("left out, as no run or model: notes.txt")
    both.tab("side by side")
    first, second = both.pictures()
    assert first == second and "exported, step 8" in both.root.inner_text()


def test_saved_settings_show_where_long_values_differ(explore, example_run, tmp_path):
    for name in ("left", "right"):
        run = shutil.copytree(example_run("motion")[0], tmp_path / name)
        text = re.sub(
            r"wandb_group:.*", f"wandb_group: {'x' * 61}{name}{'y' * 25}", (run / "config.yaml").read_text()
        )
        (run / "config.yaml").write_text(text)
    settings = explore([str(tmp_path / "left"), str(tmp_path / "right")], "view='settings'")
    assert settings.save(tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    cells = [text.get_text() for text in pasted(settings).axes[0].texts]
    assert "".join(cells[4::3]) == "x" * 61 + "left" + "y" * 25 and "xright" in "".join(cells[5::3])


def test_an_answer_stays_while_something_plays(explore, example_run, page):
    band = explore(str(example_run("motion")[0]), "view='noise band'")
    band.root.locator(".widget-play button").first.click()
    band.press("Show Python", ".figure(")
    for _ in range(3):
        eventually(lambda before=band.pictures(): band.pictures() != before)  # noqa: B008
    assert ".figure(" in band.root.inner_text()
    band.shoot("answer")
    band.root.get_by_role("button", name="Dismiss").click()
    expect(band.root).not_to_contain_text(".figure(")


def test_the_stop_button_gives_one_line(page, tmp_path):
    start = "import researchkit as rk\nfrom researchkit.engine.synthetic import SineFit\n"
    run_cell(page, f"{start}rk.learner(SineFit, out={str(tmp_path)!r}, endless=True, log_every=1).run()")
    eventually(lambda: len(losses(tmp_path)) > 5)
    page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    said = page.locator(".jp-OutputArea")
    expect(said).to_contain_text(re.compile("stopped (at|by)"))
    expect(said).to_contain_text(f"stopped at step {max(losses(tmp_path))}, which is saved; run again to go on")
    assert not re.search("Traceback|KeyboardInterrupt|SIGINT", said.inner_text())


def test_a_miss_by_its_angle_has_its_true_overlap(explore, example_run):
    turned = (
        "from researchkit.grasp.verbs.explore import ModelViews as Own\nimport numpy as np\n"
        "Own.plain = getattr(Own, 'plain', Own._answer)\n"
        "def turned(*given):\n    seen = Own.plain(*given)\n"
        "    true = seen.true[:1] * [1, 1, 0, 0, 1] + [0, 0, 30, 30, 0]\n"
        "    return seen._replace(true=true, found=np.c_[true + [0, 0, 0, 0, 90], 1])\nOwn._answer = turned"
    )
    failures = explore(str(example_run("grasp")[0]), "view='failures'", turned)
    text = failures.root.inner_text()
    failures.shoot("failures")
    explore(str(example_run("grasp")[0]), "", "Own._answer = Own.plain")
    assert "an IoU of 1.00 and an angle that is 90° off. The angle is the cause" in text


def test_a_saved_video_holds_the_whole_stream(explore, example_run, tmp_path):
    stream = explore(str(example_run("motion")[0]), "view='stream', script=[('walk', 610)]")
    frames = len(read_bvh(stream.save(tmp_path / "a.bvh")).values)
    assert len(Video(stream.save(tmp_path / "a.mp4"))) == frames > 600


def test_show_python_repeats_a_steered_stream(explore, path_run, tmp_path):
    stream = explore(str(path_run), "view='stream', streaming=True")
    for name, key in [("speed", "Home"), ("turning", "End"), ("speed", "ArrowRight")]:
        caption = stream.root.locator("figcaption").first
        for _ in range(2):
            expect(caption).not_to_have_text(caption.inner_text())
        stream.root.locator(f".rk-control-{name} .noUi-handle").press(key)
    stream.root.locator(".rk-control-streaming input").uncheck()
    stream.root.get_by_title("Pause").click()
    stream.settled()
    again = pasted(stream, "panels")[0][0][0].points
    np.testing.assert_allclose(again, np.load(stream.save(tmp_path / "a.npy")), atol=1e-3)
    steps = np.linalg.norm(np.diff(again[:, 0, ::2], axis=0), axis=1)
    assert steps.max() > 0.05 and steps.min() < 0.01


def test_what_a_long_sentence_loses_is_said(explore, example_run):
    grasps = explore(str(example_run("grasp")[0]))
    grasps.enter("sentence", "please pick up the thing that is over there on the left beside the green one")
    expect(grasps.root).to_contain_text(re.compile(r"reads 12 tokens, so this was left out: [a-z ]*the green one"))
    motions = explore(str(example_run("motion")[0]))
    motions.enter("prompt", "walk " * 600)
    expect(motions.message).to_contain_text("has 601 tokens, and the text encoder reads 512")


def test_clips_without_captions_play(explore, tmp_path):
    (write_gaits(tmp_path, 3, frames=20) / "captions.csv").unlink()
    clips = explore(str(tmp_path), "recipe='motion'")
    expect(clips.root).to_contain_text("This clip has no caption")
    eventually(lambda first=clips.pictures(): clips.pictures() != first)  # noqa: B008
    clips.shoot("clips")


@pytest.mark.parametrize(
    "recipe_name, view, name, colours",
    [
        ("encoder", "patches", r"\.mp4", []),
        ("groupdiff", "neighbours", r"0/\d+\.png", []),
        ("grasp", "labels", r"\.png", ["best grasp", "labelled"]),
        ("views", "move the camera", "00000", ["first camera", "yours"]),
        ("motion", "compare", r"\.bvh", ["left limbs", "foot on the floor"]),
    ],
)
def test_a_sample_has_its_name_and_its_colours_a_legend(explore, example_run, recipe_name, view, name, colours):
    shown = explore(str(example_run(recipe_name)[0]), f"view={view!r}")
    for words in (name, *colours):
        expect(shown.root).to_contain_text(re.compile(words))
    shown.shoot(recipe_name)


def test_waypoints_are_clicked_onto_the_floor_and_followed_on_a_rig(explore, path_run, tmp_path):
    floor = explore(str(path_run), "view='waypoints'")
    for number, place in enumerate([{"x": 200, "y": 100}, {"x": 100, "y": 100}], start=1):
        floor.root.locator("img").click(position=place)
        expect(floor.root.locator(".rk-control-waypoints input")).to_have_value(
            re.compile(rf"^(\S+,\S+ ?){{{number}}}$")
        )
        expect(floor.root.locator(".rk-busy")).to_have_count(0)
    way = np.load(floor.save(tmp_path / "a.npy"))[:, 0, ::2]
    assert all(np.linalg.norm(way - point, axis=1).min() < 0.2 for point in [(0, 2), (2, 2)])
    rig = min(write_gaits(tmp_path / "rigs", 1, frames=8).glob("*.bvh"))
    rig.write_text(re.sub(r"(ROOT|JOINT) ", r"\1 own:", rig.read_text()))
    floor.upload(rig)
    expect(floor.root).to_contain_text(f"on {rig.name}")
    floor.shoot("waypoints")
    assert read_bvh(floor.save(tmp_path / "a.bvh")).names[0].startswith("own:")
