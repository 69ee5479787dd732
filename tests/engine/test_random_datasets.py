"""A user's data set whose transforms draw from the global generators."""

import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_identical

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.grasp.labels import Label


class Augmented:
    def __init__(self, recipe):
        self.recipe, self.gains = recipe, []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        gain = 0.4 + (random.random() + np.random.rand() + torch.rand(()).item()) / 5
        self.gains.append((index, gain))
        rng = np.random.default_rng(index)
        if self.recipe == "motion":
            features = gain * rng.standard_normal((40, 263), np.float32)
            return features[random.randrange(8) :], random.choice(["a person walks", "a person runs"])
        clip = (gain * rng.integers(0, 256, (12, 32, 32, 3))).astype(np.uint8)
        if self.recipe == "grasp":
            return Label("the block", np.array([[16.0, 16, 12, 4, 30]]), Image.fromarray(clip[0]))
        return clip if self.recipe == "views" else (clip[0], index % 2)


@pytest.mark.parametrize("recipe", ["encoder", "groupdiff", "grasp", "views", "motion"])
def test_it_resumes_as_the_same_run_and_is_drawn_anew_at_each_use(tmp_path, recipe):
    settings = find_recipe(recipe).example(tmp_path / "unused").settings
    settings = settings | {"steps": 4, "batch_size": 8, "save_every": 2, "log_every": 1, "eval_every": 0}
    whole = rk.learner(recipe, dataset=(dataset := Augmented(recipe)), out=tmp_path / "a", **settings)
    dataset.gains.clear()
    whole.run()
    assert len(set(dataset.gains)) > 2 * len(dataset)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("model", "step_00000004"))
    resumed = rk.learner(recipe, dataset=Augmented(recipe), out=tmp_path / "b", **settings)
    assert resumed.step == 2
    resumed.run()
    assert_identical(tmp_path / "a", tmp_path / "b")
