"""A flag that would do nothing is refused, while files, sweeps and stored runs may hold the same setting."""

import pytest
import yaml

import researchkit as rk
from researchkit.engine.recipe import Parts, find_recipe
from researchkit.engine.runs.opening import open_recipe
from researchkit.engine.synthetic import SineFit
from researchkit.engine.verbs.sweep import plan_sweep, run_point
from researchkit.grasp.tabletop import write_tabletops

UNUSED = {
    "encoder": [{"teacher": "dinov2-s"}, {"momentum": 0.5}, {"optimizer": "sgd", "betas": (0.5, 0.5)}],
    "groupdiff": [{"noise_schedule": "cosine"}, {"dropout": 0.2}, {"label_dropout": 0}, {"neighbours": 5}],
    "grasp": [{"dense": True}, {"backbone_lr_scale": 0.5, "freeze_text": True}, {"image_width": 32}],
    "views": [{"min_lr": 1e-5}, {"opt": "torch.optim:RMSprop", "eps": 0.1}],
    "motion": [{"noise_rate": 2}, {"kinematic_weight": 2}, {"decay_at": [5]}],
}


@pytest.mark.parametrize("name", UNUSED)
def test_a_flag_without_effect_is_refused(name, tmp_path):
    example = find_recipe(name).example(tmp_path / "data")
    for flags in UNUSED[name]:
        with pytest.raises(rk.UserError, match="would have no effect, as it needs"):
            open_recipe(name, None, {"data": example.data} | example.settings | flags, Parts())


def test_pasting_is_refused_where_nothing_can_be_cut_out(tmp_path):
    settings = {"data": write_tabletops(tmp_path / "data", scenes=6, objects=3, size=(96, 64)), "val_share": 0}
    table = settings["data"] / "grasps.csv"
    table.write_text(table.read_text().replace("mask,", "remark,", 1))
    for flags in ({"paste": 3}, {"paste_real": 0}, {"dense": True}, {"rephrase": True}):
        with pytest.raises(rk.UserError, match="needs photos of one object with its mask"):
            open_recipe("grasp", None, settings | flags, Parts())
    assert open_recipe("grasp", None, settings, Parts()).config.paste == 3
    assert open_recipe("grasp", None, settings | {"paste": 0, "dense": False}, Parts()).config.paste == 0


def test_a_file_and_a_stored_run_may_hold_unused_settings(tmp_path):
    (tmp_path / "run.yaml").write_text("momentum: 0.5\nsteps: 1")
    rk.learner(SineFit, config=tmp_path / "run.yaml", out=tmp_path / "run").run()
    assert rk.learner(SineFit, out=tmp_path / "run", momentum=0.5).step == 1


def test_a_sweep_may_vary_only_what_some_point_uses(tmp_path):
    example = find_recipe("groupdiff").example(tmp_path / "data")

    def points(**grid):
        sweep = {"recipe": "groupdiff", "base": example.settings | {"data": "data"}, "grid": grid}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
        return plan_sweep(tmp_path / "sweep.yaml", tmp_path / "runs")

    with pytest.raises(rk.UserError, match="varies noise_schedule"):
        points(arch=["sit"], noise_schedule=["cosine", "linear"])
    run_point(points(arch=["sit", "dit"], noise_schedule=["cosine", "linear"])[0], dry=True)
